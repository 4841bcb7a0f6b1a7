"""Parses the command line, runs a command and reports what the user can mend."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hyenakit import __version__
from hyenakit.cli import embed, generate, importing, info, score, train
from hyenakit.data.terminal import printable
from hyenakit.errors import DivergedError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="hyenakit", description="Hyena- and H3-style sequence models."
    )
    parser.add_argument("--version", action="version", version=f"hyenakit {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (train, generate, score, embed, info):
        command.register(commands)
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command == "train" and not any(word.startswith("-") for word in rest):
        arguments.overrides += rest  # argparse stops collecting them at an option.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every stream can encode a plot or a sample.
    try:
        with _notices_on_stderr():
            importing.import_modules(arguments)
            arguments.run(arguments)
        sys.stdout.flush()
    except (InputError, DivergedError) as error:
        print(printable(f"hyenakit: error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


@contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Show what the library logs, such as that it is waiting for a compiler."""
    log, handler = logging.getLogger("hyenakit"), logging.StreamHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
