import gzip
import os
import tracemalloc
from pathlib import Path

import pyfaidx
import pytest
from Bio import bgzf

from hyenakit.errors import InputError
from hyenakit.genomics import Reference
from tests.genomics.genomes import GENOME, bases, fasta, write


def bgzipped(name, text):
    with bgzf.BgzfWriter(name) as file:
        for start in range(0, len(text), 70):
            file.write(text[start : start + 70])
            file.flush()
    return name


def indexed(name):
    pyfaidx.Faidx(name).close()
    return name


def stale():
    indexed(write("g.fa", fasta(width=7)))
    os.utime("g.fa.fai", (0, 0))
    return write("g.fa", fasta())


FORMS = {
    "plain": lambda: write("g.fa", fasta()),
    "indexed": lambda: indexed(write("g.fa", fasta())),
    "stale index": stale,
    "soft-masked": lambda: write("g.fa", fasta({k: v.lower() for k, v in GENOME.items()})),
    "one line": lambda: write("g.fa", fasta(width=999).rstrip()),
    "crlf": lambda: write("g.fa", fasta().replace("\n", "\r\n")),
    "cr": lambda: write("g.fa", fasta().replace("\n", "\r")),
    "bom": lambda: write("g.fa", "\ufeff" + fasta()),
    "trailing spaces": lambda: write("g.fa", fasta().replace("\n", " \n")),
    "blank lines": lambda: write("g.fa", fasta().replace("\n", "\n\n")),
    "uneven lines": lambda: write("g.fa", fasta().replace("GA", "G\nA")),
    "gzip": lambda: write("g.fa.gz", gzip.compress(fasta().encode())),
    "bgzip": lambda: bgzipped("g.fa.gz", fasta()),
    "indexed bgzip": lambda: indexed(bgzipped("g.fa.gz", fasta())),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bases_and_is_left_as_it_was(form):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir()}

    path, before = FORMS[form](), files()
    with Reference(path) as reference:
        assert reference.lengths == {name: len(text) for name, text in GENOME.items()}
        for name, text in GENOME.items():
            for start in range(len(text) + 2):
                for end in (start, start + 1, start + 25, start + 61):
                    assert reference.fetch(name, start, end) == text[start:end]
    assert files() == before


def test_contigs_are_found_with_or_without_chr():
    genome = dict.fromkeys(["chr1", "MT", "X", "2", "chr2"], "A")
    with Reference(write("g.fa", fasta(genome))) as reference:
        found = [reference.find(name) for name in ["1", "chrM", "chrx", "2", "chr2", "Chr2", "11"]]
    assert found == ["chr1", "MT", "X", "2", "chr2", None, None]


@pytest.mark.parametrize("index", [str, indexed])
def test_a_large_genome_is_not_held(index):
    peaks = []
    for lines in (400, 4000):
        path = index(write(f"{lines}.fa", ">chr1\n" + f"{bases(60) * 50}\n" * lines))
        tracemalloc.start()
        with Reference(path) as reference:
            assert reference.fetch("1", 3000 * lines - 70, 3000 * lines) == (bases(60) * 2)[-70:]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">a\nAC\n>a\nGT\n", "2 contigs named 'a'"),
        ("", "is empty"),
        ("##fileformat=VCFv4.2\n", "is a VCF file"),
        ("Call me Ishmael.\n", "is plain text, but a reference must be FASTA"),
    ],
)
def test_bad_references(text, message):
    with pytest.raises(InputError, match=message):
        Reference(write("genome", text))


def test_the_index_of_another_file_is_an_error():
    indexed(write("other.fa", fasta(width=7)))
    write("g.fa", fasta())
    write("g.fa.fai", Path("other.fa.fai").read_text())
    with Reference("g.fa") as reference, pytest.raises(InputError, match="another file's"):
        reference.fetch("chr1", 0, 200)


def test_a_bgzip_file_that_is_cut_is_an_error():
    whole = Path(bgzipped("g.fa.gz", fasta())).read_bytes()
    with pytest.raises(InputError, match="truncated"):
        Reference(write("g.fa.gz", whole[:-28]))
