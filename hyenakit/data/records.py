"""What a file holds, whatever its format."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Record:
    """Token ids, or text in pieces that must be read before the next record is.

    A document stands alone. Any other record is a whole file, which runs on into the next.
    """

    name: str
    content: np.ndarray | Iterable[bytes]
    is_document: bool = True


class Row(NamedTuple):
    """A row of a format with columns: its line or index, and its cells by column."""

    number: int
    cells: dict[str, Any]
