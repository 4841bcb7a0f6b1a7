"""A model's view of a genome: its variants, regions and strands."""

from hyenakit.genomics.effects import Effect, score_variants
from hyenakit.genomics.reference import Reference
from hyenakit.genomics.regions import Region, read_regions
from hyenakit.genomics.strands import reverse_complement, score_both_strands
from hyenakit.genomics.tracks import Track, score_tracks, write_bedgraph
from hyenakit.genomics.vcf import Variant, read_variants

__all__ = [
    "Effect",
    "Reference",
    "Region",
    "Track",
    "Variant",
    "read_regions",
    "read_variants",
    "reverse_complement",
    "score_both_strands",
    "score_tracks",
    "score_variants",
    "write_bedgraph",
]
