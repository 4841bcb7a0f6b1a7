"""Each file is read as what it is, or refused as what it is."""

import gzip
import io
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from hyenakit.data import Options, Vocabulary, read_corpus
from hyenakit.data.files import opened
from hyenakit.data.formats import TEXT, identify
from hyenakit.data.tokens import BYTES
from hyenakit.errors import InputError
from hyenakit.models.tokenizer import JsonTokenizer
from tests.data.samples import (
    FORMATS,
    PACKERS,
    arrow_bytes,
    bgzip,
    contents,
    read,
    saved_as,
    write,
    write_tokenizer,
)
from tests.support import ROOT

RECORDS = {"a": "ACGTN", "b": "G", "long": "GATTACA" * 20}
WANT = [(name, text.encode()) for name, text in RECORDS.items()]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("format", FORMATS)
def test_records_are_the_same_in_every_format_under_any_name(tmp_path, format, packing):
    data = PACKERS[packing](saved_as(format, RECORDS))
    for name in (f"a.{format}{packing}", "a.txt", "a.gz"):
        assert read(tmp_path / name, data) == WANT
    assert read(tmp_path / "a", data, format=format.replace("feather", "arrow")) == WANT
    assert read(tmp_path / "a", data, format="text")[0][1] == saved_as(format, RECORDS)


