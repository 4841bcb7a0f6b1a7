"""Showing text and progress on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console

# Every control character but tab and newline, those that reorder the text around them, and
# the surrogates that stand for undecoded bytes.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


@contextmanager
def token_bar(
    action: str, total: int | None = None, unit: str = "tokens"
) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on stderr, drawn only while a terminal is watching."""
    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(action),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Results print above the bar, or go to their file.
        disable=not console.is_interactive,
    ) as bars:
        yield partial(bars.advance, bars.add_task(action, total=total))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
