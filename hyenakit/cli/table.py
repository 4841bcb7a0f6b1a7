"""TSV on stdout."""

import csv
import sys

from hyenakit.data.terminal import printable

FORMULA_STARTS = ("=", "+", "-", "@")


def print_row(name: str, *values: object) -> None:
    """One line, whatever the name holds. A spreadsheet shows the name and never evaluates it."""
    name = printable(name).replace("\t", r"\t").replace("\n", r"\n")
    if name.lstrip().startswith(FORMULA_STARTS):
        name = f"'{name}"
    csv.writer(sys.stdout, delimiter="\t", lineterminator="\n").writerow([name, *values])
