"""A record to token ids."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hyenakit.data.files import PIECE_BYTES
from hyenakit.data.records import Record
from hyenakit.errors import InputError
from hyenakit.models.tokenizer import ByteTokenizer, Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """The ids that a model takes, and its way from text to them, if it has one."""

    size: int
    tokenizer: Tokenizer | None

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.size - 1)

    def encode(self, record: Record, path: Path) -> Iterator[np.ndarray]:
        """The ids of a record from `path`, a piece at a time."""
        for ids in self._pieces(record.content, path):
            if len(ids) and (ids.min() < 0 or ids.max() >= self.size):
                raise InputError(
                    f"{path} has the token id {ids.min() if ids.min() < 0 else ids.max()}, but the "
                    f"vocabulary has ids 0 to {self.size - 1}; use the tokenizer that made the file"
                )
            yield ids.astype(self.dtype)

    def _pieces(self, content: np.ndarray | Iterable[bytes], path: Path) -> Iterator[np.ndarray]:
        if isinstance(content, np.ndarray):
            yield from (content[i : i + PIECE_BYTES] for i in range(0, len(content), PIECE_BYTES))
        elif isinstance(self.tokenizer, ByteTokenizer):
            yield from (np.frombuffer(piece, np.uint8) for piece in content)
        elif self.tokenizer is None:
            raise InputError(f"{path} is text, but the model has no tokenizer; give it .npy ids")
        else:
            try:
                for text in codecs.iterdecode(content, "utf-8-sig"):
                    yield np.array(self.tokenizer.encode(text), np.int64)
            except UnicodeDecodeError as error:
                raise InputError(f"{path} is not UTF-8; save it as UTF-8") from error


BYTES = Vocabulary(ByteTokenizer.vocab_size, ByteTokenizer())