@pytest.mark.parametrize("packing", [packing for packing in PACKERS if packing])
def test_a_packed_file_that_is_cut_or_damaged_is_refused(tmp_path, packing):
    data = PACKERS[packing](saved_as("fasta", RECORDS))
    for broken in (data[:-1], data[: len(data) // 2], data[:20] + bytes(30) + data[50:]):
        with pytest.raises(InputError, match="is truncated or damaged"):
            read(tmp_path / f"a.fa{packing}", broken)


def test_bgzip_cut_between_two_blocks_is_refused(tmp_path):
    data = bgzip(b">a\n" + b"ACGTACGTAC\n" * 200_000)
    assert len(read(tmp_path / "a.fa.gz", data)[0][1]) == 2_000_000
    first_block = int.from_bytes(data[16:18], "little") + 1
    for cut in (first_block, -28):
        with pytest.raises(InputError, match="end-of-file block is missing"):
            read(tmp_path / "a.fa.gz", data[:cut])


@pytest.mark.parametrize("format", ["parquet", "arrow", "feather"])
def test_columns_that_are_cut_anywhere_are_refused(tmp_path, format):
    data = saved_as(format, RECORDS)
    for length in range(8, len(data), 24):
        with pytest.raises(InputError, match="is truncated or damaged"):
            read(tmp_path / f"a.{format}", data[:length])
    with pytest.raises(InputError, match="is truncated or damaged"):
        read(tmp_path / f"a.{format}", data[:-8])


@pytest.mark.parametrize(
    "text",
    [
        "> A quotation\n\nAnd some prose.\n",
        "> Monday?\n\nYes.\n\nSee you at 12.\nAnna",
        "> Are you coming?\nYes\n\n> And Ann?\nNo\n",
        "> Here it is\nthanks\n",
        "> Stop\nOK\n",
        "> One\n> Two\n---\n",
        ">quoted\nThanks\n",
        ">are you\n>coming too\nyes\n",
        "A title\n\n> A quotation\n\nTHE END\n",
        ">>> 1 + 1\n2\n>>> print('ACGT')\nACGT\n",
        "@dataclass\nclass Point:\n    x: int\n",
        "@echo off\nrem\n+ more\npause\n",
        "@@ -1 +1 @@\nsame\n+new\n+line\n",
        "@ann\nthanks\n+1\nagreed\n",
        "[![A badge](a.svg)](b)\n\n# A title\n",
        "[section]\nkey = 1\n",
        '[{"a": 1}] is a list of one dict.\n',
        "[1, 2, 3]\n",
        '{\n  "text": 1\n}\n',
        '{"button": {"text": "OK"}}',
        "{{ a template }}\n{{ again }}\n",
        "LOCUS of control is a term of psychology.\n",
        "year\t1990\t2000\n",
        'READ = """\n>a\nACGTACGTACGTACGTACGTACGTACGTACGT\n"""\n',
    ],
)
def test_prose_and_code_that_open_like_a_format_are_plain_text(tmp_path, text):
    assert read(tmp_path / "a.txt", text) == [(str(tmp_path / "a.txt"), text.encode())]


def test_our_own_pages_and_source_are_plain_text():
    for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("hyenakit/data/**/*.py")]:
        with opened(path) as source:
            assert identify(source) is TEXT, path


def zipped(name):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(name, "x")
    return sink.getvalue()


def tarred():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.fa"))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("v.vcf", "chr1 5 . A C", "a VCF file"),
        ("v.txt", "##fileformat=VCFv4.2\n", "a VCF file"),
        ("peaks.bed", "a 1 9\n", "a BED file"),
        ("peaks.txt", "track name=x\nchr1\t1\t9\tpeak\n2\t5\t8\tpeak\n", "a BED file"),
        ("genes.txt", "c\tsource\tgene\t1\t9\t.\t+\t.\tID=a\n", "a GFF or GTF file"),
        ("index.txt", "chr1\t4\t6\t4\t5\n", "an index of sequences"),
        ("reads.txt", "@HD\tVN:1.6\n", "a SAM file"),
        ("a.aln", "CLUSTAL W multiple sequence alignment\n", "an alignment"),
        ("a.json", '[\n  {\n    "text": "one"\n  },\n  {"text": "two"}\n]', "a JSON array"),
        ("a.txt", '[{"text": "one"}, {"text": "cut', "a JSON array"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid 0\n", "a Git LFS pointer"),
        ("a.xlsx", zipped("xl/workbook.xml"), "a spreadsheet"),
        ("a.fa", zipped("a.fa"), "a zip archive"),
        ("a.tar.gz", tarred(), "a tar archive"),
        ("a.bam", bgzip(b"BAM\1\0"), "a BAM or CRAM file"),
        ("game.gb", b"\xc3\x50\1\0", "a binary file"),
        ("train.bin", "abcd", "a .bin file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_what_is_not_a_corpus_is_named_and_can_be_read_as_text(tmp_path, name, content, kind):
    with pytest.raises(InputError, match=f"{name} is {kind}.*data.format or --format to text"):
        read(tmp_path / name, content)
    [(_, data)] = read(tmp_path / name, content, format="text")
    stored = (tmp_path / name).read_bytes()
    assert data == (gzip.decompress(stored) if name.endswith((".bam", ".gz")) else stored)


def test_a_wrong_guess_names_the_setting(tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 3.*starts like FASTA.*set data\.format"):
        read(tmp_path / "a.txt", ">a\n" + "ACGT" * 9 + "\nHi!")


@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrow", "csv"])
def test_any_column_may_hold_the_text(tmp_path, format):
    content = {
        "jsonl": '{"name": "a", "body": "é"}\n{"name": "b", "body": "two"}',
        "csv": "name;body\na;é\nb;two\n",
    }.get(format) or arrow_bytes(format, {"name": ["a", "b"], "body": ["é", "two"]})
    path = tmp_path / f"a.{format}"
    assert read(path, content, text_column="body") == [("a", "é".encode()), ("b", b"two")]
    with pytest.raises(InputError, match=r"\['name', 'body'\].* data\.text_column or --text-col"):
        read(path, content)


def test_a_named_column_makes_a_table_of_a_txt_file(tmp_path):
    content = "id\tBody\r\na\tone\r\nb\ttwo\r\n".encode("utf-16")
    assert read(tmp_path / "a.txt", content, text_column="body") == [("a", b"one"), ("b", b"two")]
    assert len(read_corpus(tmp_path, options=Options(text_column="body")).records) == 2
    assert read(tmp_path / "a.txt", content) == [(str(tmp_path / "a.txt"), content)]


def test_gaps_and_empty_reads_do_not_hide_a_format(tmp_path):
    gaps = "-" * 60
    assert read(tmp_path / "a.aln", f">a\n{gaps}\nMKVLA\n") == [("a", f"{gaps}MKVLA".encode())]
    assert read(tmp_path / "a.txt", "@a\n\n+\n\n@b\nAC\n+\nII\n") == [("a", b""), ("b", b"AC")]


def test_a_column_may_hold_token_ids_but_no_gaps(tmp_path):
    data = arrow_bytes("parquet", {"ids": [[1, 2], [], [255]], "text": ["a", None, "c"]})
    want = [("row 0", b"\1\2"), ("row 1", b""), ("row 2", b"\xff")]
    assert read(tmp_path / "a.parquet", data, text_column="ids") == want
    with pytest.raises(InputError, match=r'bad rows:\n  row 1: "text" must be a string.*got null'):
        read(tmp_path / "a.parquet", data)


def test_without_pyarrow_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install '\.\[arrow\]'"):
        read(tmp_path / "a.parquet", b"PAR1")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_flat_ids_take_their_stated_dtype(tmp_path, dtype):
    ids, vocabulary = [0x8B1F, 8, 300], Vocabulary(2**16, None)  # In uint16 they open like gzip.
    data = np.array(ids, np.dtype(dtype).newbyteorder("<")).tobytes()
    write(tmp_path, {"a.bin": data, "b.bin.gz": PACKERS[".gz"](data), "prepare.py": "x = 1\n"})
    corpus = read_corpus(tmp_path, vocabulary, Options(dtype))
    assert (corpus.records.values.tolist(), corpus.has_documents) == (ids * 2, False)
    with pytest.raises(InputError, match=f"a.bin is truncated or is not {dtype}"):
        read(tmp_path / "a.bin", data[:-1], format=dtype)


@pytest.mark.parametrize(
    ("name", "content", "want"),
    [
        ("a.jsonl", '{"text": "a$b"}\n{"text": "c$"}\n{"text": ""}', [b"a$b$", b"c$", b""]),
        ("a.txt", "ab$c$d", [b"ab$", b"c$", b"d$"]),
        ("a.txt", "ab$c$", [b"ab$", b"c$"]),
        ("a.bin", "$ab$c", [b"$", b"ab$", b"c"]),
    ],
)
def test_an_end_token_ends_each_document(tmp_path, monkeypatch, name, content, want):
    for module in ("tokens", "formats.flat"):
        monkeypatch.setattr(f"hyenakit.data.{module}.PIECE_BYTES", 2)
    write(tmp_path, {name: content})
    options = Options("uint8" if name == "a.bin" else "auto", end_token=BYTES.id_of("$"))
    corpus = read_corpus(tmp_path / name, options=options)
    assert ([text for _, text in contents(corpus)], corpus.has_documents) == (want, True)


def test_a_token_is_given_by_its_id_or_its_text(tmp_path):
    tokenizer = JsonTokenizer.from_file(write_tokenizer(tmp_path / "tokenizer.json"))
    words = Vocabulary(tokenizer.vocab_size, tokenizer)
    assert (words.id_of("fox"), words.id_of("7")) == (304, 7)
    for token in ("305", "the fox", "<end>", ""):
        with pytest.raises(ValueError, match="from 0 to 304 or the text of one token"):
            words.id_of(token)


@pytest.mark.parametrize(
    "model",
    [
        models.BPE({letter: i for i, letter in enumerate("?ACGT")}, [], unk_token="?"),
        models.BPE({letter: i for i, letter in enumerate("?ACGT")}, []),
        models.Unigram([(letter, -1.0) for letter in "?ACGT"], 0),
    ],
    ids=["marked", "dropped", "unigram"],
)
def test_what_the_tokenizer_does_not_know_is_counted(tmp_path, model):
    vocabulary = Vocabulary(5, JsonTokenizer(Tokenizer(model).to_str()))
    write(tmp_path, {"dna.fa": ">a\nACGT\n", "rna.fa": ">a\nACGU\n>b\nUGCA\n"})
    assert read_corpus(tmp_path / "dna.fa", vocabulary).warning == ""
    assert read_corpus(tmp_path / "rna.fa", vocabulary).warning.startswith("25% of the tokens")
