"""The genomics commands, and their page of the manual."""

import csv
import gzip

import pytest

import hyenakit
from hyenakit.cli import main
from tests.genomics.genomes import GENOME, bases, both_strands, exact, fasta, per_token, write
from tests.models.builders import small_model
from tests.support import DEVICE
from tests.test_docs import blocks, commands

G = GENOME["chr1"]
CLOSE = {"abs": 0.3 if DEVICE == "cuda" else 5e-5}  # The commands use bf16 on a GPU.


@pytest.fixture
def model(workspace):
    write("genome.fa", fasta())
    small_model(["se"]).save("model")
    return exact(hyenakit.load("model", device=DEVICE))


@pytest.fixture
def table(capsys):
    def run(line):
        assert main(line.split()) == 0
        return list(csv.reader(capsys.readouterr().out.splitlines(), delimiter="\t"))

    return run


@pytest.fixture
def refused(capsys):
    def run(line):
        assert main(line.split()) == 2
        out, err = capsys.readouterr()
        assert not out
        return err

    return run


@pytest.mark.parametrize("flag", ["", "--one-strand"])
def test_variants(model, table, flag):
    write("v.vcf", f"1\t51\t=1+1\t{G[50]}\tTT,<DEL>\nchr7\t3\t.\tA\tC\n")
    header, first, *rest = table(f"variants model genome.fa v.vcf --window 20 {flag}")
    assert " ".join(header) == "chrom pos id ref alt delta_log_likelihood status"
    score = (lambda *x: per_token(*x).sum()) if flag else both_strands
    want = score(model, G[40:50] + "TT" + G[51:59]) - score(model, G[40:60])
    assert float(first.pop(5)) == pytest.approx(want.item(), **CLOSE)
    assert [first, *rest] == [
        ["1", "51", "'=1+1", G[50], "TT", "ok"],
        ["1", "51", "'=1+1", G[50], "<DEL>", "", "symbolic_allele"],
        ["chr7", "3", ".", "A", "C", "", "unknown_contig"],
    ]


def test_variants_refuses_bad_input_before_any_row(model, refused):
    write("v.vcf", "1\t51\t.\tA\tC\n")
    write("bad.vcf", "1\t51\t.\tA\tC\n1\tx\t.\tA\tC\n")
    assert "line 2" in refused("variants model genome.fa bad.vcf")
    assert "is FASTA, not a VCF" in refused("variants model v.vcf genome.fa")
    assert "none.fa does not exist" in refused("variants model none.fa v.vcf")
    assert "2 or more" in refused("variants model genome.fa v.vcf --window 1")


def test_the_manuals_page(table):
    """On a made-up genome, with a small model and one step."""
    page, genome = "docs/genomics.md", bases(900)
    write("genome.fa", fasta({"chr1": genome}))
    write("calls.vcf.gz", gzip.compress(f"1\t400\t.\t{genome[399]}\tAA,CC\n".encode()))
    brief = "trainer.max_steps=1 model.depth=1 model.d_model=8 data.length=32 data.batch_size=2"
    out = {}
    for words in commands(page):
        out[words[0]] = table(" ".join([*words, brief * (words[0] == "train")]))[1:]
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    want = [effect.delta_log_likelihood for effect in names["effects"]]
    assert [float(row[5]) for row in out["variants"]] == pytest.approx(want, **CLOSE)
    assert len(want) == 2
