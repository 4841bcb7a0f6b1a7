import bz2
import gzip
import lzma
import os
from pathlib import Path

import pytest

from hyenakit.data import corpus, read_corpus, records, standard_library
from hyenakit.errors import InputError

TEXT = "Ça va?\r\nOui.\n"


def as_bytes(read):
    return read.records.values.tobytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_a_file_is_read_byte_for_byte(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(records, "PIECE_BYTES", 5)
    write(tmp_path, {"text": TEXT.encode(encoding)})
    assert as_bytes(read_corpus(tmp_path / "text")) == TEXT.encode(encoding)


def test_a_folder_is_read_in_name_order_without_hidden_or_binary_files(tmp_path):
    folder = tmp_path / ".cache"
    write(folder, {"b.txt": b"4", "a/z": b"3", "a/b/c": b"2", "B": b"1", "empty": b""})
    write(folder, {".hidden": b"x", ".git/HEAD": b"x", "a/logo.png": b"\x89PNG\0"})
    read = read_corpus(folder)
    assert as_bytes(read) == b"1234"
    assert read.skipped == [folder / "a/logo.png"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {"corpus/a": b"1", "elsewhere/b": b"2"})
    (tmp_path / "corpus/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus/loop").symlink_to(tmp_path / "corpus")
    assert as_bytes(read_corpus(tmp_path / "corpus")) == b"12"


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "absent", "absent does not exist"),
        ({"a": b""}, "a", "a is empty"),
        ({"a": b"text"}, "a/b", "cannot read .*b"),
        ({"a": gzip.compress(b"text")}, "a", r"a is a gzip file whose name does not end in \.gz"),
        ({"a": bz2.compress(b"text")}, "a", "a is a bzip2 file"),
        ({"a": lzma.compress(b"text")}, "a", "a is an xz file"),
        ({"a.gz": gzip.compress(b"text")[:-9]}, "a.gz", "a.gz is truncated or damaged"),
        ({"a.gz": b"text"}, "a.gz", "Not a gzipped file"),
        ({"a.fa": b">only a header"}, "a.fa", "a.fa is empty"),
        ({"a": b"\x7fELF\0\0"}, "a", "a is a binary file"),
        ({"d/.hidden": b"text"}, "d", "d holds no text"),
        ({"d/a.xz": lzma.compress(b"text")}, "d", r"not text, such as .*a\.xz"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, files, path, message):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path / path)


def test_the_default_corpus_is_the_standard_library_without_packages():
    source = as_bytes(standard_library())
    assert Path(os.__file__).read_bytes() in source
    assert Path(pytest.__file__).read_bytes() not in source


def test_the_default_corpus_leaves_out_packages_installed_inside_it(tmp_path, monkeypatch):
    write(tmp_path, {"a.py": b"1", "b/c.py": b"2", "LICENSE.txt": b"x", "site-packages/d.py": b"x"})
    monkeypatch.setattr(corpus.sysconfig, "get_path", lambda name: tmp_path)
    assert as_bytes(standard_library()) == b"12"
