"""A file or a folder to its records' tokens, memory-mapped."""

import json
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hyenakit.data import cache
from hyenakit.data.files import Source, reading
from hyenakit.data.folders import files_of, sources, walk
from hyenakit.data.formats import AUTO, SETTING, TEXT, Format
from hyenakit.data.labelled import in_upper_case_if_bases
from hyenakit.data.ragged import Ragged, RaggedWriter, ragged_writer
from hyenakit.data.records import Record
from hyenakit.data.terminal import counted, token_bar
from hyenakit.data.tokens import BYTES, Encoder, Vocabulary
from hyenakit.errors import InputError

# Installed packages, test suites and generated tables.
NOT_LIBRARY_SOURCE = {
    *("site-packages", "dist-packages"),
    *("test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}


@dataclass(frozen=True)
class Options:
    """How to read: the values of `data.format` and `data.text_column`, and the end token's id.

    With `upper_case_bases`, a column of DNA or RNA is put in upper case, as a table of labels is.
    """

    format: str = AUTO
    text_column: str = "text"
    end_token: int | None = None
    upper_case_bases: bool = False


DEFAULTS = Options()
# Gives each record after its file and its format's title, and notes in a list what it leaves out.
Reader = Callable[[list[str]], Iterable[tuple[Path, str, Record]]]


@dataclass(frozen=True)
class Corpus:
    """The token ids and the name of each record.

    `has_documents` says that the records must be kept apart. `formats` counts them by format.
    `left_out` describes the files and lines that were not read, and `warning` any doubt.
    """

    source: str
    records: Ragged
    names: Ragged
    has_documents: bool
    formats: dict[str, int]
    left_out: list[str]
    warning: str

    def name(self, index: int) -> str:
        return json.loads(self.names[index].tobytes())

    def summary(self) -> str:
        kinds = (f"{title}, {counted(count, 'record')}" for title, count in self.formats.items())
        tokens = counted(len(self.records.values), "token")
        return f"{self.source} as {', and '.join(kinds)}: {tokens}"


def read_corpus(
    path: Path, vocabulary: Vocabulary = BYTES, options: Options = DEFAULTS, *, keep: bool = False
) -> Corpus:
    """Tokenise a file, or those under a folder. `keep` caches a large corpus for the next call."""
    settings = vocabulary.size, getattr(vocabulary.tokenizer, "definition", None), astuple(options)
    files = files_of(path)
    with reading(path):
        entry = cache.entry_for(path, files, *settings) if keep else None
    read = partial(_read, path, files, options)
    return _corpus(str(path), path, read, vocabulary, options.end_token, entry)


def corpus_of(path: Path, title: str, records: Iterable[Record], vocabulary: Vocabulary) -> Corpus:
    """Tokenise records that were cut from the file at `path`. `title` stands for their format."""
    found = ((path, title, record) for record in records)
    return _corpus(str(path), path, lambda _: found, vocabulary, None, None)


def standard_library(vocabulary: Vocabulary = BYTES, end_token: int | None = None) -> Corpus:
    """The source of the running Python's standard library: a corpus that every machine has."""
    root, options = Path(sysconfig.get_path("stdlib")), Options("text", end_token=end_token)
    files = [file for file in walk(root, exclude=NOT_LIBRARY_SOURCE) if file.suffix == ".py"]
    read = partial(_read, root, files, options)
    return _corpus("Python's standard library", root, read, vocabulary, end_token, None)


def _corpus(
    source: str,
    root: Path,
    read: Reader,
    vocabulary: Vocabulary,
    end_token: int | None,
    entry: Path | None,
) -> Corpus:
    with cache.filled(entry, partial(_tokenise, root, read, vocabulary, end_token)) as folder:
        notes = json.loads((folder / "notes.json").read_text())
        records = Ragged(folder / "tokens", vocabulary.dtype)
        return Corpus(source, records, Ragged(folder / "names", np.uint8), **notes)


def _tokenise(
    root: Path, read: Reader, vocabulary: Vocabulary, end_token: int | None, folder: Path
) -> None:
    encoder, formats, documents = Encoder(vocabulary), Counter[str](), end_token is not None
    left_out: list[str] = []
    with (
        ragged_writer(folder / "tokens") as tokens,
        ragged_writer(folder / "names") as names,
        token_bar("reading") as advance,
    ):
        for path, title, record in read(left_out):
            pieces = _watched(encoder.encode(record, path), advance)
            for name in _write(record, pieces, tokens, end_token):
                names.extend(np.frombuffer(json.dumps(name).encode(), np.uint8))
                names.end_row()
                formats[title] += 1
            documents |= record.is_document
    if not tokens.total:
        raise InputError(_why_empty(root, left_out))
    notes: dict[str, Any] = {"has_documents": documents and tokens.rows > 1, "formats": formats}
    notes |= {"left_out": left_out, "warning": encoder.warning()}
    (folder / "notes.json").write_text(json.dumps(notes))


def _read(
    root: Path, files: list[Path], options: Options, left_out: list[str]
) -> Iterator[tuple[Path, str, Record]]:
    for source, format in sources(root, files, options.format, options.text_column, left_out):
        records = _records(source, format, options.format)
        if options.upper_case_bases and format.rows:
            records = in_upper_case_if_bases(records)
        yield from ((source.path, format.title, record) for record in records)


def _records(source: Source, format: Format, stated: str) -> Iterator[Record]:
    if format.read is None:
        raise format.refusal(source)
    try:
        yield from format.read(source)
    except InputError as error:
        if stated != AUTO or format is TEXT or format.is_named_by(source):
            raise
        raise InputError(
            f"{error}\nIt starts like {format.title}. If it is something else, set {SETTING}"
        ) from error


def _watched(pieces: Iterable[np.ndarray], advance: Callable[[int], None]) -> Iterator[np.ndarray]:
    for ids in pieces:
        advance(len(ids))
        yield ids


def _write(
    record: Record, pieces: Iterable[np.ndarray], tokens: RaggedWriter, end: int | None
) -> Iterator[str]:
    """Write a record as one row or several, and give each row's name.

    A whole file is cut after each `end` in it. Text that does not close with one is given one.
    """
    cuts, last = 0, None
    for ids in pieces:
        if end is not None and not record.is_document:
            *documents, ids = np.split(ids, np.flatnonzero(ids == end) + 1)
            for document in documents:
                tokens.extend(document)
                tokens.end_row()
                cuts, last = cuts + 1, None
                yield f"{record.name}:{cuts}"
        tokens.extend(ids)
        last = ids[-1] if len(ids) else last
    runs_on = isinstance(record.content, np.ndarray) and not record.is_document  # As a shard does.
    if end is not None and last is not None and last != end and not runs_on:
        tokens.extend(np.array([end], last.dtype))
    if last is not None or not cuts:
        tokens.end_row()
        yield f"{record.name}:{cuts + 1}" if cuts else record.name


def _why_empty(root: Path, left_out: list[str]) -> str:
    if not root.is_dir():
        return f"{root} is empty: it has no tokens"
    if left_out:
        listing = "; ".join(left_out)
        return f"{root} holds nothing that we read ({listing}). Name a file, or set {SETTING}"
    return f"{root} holds no text: it is empty, hidden files aside"
