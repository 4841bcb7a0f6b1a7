"""Build the API reference from the docstrings: `python docs/api.py [FOLDER]`."""

import argparse
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pdoc
from pdoc.doc import Class, Module
from torch import nn

import hyenakit

INTERNAL = ["__main__", "cli", "data"]


def specs() -> list[str]:
    """Each module of the package that has an `__all__`. pdoc adds the submodules that one lists."""
    names = {module.name for module in pkgutil.iter_modules(hyenakit.__path__)}
    others = [f"hyenakit.{name}" for name in sorted(names - {*INTERNAL, *hyenakit.__all__})]
    public = [name for name in others if hasattr(import_module(name), "__all__")]
    return ["hyenakit", *public, r"!hyenakit\.ops\."]  # An op shares its name with its folder.


def keep_only_ours(cls: Class) -> None:
    """Show what comes from our own bases, which may have no page, and nothing from PyTorch's."""
    ours = [
        member for member in cls.members.values() if member.taken_from[0].startswith("hyenakit")
    ]
    for member in ours:
        if member.docstring == inspect.getdoc(getattr(nn.Module, member.name, None)):
            member.docstring = ""
    cls.own_members = [
        member
        for member in ours
        if member.docstring or (member.kind == "function" and member.name != "extra_repr")
    ]


def build(folder: Path) -> None:
    names = pdoc.extract.walk_specs(specs())
    for module in map(Module.from_name, names):
        module.submodules = [inner for inner in module.submodules if inner.fullname in names]
        for member in module.members.values():
            if isinstance(member, Class):
                keep_only_ours(member)
    pdoc.render.configure(docformat="google", footer_text=f"hyenakit {hyenakit.__version__}")
    pdoc.pdoc(*specs(), output_directory=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/api"))
    folder = parser.parse_args().folder
    build(folder)
    print(folder / "index.html")
