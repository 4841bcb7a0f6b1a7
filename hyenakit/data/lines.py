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


def parse_lines(path: Path, file: BinaryIO, parse: Callable[[int, str], Row]) -> Iterator[Row]:
    """`parse(number, line)` for each line that is not blank. A ValueError marks a bad line."""
    problems, count = [], 0
    with TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            try:
                yield parse(number, line.rstrip())
            except ValueError as error:
                count += 1
                if count <= BAD_LINES_SHOWN:
                    reason = "not UTF-8; save it as UTF-8" if UNDECODED.search(line) else error
                    problems.append(f"  line {number}: {reason}")
    if count > BAD_LINES_SHOWN:
        problems.append(f"  and {count - BAD_LINES_SHOWN:,} more")
    if problems:
        raise InputError("\n".join([f"{path} has bad lines:", *problems]))
