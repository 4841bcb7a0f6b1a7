"""What the commands read, say of it and write."""

from pathlib import Path

import numpy as np
import pytest

from hyenakit.cli import main
from hyenakit.inference import chunks
from hyenakit.models.tokenizer import JsonTokenizer
from tests.data.samples import FORMATS, PACKERS, WORDS, saved_as, write, write_tokenizer
from tests.models.builders import small_model

RECORDS = {"a": "ACGTN", "b": "G", "c": "GATTACA" * 3}


@pytest.fixture
def command(workspace, capsys):
    small_model(["se"]).save("model")
    write(Path(), {"a.fa": saved_as("fasta", RECORDS)})

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("packing", ["", ".gz", ".zst"])
def test_the_same_records_score_the_same_in_every_format(command, packing):
    want = command("score model a.fa").out
    assert [row.split()[0] for row in want.splitlines()] == ["name", *RECORDS]
    for format in FORMATS:
        write(Path(), {f"b.{format}{packing}": PACKERS[packing](saved_as(format, RECORDS))})
        assert command(f"score model b.{format}{packing}").out == want


@pytest.mark.parametrize("line", ["score model data", "embed model data -o out.npy"])
def test_a_command_says_what_it_read_and_left_out(command, line):
    write(Path("data"), {"reads.txt": saved_as("fastq", RECORDS), "\x1b.vcf": "#"})
    assert command(line).err.splitlines() == [
        "hyenakit: read data as FASTQ, 3 records: 27 tokens",
        rf"hyenakit: left out {Path('data/_')}".replace("_", r"\x1b.vcf: a VCF file of variants"),
    ]


def test_flags_choose_the_format_and_the_column(command):
    write(Path(), {"v.vcf": "##fileformat=VCFv4.2\n", "a.jsonl": '{"body": "abc"}'})
    out, err = command("score model v.vcf", status=2)
    assert (out, "v.vcf is a VCF file" in err) == ("", True)
    assert "v.vcf\t20\t" in command("score model v.vcf --format text").out
    assert "line 1\t2\t" in command("score model a.jsonl --text-column body").out


@pytest.mark.parametrize("line", ["score words a.txt", "generate words --prompt FOX -n 1"])
def test_tokens_that_the_tokenizer_lacks_get_a_warning(command, line):
    model = small_model(["se"], vocab_size=len(WORDS))
    model.tokenizer = JsonTokenizer.from_file(write_tokenizer(Path("tokenizer.json")))
    model.save("words")
    Path("a.txt").write_text("THE FOX")
    assert "hyenakit: warning: 100% of the tokens" in command(line).err


@pytest.mark.parametrize("pool", ["mean", "none"])
def test_an_npz_file_has_the_names_beside_the_embeddings(command, pool):
    for name in ("out.npy", "out.NPZ"):
        command(f"embed model a.fa -o {name} --pool {pool}")
    with np.load("out.NPZ") as saved:
        assert (saved["names"].tolist(), saved["tokens"].tolist()) == (list(RECORDS), [5, 1, 21])
        assert np.array_equal(saved["embeddings"], np.load("out.npy"))
    assert "name it .npy or .npz" in command("embed model a.fa -o out.csv", status=2).err


def test_a_few_long_records_do_not_pad_the_short_ones(command, monkeypatch):
    lengths = [20 if index % 64 else 1000 for index in range(640)]
    write(Path(), {"a.fa": "".join(f">{i}\n{'A' * n}\n" for i, n in enumerate(lengths))})
    sizes, whole = [], chunks.whole
    monkeypatch.setattr(chunks, "whole", lambda *a: sizes.append(a[1].numel()) or whole(*a))
    rows = [row.split()[:2] for row in command("score model a.fa").out.splitlines()[1:]]
    assert rows == [[str(index), str(length - 1)] for index, length in enumerate(lengths)]
    assert sum(sizes) == sum(lengths)
