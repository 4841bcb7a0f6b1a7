"""A model's view of a genome: its variants, regions and strands."""

from hyenakit.genomics.effects import Effect, score_variants
from hyenakit.genomics.reference import Reference
from hyenakit.genomics.strands import reverse_complement
from hyenakit.genomics.vcf import Variant, read_variants

__all__ = [
    "Effect",
    "Reference",
    "Variant",
    "read_variants",
    "reverse_complement",
    "score_variants",
]
