"""TSV on stdout."""

import csv
import sys

from hyenakit.data.terminal import printable

FORMULA_STARTS = ("=", "+", "-", "@")


def print_row(*values: object) -> None:
    """One line, whatever its texts hold. None is an empty cell."""
    cells = [_as_text(value) if isinstance(value, str) else value for value in values]
    csv.writer(sys.stdout, delimiter="\t", lineterminator="\n").writerow(cells)


def _as_text(text: str) -> str:
    """What a spreadsheet shows and never evaluates."""
    text = printable(text).replace("\t", r"\t").replace("\n", r"\n")
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
