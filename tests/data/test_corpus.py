import gzip
import os
from pathlib import Path

import pytest

from hyenakit.data import Options, corpus, read_corpus, standard_library
from hyenakit.data.formats import flat
from hyenakit.errors import InputError
from tests.data.samples import contents, saved_dataset, write

TEXT = "Ça va?\r\nOui.\n"


def as_bytes(read):
    return read.records.values.tobytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_a_file_is_read_byte_for_byte(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(flat, "PIECE_BYTES", 5)
    write(tmp_path, {"text": TEXT.encode(encoding)})
    assert as_bytes(read_corpus(tmp_path / "text")) == TEXT.encode(encoding)


def test_a_folder_is_read_in_name_order_without_hidden_or_binary_files(tmp_path):
    folder = tmp_path / ".cache"
    write(folder, {"b.txt": b"4", "a/z": b"3", "a/b/c": b"2", "B": b"1", "empty": b""})
    write(folder, {".hidden": b"x", ".git/HEAD": b"x", "a/logo.png": b"\x89PNG\0"})
    read = read_corpus(folder)
    assert as_bytes(read) == b"1234"
    assert read.left_out == [f"{folder / 'a/logo.png'}: a binary file (it has NUL bytes)"]


GENOME = {
    "g.fa": ">chr1\nACGT\n",
    "g.fa.fai": "chr1\t4\t6\t4\t5\n",
    "g.dict": "@HD\tVN:1.0\n@SQ\tSN:chr1\tLN:4\n",
    "g.gff": "##gff-version 3\n",
    "README.md": "# A download\n",
    "md5checksums.txt": "d41d8cd9  g.fa\n",
    "samples.tsv": "name\tplace\ng\there\n",
    "assembly_data_report.jsonl": '{"accession": "x"}\n',
    "h.fna.gz": gzip.compress(b">chr2\nGG\n"),
}


@pytest.mark.parametrize("format", ["auto", "fasta"])
def test_a_folder_of_genomes_gives_their_sequences_and_lists_the_rest(tmp_path, format):
    write(tmp_path, GENOME)
    read = read_corpus(tmp_path, options=Options(format))
    assert contents(read) == [("chr1", b"ACGT"), ("chr2", b"GG")]
    assert read.summary() == f"{tmp_path} as FASTA, 2 records: 6 tokens"
    assert [note.replace(f"{tmp_path}/", "") for note in read.left_out] == [
        "README.md, assembly_data_report.jsonl, md5checksums.txt and 1 more: metadata",
        "g.dict: a SAM file or a sequence dictionary",
        "g.fa.fai: an index of sequences",
        "g.gff: a GFF or GTF file of annotations",
    ]


def test_among_texts_a_readme_a_log_and_a_table_are_texts(tmp_path):
    files = {"README": "1", "a.csv": "x,y\n", "b.log": '{"x": 1}\n{"x": 2}', "state.json": "{}"}
    write(tmp_path, files)
    assert as_bytes(read_corpus(tmp_path)) == "".join(files.values()).encode()


def test_notes_and_scripts_beside_a_genome_are_left_out(tmp_path):
    write(tmp_path, {"a.fa": ">a\n" + "AC" * 1000, "get.sh": "ls a.fa", "notes.txt": "mouse"})
    read = read_corpus(tmp_path)
    assert contents(read) == [("a", b"AC" * 1000)]
    assert read.left_out == [f"{tmp_path / 'get.sh'}, {tmp_path / 'notes.txt'}: metadata"]


def test_text_and_records_may_share_a_folder(tmp_path):
    write(tmp_path, {"a.fa": ">a\nAC\n", "b.txt": "prose", "c.csv": "text\none\ntwo\n"})
    kinds = "FASTA, 1 record, and plain text, 1 record, and a table, 2 records"
    assert read_corpus(tmp_path).summary() == f"{tmp_path} as {kinds}: 13 tokens"


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    files = saved_dataset({"text": ["one", "two", "three"]}, shards=2)
    write(tmp_path, files | {"cache-0f.arrow": files["data-00000-of-00002.arrow"]})
    read = read_corpus(tmp_path)
    assert as_bytes(read) == b"onetwothree" * 2
    assert read.left_out[0].count(str(tmp_path)) == 3
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00002\.arrow does not exist"):
        read_corpus(tmp_path)


def test_of_several_saved_splits_only_train_is_read_unless_another_is_named(tmp_path):
    write(tmp_path, {"dataset_dict.json": '{"splits": ["train", "test"]}'})
    for split in ("train", "test"):
        write(tmp_path / split, saved_dataset({"text": [split]}))
    read = read_corpus(tmp_path)
    assert (as_bytes(read), as_bytes(read_corpus(tmp_path / "test"))) == (b"train", b"test")
    assert any(note.endswith("not in the train split") for note in read.left_out)


def test_shards_of_held_out_splits_are_left_out_beside_those_of_train(tmp_path):
    shards = {f"{s}-00000-of-00001.jsonl": f'{{"text": "{s}"}}' for s in ("test", "validation")}
    write(tmp_path, shards)
    assert as_bytes(read_corpus(tmp_path)) == b"testvalidation"
    write(tmp_path, {"train-00000-of-00001-a1b2.jsonl": '{"text": "train"}'})
    read = read_corpus(tmp_path)
    assert as_bytes(read) == b"train"
    assert read.left_out[0].endswith("validation-00000-of-00001.jsonl: not in the train split")


def test_a_folder_of_parquet_with_its_metadata_gives_its_rows(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table, groups = pyarrow.table({"text": ["one", "two"]}), []
    parquet.write_to_dataset(table, tmp_path, metadata_collector=groups)
    parquet.write_metadata(table.schema, tmp_path / "_metadata", metadata_collector=groups)
    write(tmp_path, {"_SUCCESS": ""})
    assert contents(read_corpus(tmp_path)) == [("row 0", b"one"), ("row 1", b"two")]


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
        ({"a.gz": gzip.compress(b"text")[:-9]}, "a.gz", "a.gz is truncated or damaged"),
        ({"a.fa": b">only a header"}, "a.fa", "a.fa is empty"),
        ({"a": b"\x7fELF\0\0"}, "a", "a is a binary file"),
        ({"d/.hidden": b"text"}, "d", "d holds no text"),
        ({"d/a.bin": b"ab"}, "d", r"nothing that we read \(.*a\.bin: .*set data\.format"),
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
