"""A file that was cut into NAME.part0, NAME.part1 and so on, read as if it were whole."""

import io
import re
from glob import escape
from pathlib import Path
from typing import Any, BinaryIO


def whole_name(path: Path) -> Path:
    """The file that `path` is a part of, or else `path`."""
    return path.with_suffix("") if re.fullmatch(r"\.part\d+", path.suffix) else path


def parts_of(path: Path) -> list[Path]:
    """In order. A gap in their numbers is an error."""
    found = [x for x in path.parent.glob(f"{escape(path.name)}.part*") if whole_name(x) == path]
    parts = [Path(f"{path}.part{i}") for i in range(len(found))]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise FileNotFoundError(f"no model at {path}: {missing[0]} is missing")
    return parts


def open_joined(path: Path) -> BinaryIO:
    return path.open("rb") if path.is_file() else io.BufferedReader(_Joined(parts_of(path)))


class _Joined(io.RawIOBase):
    def __init__(self, parts: list[Path]) -> None:
        self._sizes, self._position = {part: part.stat().st_size for part in parts}, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, sum(self._sizes.values()))[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Up to the end of a part. The buffered reader asks again for the rest."""
        offset = self._position
        for part, size in self._sizes.items():
            if offset < size:
                with part.open("rb") as file:
                    file.seek(offset)
                    self._position += (read := file.readinto(buffer))
                return read
            offset -= size
        return 0
