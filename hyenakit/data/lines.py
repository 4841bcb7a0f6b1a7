"""Parsing a file line by line, and reporting its bad lines together."""

import re
from bisect import insort
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from hyenakit.data.files import Source
from hyenakit.errors import InputError

Parsed = TypeVar("Parsed")

BAD_LINES_SHOWN = 10
UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "not UTF-8; save it as UTF-8"
BOM = "\ufeff"


class BadLines:
    """Collects what is wrong with a file's lines or rows, for one error that lists the first."""

    def __init__(self, path: Path, unit: str = "line") -> None:
        self.path, self.unit, self.count = path, unit, 0
        self.shown: list[tuple[int, str]] = []

    def add(self, number: int, reason: object) -> None:
        self.count += 1
        insort(self.shown, (number, str(reason)))
        del self.shown[BAD_LINES_SHOWN:]

    def check(self, *advice: str) -> None:
        if self.count:
            shown = [f"  {self.unit} {number}: {reason}" for number, reason in self.shown]
            rest = self.count - len(self.shown)
            more = [f"  and {rest:,} more"] if rest else []
            lines = [f"{self.path} has bad {self.unit}s:", *shown, *more, *advice]
            raise InputError("\n".join(lines))


def parse_lines(
    source: Source, parse: Callable[[int, str], Parsed], bad: BadLines
) -> Iterator[Parsed]:
    """`parse(number, line)` for each line that is not blank. A ValueError marks a bad line."""
    with source.text() as lines:
        for number, line in enumerate(lines, start=1):
            if line := line.lstrip(BOM).strip():  # Joined files keep their byte-order marks.
                try:
                    yield parse(number, line)
                except ValueError as error:
                    bad.add(number, NOT_UTF8 if UNDECODED.search(line) else error)
