"""Text files to one array of bytes."""

import codecs
import re
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hyenakit.errors import InputError

CHUNK_BYTES = 1 << 20

SIGNATURES = {
    "a gzip file": rb"\x1f\x8b",
    "a bzip2 file": rb"BZh\d1AY&SY",
    "an xz file": rb"\xfd7zXZ",
    "a Zstandard file": rb"\x28\xb5\x2f\xfd",
    "a zip archive": rb"PK\x03\x04",
    "a PDF file": rb"%PDF-\d",
}
WIDE_TEXT_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# Installed packages, test suites and generated tables.
NOT_LIBRARY_SOURCE = {
    *("site-packages", "dist-packages"),
    *("test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}


@dataclass(frozen=True)
class Corpus:
    """Files end to end, as a 1-D uint8 tensor. `skipped` lists those that were not text."""

    name: str
    tokens: Tensor
    skipped: list[Path]


def read_corpus(path: Path) -> Corpus:
    """Read a text file, or every text file under a folder that is not hidden, in name order."""
    try:
        if path.is_dir():
            return _read_files(str(path), _walk(path))
        text = bytearray()
        if kind := _append(text, path):
            raise InputError(f"{path} is {kind}, not text; unpack or convert it first")
        if not text:
            raise InputError(f"{path} is empty")
        return Corpus(str(path), torch.frombuffer(text, dtype=torch.uint8), [])
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist") from error
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error


def standard_library() -> Corpus:
    """The source of the running Python's standard library: a corpus that every machine has."""
    files = _walk(Path(sysconfig.get_path("stdlib")), exclude=NOT_LIBRARY_SOURCE)
    return _read_files("Python's standard library", (f for f in files if f.suffix == ".py"))


def _walk(
    folder: Path, exclude: Collection[str] = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # A link has led back to where we came from.
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in exclude:
            continue
        if path.is_dir():
            yield from _walk(path, exclude, (*ancestors, folder.resolve()))
        else:
            yield path


def _read_files(name: str, files: Iterable[Path]) -> Corpus:
    text, skipped = bytearray(), []
    for file in files:
        if not file.is_file() or _append(text, file):
            skipped.append(file)
    if not text:
        reason = "it is empty, hidden files aside"
        if skipped:
            reason = f"only files that are not text, such as {skipped[0]}"
        raise InputError(f"{name} holds no text: {reason}")
    return Corpus(name, torch.frombuffer(text, dtype=torch.uint8), skipped)


def _append(text: bytearray, path: Path) -> str | None:
    """Add a file's bytes to `text`. If it is not text, add nothing and say what it is."""
    with path.open("rb") as file:
        chunk = file.read(CHUNK_BYTES)
        if kind := _binary_kind(chunk):
            return kind
        while chunk:
            text += chunk
            chunk = file.read(CHUNK_BYTES)
    return None


def _binary_kind(head: bytes) -> str | None:
    for kind, signature in SIGNATURES.items():
        if re.match(signature, head):
            return kind
    if b"\0" in head and not head.startswith(WIDE_TEXT_MARKS):
        return "a binary file (it has NUL bytes)"
    return None
