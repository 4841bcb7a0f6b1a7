"""Parsing a file line by line, and reporting its bad lines together."""

import re
from collections.abc import Callable, Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TypeVar

from hyenakit.errors import InputError

Row = TypeVar("Row")

BAD_LINES_SHOWN = 10
UNDECODED = re.compile("[\udc80-\udcff]")


class BadLines:
    """Collects what is wrong with a file's lines, for one error that lists the first few."""

    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        self.shown: list[str] = []

    def add(self, number: int, reason: object) -> None:
        self.count += 1
        if self.count <= BAD_LINES_SHOWN:
            self.shown.append(f"  line {number}: {reason}")

    def check(self) -> None:
        if self.count:
            rest = self.count - len(self.shown)
            more = [f"  and {rest:,} more"] if rest else []
            raise InputError("\n".join([f"{self.path} has bad lines:", *self.shown, *more]))


def parse_lines(path: Path, file: BinaryIO, parse: Callable[[int, str], Row]) -> Iterator[Row]:
    """`parse(number, line)` for each line that is not blank. A ValueError marks a bad line."""
    bad = BadLines(path)
    with TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            try:
                yield parse(number, line.rstrip())
            except ValueError as error:
                bad.add(number, "not UTF-8; save it as UTF-8" if UNDECODED.search(line) else error)
    bad.check()
