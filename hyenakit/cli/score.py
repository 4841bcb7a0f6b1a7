"""`hyenakit score`: the log-likelihood of each record of a file."""

import argparse
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from hyenakit.cli import loading
from hyenakit.cli.arrays import check_new, new_file
from hyenakit.cli.table import print_row
from hyenakit.data import Corpus
from hyenakit.data.files import PACKED_SUFFIXES, local_path
from hyenakit.data.terminal import token_bar
from hyenakit.errors import InputError
from hyenakit.genomics import Region, Track, score_both_strands, score_tracks, write_bedgraph
from hyenakit.genomics.strands import other_strand
from hyenakit.inference import score_records
from hyenakit.models import LanguageModel

NOT_BEDGRAPH = (".bw", ".bigwig", ".wig", *PACKED_SUFFIXES)


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="print each record's log-likelihood",
        description="Print TSV with a row for each record: its name, how many tokens were scored "
        "(all but the first) and the sum of their log-probabilities, in nats.",
    )
    loading.add_model(parser)
    loading.add_file(parser)
    add = parser.add_argument
    add("--both-strands", action="store_true", help="average with the reverse complement")
    add(
        "--track",
        metavar="OUT",
        type=local_path,
        help="also write each base's log-probability to a new bedGraph file",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    track, both = arguments.track, arguments.both_strands
    if track:
        if track.suffix.lower() in NOT_BEDGRAPH:
            raise InputError(f"cannot write {track.suffix} files; name the track .bedgraph")
        check_new(track)
    with loading.running_language_model(arguments) as model, ExitStack() as stack:
        if track:
            arguments.window = arguments.window or model.backbone.max_length
        corpus, regions = loading.read_for(model, arguments)
        lengths, window = np.diff(corpus.records.offsets), arguments.window
        if both:
            _check_dna(model, corpus)
        tokens = lengths.sum()
        if track and window and window > 1:  # The windows that straddle the others.
            tokens += (lengths[lengths > window + 1] - window // 2).sum()
        advance = stack.enter_context(token_bar("running", int(tokens) * (1 + both)))
        options = {"window": window, "progress": advance}
        if track:
            tracks = score_tracks(model, corpus.records, both_strands=both, **options)
            partial = stack.enter_context(new_file(track))
            file = stack.enter_context(partial.open("w", encoding="utf-8", newline="\n"))
            wholes = (Region(corpus.name(i), 0, int(n), "") for i, n in enumerate(lengths))
            scores = _written(file, regions or wholes, tracks)
        else:
            score = score_both_strands if both else score_records
            scores = score(model, corpus.records, **options)
        print_row("name", "tokens", "log_likelihood")
        for record, figure in enumerate(scores):
            if not math.isfinite(figure):
                raise loading.not_finite(arguments)
            print_row(corpus.name(record), max(lengths[record] - 1, 0), figure)


def _check_dna(model: LanguageModel, corpus: Corpus) -> None:
    turned = other_strand(model)
    for record, ids in enumerate(corpus.records):
        try:
            turned(ids)
        except InputError as error:
            raise InputError(f"{corpus.name(record)} in {corpus.source}: {error}") from error


def _written(file: IO[str], regions: Iterable[Region], tracks: Iterable[Track]) -> Iterator[float]:
    for region, track in zip(regions, tracks, strict=True):
        write_bedgraph(file, region, track.per_base)
        yield track.log_likelihood
