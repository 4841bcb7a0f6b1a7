"""`hyenakit variants`: a figure for each allele of a VCF."""

import argparse
import math
from typing import Any

from hyenakit.cli import loading
from hyenakit.cli.table import print_row
from hyenakit.data.files import local_path
from hyenakit.data.terminal import token_bar
from hyenakit.genomics import Reference, Variant, read_variants, score_variants
from hyenakit.genomics.effects import checked_window


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "variants",
        help="print how much likelier each allele of a VCF is than the reference",
        description="Print TSV with a row for each ALT allele: the log-likelihood of a window with "
        "it, less that of the reference, in nats; or a status that says why there is no figure.",
    )
    loading.add_model(parser)
    add = parser.add_argument
    add("reference", metavar="REFERENCE", type=local_path, help="the genome, as FASTA")
    add("variants", metavar="VARIANTS", type=local_path, help="a VCF, which may be gzipped")
    add(
        "--window",
        metavar="N",
        type=loading.count,
        help="the bases around an allele (default: 8192, or the model's max_length if less)",
    )
    add("--one-strand", action="store_true", help="do not average with the reverse complement")
    parser.set_defaults(run=run, less_memory=f"pass a smaller --window N, {loading.ON_THE_CPU}")


def run(arguments: argparse.Namespace) -> None:
    variants = read_variants(arguments.variants)
    with (
        Reference(arguments.reference) as reference,
        loading.running_language_model(arguments, causal=False) as model,
        token_bar("running", unit="alleles") as advance,
    ):
        window, both = checked_window(model, arguments.window), not arguments.one_strand
        effects = score_variants(
            model, reference, variants, window=window, both_strands=both, progress=advance
        )
        loading.say("read", f"{reference.path}, for windows of {window:,} bases")
        print_row(*Variant._fields, "delta_log_likelihood", "status")
        for variant, figure, status in effects:
            if figure is not None and not math.isfinite(figure):
                raise loading.not_finite(arguments)
            print_row(*variant, figure, status)
