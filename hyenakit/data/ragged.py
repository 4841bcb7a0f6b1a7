"""Rows of different lengths, kept on disk and memory-mapped."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike


class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.values = np.asarray(np.memmap(path, dtype, mode="r"))
        self.offsets = np.asarray(np.memmap(path.with_suffix(".offsets"), np.int64, mode="r"))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class RaggedWriter:
    """Writes the rows of a `Ragged`, each in as many pieces as it comes in."""

    def __init__(self, values: BinaryIO, offsets: BinaryIO) -> None:
        self._values, self._offsets = values, offsets
        self.rows, self.total = -1, 0
        self.end_row()  # The first offset is 0.

    def extend(self, piece: np.ndarray) -> None:
        self._values.write(piece.tobytes())
        self.total += len(piece)

    def end_row(self) -> None:
        self._offsets.write(np.int64(self.total).tobytes())
        self.rows += 1


@contextmanager
def ragged_writer(path: Path) -> Iterator[RaggedWriter]:
    with path.open("wb") as values, path.with_suffix(".offsets").open("wb") as offsets:
        yield RaggedWriter(values, offsets)
