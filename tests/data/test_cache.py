import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from hyenakit.data import Options, Vocabulary, cache, corpus, read_corpus
from hyenakit.errors import InputError
from hyenakit.models.tokenizer import JsonTokenizer
from tests.data.samples import PACKERS, WORDS, write_json_lines, write_tokenizer

POOLS = []  # pyarrow crashes if a buffer outlives its pool.


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING_BYTES", 20)
    return lambda: list(tmp_path.glob("cache/hyenakit/*/*"))


def test_a_large_corpus_is_tokenised_once(tmp_path, monkeypatch):
    (folder := tmp_path / "corpus").mkdir()
    write_json_lines(folder / "a.jsonl", ["one", "two"])
    (folder / "logo.png").write_bytes(b"\0")
    first = read_corpus(folder, keep=True)
    monkeypatch.delattr(corpus, "sources")
    again = read_corpus(folder, keep=True)
    assert (again.records[1].tobytes(), again.name(1)) == (b"two", "line 2")
    assert (again.has_documents, again.summary()) == (True, first.summary())
    assert "logo.png" in again.left_out[0]


def test_a_changed_file_replaces_its_entry(tmp_path, entries):
    path = tmp_path / "a.jsonl"
    before = read_corpus(write_json_lines(path, ["one", "two"]), keep=True)
    after = read_corpus(write_json_lines(path, ["one", "three"]), keep=True)
    assert (before.records[1].tobytes(), after.records[1].tobytes()) == (b"two", b"three")
    assert len(entries()) == 1


def test_readers_at_once_tokenise_once_and_clear_what_a_killed_one_left(
    tmp_path, entries, monkeypatch
):
    path = write_json_lines(tmp_path / "a.jsonl", ["one"] * 2000)
    read_corpus(path, keep=True)
    entries()[0].rename(entries()[0].with_name("unfinished"))
    monkeypatch.setattr(corpus, "sources", reader := Mock(wraps=corpus.sources))
    with ThreadPoolExecutor() as pool:
        sizes = list(pool.map(lambda _: len(read_corpus(path, keep=True).records), range(4)))
    assert (sizes, reader.call_count, len(entries())) == ([2000] * 4, 1, 1)


def test_each_tokenizer_has_its_own_entry(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", ["the quick brown fox"])
    for words in (WORDS, WORDS[::-1]):
        tokenizer = JsonTokenizer.from_file(write_tokenizer(tmp_path / "tokenizer.json", words))
        read = read_corpus(path, Vocabulary(len(words), tokenizer), keep=True)
        assert read.records[0][-1] == words.index("fox")


def test_each_way_of_reading_has_its_own_entry(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "one", "title": "1"}')
    for options, want in [
        (Options(), b"one"),
        (Options(text_column="title"), b"1"),
        (Options(end_token=0), b"one\0"),
        (Options("text"), path.read_bytes()),
    ]:
        assert read_corpus(path, options=options, keep=True).records[0].tobytes() == want


def test_small_bad_and_unkept_corpora_leave_nothing(tmp_path, entries):
    read_corpus(write_json_lines(tmp_path / "a.jsonl", ["a"]), keep=True)
    read_corpus(write_json_lines(tmp_path / "b.jsonl", ["one", "two"]))
    with pytest.raises(InputError, match="line 2"):
        read_corpus(write_json_lines(tmp_path / "c.jsonl", ["one", None]), keep=True)
    assert entries() == []


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="set XDG_CACHE_HOME"):
        read_corpus(write_json_lines(tmp_path / "a.jsonl", ["one", "two"]), keep=True)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.parquet", "a.arrow"])
def test_a_corpus_is_never_whole_in_memory(tmp_path, name):
    """32 MiB of random digits, and in Parquet a single row group."""
    path, pa = tmp_path / name, pytest.importorskip("pyarrow")
    texts = [random.Random(row).randbytes(2**13).hex() for row in range(2**11)]
    if name == "a.txt":
        path.write_text("".join(texts))
    elif name == "a.jsonl.zst":
        path.write_bytes(PACKERS[".zst"](write_json_lines(path, texts).read_bytes()))
    elif name == "a.parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pa.table({"text": texts}), path, write_batch_size=8)
    else:
        with pa.ipc.new_stream(path, pa.schema({"text": pa.string()})) as file:
            file.write_table(pa.table({"text": texts}), 8)
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        read = read_corpus(path)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)
    assert len(read.records.values) == 2**25 > 2 * peak
