"""The regions of a BED file."""

from collections.abc import Iterable, Iterator
from os import PathLike, fspath
from typing import NamedTuple

from hyenakit.data import Corpus, Vocabulary
from hyenakit.data.corpus import corpus_of
from hyenakit.data.files import PIECE_BYTES, local_path
from hyenakit.data.records import Record
from hyenakit.errors import InputError
from hyenakit.genomics.reference import Reference
from hyenakit.genomics.rows import position, read_rows
from hyenakit.genomics.strands import reverse_complement

COLUMNS = {"chrom": "", "start": ".*start.*|begin|from", "end": ".*(end|stop).*|to"}


class Region(NamedTuple):
    """The bases of `contig` from `start`, counted from 0, up to `end`. `strand` is "+" or "-"."""

    contig: str
    start: int
    end: int
    name: str
    strand: str = "+"

    def bases(self, reference: Reference) -> str:
        """Its sequence, as read along its strand."""
        bases = reference.fetch(self.contig, self.start, self.end)
        return reverse_complement(bases) if self.strand == "-" else bases


def read_regions(path: str | PathLike[str], reference: Reference) -> list[Region]:
    """The rows of a BED file, with the reference's names of contigs. Each must lie within one."""

    def region(cells: list[str]) -> Region:
        chrom, _, _, name, _, strand = cells + [""] * (6 - len(cells))
        start, end = position(cells[1], "start"), position(cells[2], "end")
        if (contig := reference.find(chrom)) is None:
            raise ValueError(f"{reference.path} has no contig {chrom!r:.40}")
        if start > end:
            raise ValueError(f"start {start} is after end {end}")
        if end > (length := reference.lengths[contig]):
            raise ValueError(f"end {end} is past the {length:,} bases of {contig}")
        if strand not in ("+", "-", ".") and {"+", "-"} & set(cells[3:5]):
            raise ValueError("the strand must be the sixth column, after a name and a score")
        name = f"{chrom}:{start}-{end}" if name in ("", ".") else name
        return Region(contig, start, end, name, "-" if strand in ("-", "\N{MINUS SIGN}") else "+")

    regions = list(read_rows(local_path(fspath(path)), "BED", COLUMNS, region))
    if all(region.start == region.end for region in regions):
        raise InputError(f"{path} has no region with a base in it")
    return regions


def corpus_of_regions(
    reference: Reference, regions: Iterable[Region], vocabulary: Vocabulary
) -> Corpus:
    """A record for each region, tokenised as a FASTA file of them would be."""

    def pieces(bases: str) -> Iterator[bytes]:
        return (bases[i : i + PIECE_BYTES].encode() for i in range(0, len(bases), PIECE_BYTES))

    records = (Record(region.name, pieces(region.bases(reference))) for region in regions)
    return corpus_of(reference.path, "regions", records, vocabulary)
