"""Rows of different lengths, kept on disk and memory-mapped."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.values = np.asarray(np.memmap(path, dtype, mode="r"))
        self.offsets = np.asarray(np.memmap(path.with_suffix(".offsets"), np.int64, mode="r"))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


@contextmanager
def ragged_writer(path: Path) -> Iterator[Callable[[Iterable[np.ndarray]], None]]:
    """A function that appends one row, given in pieces."""
    with path.open("wb") as values, path.with_suffix(".offsets").open("wb") as offsets:
        total = 0

        def append(pieces: Iterable[np.ndarray]) -> None:
            nonlocal total
            for piece in pieces:
                values.write(piece.tobytes())
                total += len(piece)
            offsets.write(np.int64(total).tobytes())

        append([])  # The first offset is 0.
        yield append
