"""`--import`: the user's modules, which register layers that a model or a config names."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from hyenakit.data.files import local_path
from hyenakit.errors import InputError


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        help="a module or .py file that registers layers of your own; may be repeated",
    )


def import_modules(arguments: argparse.Namespace) -> None:
    for typed in getattr(arguments, "modules", None) or ():
        _import(typed)


def _import(typed: str) -> None:
    """A name is looked for among the installed modules, and then in the working directory."""
    file = local_path(typed).absolute() if typed.endswith(".py") else None
    name, folder = (typed, Path.cwd()) if file is None else (file.stem, file.parent)
    missing = InputError(f"--import {typed}: no such module or .py file")
    if not all(name.split(".")) or (file is not None and not file.is_file()):
        raise missing
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module is there, and something that it imports is not.
        raise missing from error
    if file is not None and Path(module.__file__ or "").resolve() != file.resolve():
        raise InputError(f"--import {typed}: another module is named {name}; rename the file")
