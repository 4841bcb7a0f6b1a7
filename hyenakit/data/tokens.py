"""A record to token ids."""

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from hyenakit.data.files import PIECE_BYTES, encoding_of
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

    def id_of(self, token: str) -> int:
        """The id that `token` gives in digits, or of the one token that it spells."""
        if token.isdecimal():
            ids = [int(token)]
        else:
            encoder = Encoder(self)
            ids = [] if self.tokenizer is None else encoder.encode_text(token).tolist()
            ids = [] if encoder.unknown else ids
        if len(ids) != 1 or ids[0] >= self.size:
            raise ValueError(
                f"must be an id from 0 to {self.size - 1} or the text of one token, got {token!r}"
            )
        return ids[0]


class Encoder:
    """Encodes records, and counts in `unknown` what the tokenizer has no token for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.tokenizer = vocabulary, vocabulary.tokenizer
        self.dtype, self.unknown, self.total = vocabulary.dtype, 0, 0
        self._dropped: dict[str, bool] = {}

    def encode(self, record: Record, path: Path) -> Iterator[np.ndarray]:
        """The ids of a record from `path`, a piece at a time."""
        size = self.vocabulary.size
        for ids in self._pieces(record, path):
            if len(ids) and (ids.min() < 0 or ids.max() >= size):
                raise InputError(
                    f"{path} has the token id {ids.min() if ids.min() < 0 else ids.max()}, but the "
                    f"vocabulary has ids 0 to {size - 1}; use the tokenizer that made the file"
                )
            yield ids.astype(self.dtype)

    def encode_text(self, text: str) -> np.ndarray:
        assert self.tokenizer is not None
        ids = np.array(self.tokenizer.encode(text), np.int64)
        self.total += len(ids)
        if self._unknown_id is not None:
            self.unknown += int((ids == self._unknown_id).sum())
        elif not isinstance(self.tokenizer, ByteTokenizer):
            lost = sum(text.count(character) for character in set(text) if self._drops(character))
            self.unknown, self.total = self.unknown + lost, self.total + lost
        return ids

    def warning(self) -> str:
        if not self.unknown:
            return ""
        return (
            f"{100 * self.unknown / self.total:.3g}% of the tokens ({self.unknown:,}) are unknown "
            "to the tokenizer; is it meant for this kind of text or sequence?"
        )

    @cached_property
    def _unknown_id(self) -> int | None:
        model = json.loads(getattr(self.tokenizer, "definition", "{}")).get("model", {})
        token = model.get("unk_token")
        return model.get("unk_id") if token is None else model["vocab"].get(token)

    def _drops(self, character: str) -> bool:
        """A tokenizer with no token for the unknown leaves it out."""
        assert self.tokenizer is not None
        if character not in self._dropped:
            self._dropped[character] = not (character.isspace() or self.tokenizer.encode(character))
        return self._dropped[character]

    def _pieces(self, record: Record, path: Path) -> Iterator[np.ndarray]:
        content = record.content
        if isinstance(content, np.ndarray):
            yield from (content[i : i + PIECE_BYTES] for i in range(0, len(content), PIECE_BYTES))
        elif isinstance(self.tokenizer, ByteTokenizer):
            yield from (np.frombuffer(piece, np.uint8) for piece in content)
        elif self.tokenizer is None:
            raise InputError(f"{path} is text, but the model has no tokenizer; give it .npy ids")
        else:
            try:
                yield from map(self.encode_text, _decoded(content, record.is_document))
            except UnicodeDecodeError as error:
                raise InputError(f"{path} is not UTF-8; save it as UTF-8") from error


def _decoded(pieces: Iterable[bytes], is_document: bool) -> Iterator[str]:
    """Documents come from readers, in UTF-8. A whole file may have a byte-order mark."""
    first = next(pieces := iter(pieces), b"")
    marked = not is_document and first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return codecs.iterdecode(chain([first], pieces), encoding_of(first) if marked else "utf-8-sig")


BYTES = Vocabulary(ByteTokenizer.vocab_size, ByteTokenizer())
