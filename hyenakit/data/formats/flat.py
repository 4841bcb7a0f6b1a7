"""Files with no structure to parse: plain text, and arrays of token ids."""

from collections.abc import Iterator

import numpy as np

from hyenakit.data.files import PIECE_BYTES, Source, reading
from hyenakit.data.records import Record
from hyenakit.errors import InputError


def read_text(source: Source) -> Iterator[Record]:
    def pieces() -> Iterator[bytes]:
        """They end where a line does, so that a tokenizer sees whole words."""
        while piece := source.file.read(PIECE_BYTES):
            yield piece + source.file.readline(PIECE_BYTES)

    yield Record(str(source.path), pieces(), is_document=False)


def read_npy(source: Source) -> Iterator[Record]:
    with source.on_disk() as file:
        with reading(source.path, ValueError):
            ids = np.asarray(np.lib.format.open_memmap(file, mode="r"))
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
            raise InputError(
                f"{source.path} must hold integer token ids, (length,) or (records, length); "
                f"got {ids.dtype} of shape {ids.shape}"
            )
        if ids.ndim == 1:
            yield Record(str(source.path), ids, is_document=False)
        else:
            yield from (Record(f"row {index}", row) for index, row in enumerate(ids))


def read_ids(dtype: str, source: Source) -> Iterator[Record]:
    """Little-endian ids with no header, as `ndarray.tofile` writes them."""
    stored = np.dtype(dtype).newbyteorder("<")
    with source.on_disk() as file:
        if (size := file.stat().st_size) % stored.itemsize:
            raise InputError(
                f"{source.path} is truncated or is not {dtype}: its {size:,} bytes are not a "
                f"multiple of {stored.itemsize}"
            )
        if size:
            yield Record(str(source.path), np.memmap(file, stored, "r"), is_document=False)
