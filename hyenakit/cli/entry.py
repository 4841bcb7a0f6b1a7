"""Parses the command line, runs a command and reports what the user can mend."""

import argparse
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from hyenakit import __version__
from hyenakit.cli import failures
from hyenakit.errors import DivergedError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    with failures.leaving_on_ctrl_c():
        from hyenakit.cli import importing
        from hyenakit.data.terminal import printable

        arguments = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every stream can encode a plot or a sample.
    # A run has its own handler. Until then, a process that waits for the others must be killable.
    sigterm = nullcontext() if arguments.command == "train" else failures.unwinding_on_sigterm()
    try:
        with sigterm, _notices_on_stderr(), failures.threads_quiet_on_a_full_disk():
            importing.import_modules(arguments)
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        _flush_or_drop_results()
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if any(isinstance(cause, KeyboardInterrupt) for cause in failures.chain(error)):
            print(failures.INTERRUPTED, file=sys.stderr)
            return 128 + signal.SIGINT
        if (message := _explained(error, arguments)) is None:
            raise
        _flush_or_drop_results()
        print(printable(f"hyenakit: error: {message}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    from hyenakit.cli import embed, generate, info, predict, score, train, variants

    parser = argparse.ArgumentParser(
        prog="hyenakit", description="Hyena- and H3-style sequence models."
    )
    parser.add_argument("--version", action="version", version=f"hyenakit {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (train, generate, score, embed, predict, variants, info):
        command.register(commands)
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command == "train" and not any(word.startswith("-") for word in rest):
        arguments.overrides += rest  # argparse stops collecting them at an option.
    elif rest:
        advice = "; set a key as in data.path=FILE" * (arguments.command == "train")
        parser.error(f"unrecognized arguments: {' '.join(rest)}{advice}")
    return arguments


def _explained(error: BaseException, arguments: argparse.Namespace) -> str | None:
    """The message for a failure, or None if it is a bug. A command says how to use less memory."""
    if isinstance(error, InputError | DivergedError):
        return str(error)
    if failures.is_out_of_memory(error):
        return f"out of memory; {getattr(arguments, 'less_memory', 'free some')}"
    if message := failures.full_disk(error):
        return f"{message}; free some space, and repeat the command"
    return None


def _flush_or_drop_results() -> None:
    """Or Python would try again as it exits, and print that failure too."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Show what the library logs, such as that it is waiting for a compiler.

    A warning is shown without the line of our code that Python would quote.
    """
    from hyenakit.cli.loading import say

    log, handler = logging.getLogger("hyenakit"), logging.StreamHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning:", str(message))
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
