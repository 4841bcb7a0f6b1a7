"""Text to token ids and back."""

from collections.abc import Iterable

from torch import Tensor


class ByteTokenizer:
    """Each byte of a text's UTF-8 form is one token. There are no special tokens."""

    vocab_size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int] | Tensor) -> str:
        """The text of one sequence. Bytes that are not UTF-8 become U+FFFD."""
        if isinstance(ids, Tensor):
            if ids.ndim != 1:
                raise ValueError(f"ids must be one sequence, got shape {tuple(ids.shape)}")
            ids = ids.tolist()
        return bytes(map(int, ids)).decode(errors="replace")
