"""`hyenakit embed`: a vector for each record of a file, or for each token."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from hyenakit.cli import loading
from hyenakit.cli.arrays import array_writer, check_output
from hyenakit.cli.table import print_row
from hyenakit.data.files import local_path
from hyenakit.data.terminal import token_bar
from hyenakit.errors import InputError
from hyenakit.inference import embed_records, record_features
from hyenakit.inference.chunks import POOLS


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "embed",
        help="save each record's embedding",
        description="Save a float32 (records, d_model) array, and print TSV with the name and "
        "the number of tokens of each record, in the same order.",
    )
    loading.add_model(parser)
    loading.add_file(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        type=local_path,
        required=True,
        help="a new .npy file, or .npz with the names too",
    )
    parser.add_argument(
        "--pool",
        choices=[*POOLS, "none"],
        default="mean",
        help="the mean of a record's tokens (default), their last or max, or a row for each",
    )
    parser.add_argument(
        "--layer",
        metavar="N",
        type=int,
        help="the residual stream after block N, from 0 or negative (default: the last norm's)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output)
    with loading.running(arguments) as model:
        layer, depth = arguments.layer, model.backbone.depth
        if layer is not None and not -depth <= layer < depth:
            raise InputError(f"--layer must be from {-depth} to {depth - 1}, got {layer}")
        corpus, _ = loading.read_for(model, arguments)
        lengths, pool = np.diff(corpus.records.offsets), arguments.pool
        if pool != "none":
            loading.check_none_is_empty(corpus)
        rows = int(lengths.sum()) if pool == "none" else len(lengths)
        with (
            array_writer(arguments.output, (rows, model.backbone.d_model), corpus) as write,
            token_bar("running", int(lengths.sum())) as advance,
        ):
            options = {"layer": layer, "window": arguments.window, "progress": advance}
            results: Iterator[Tensor]
            if pool == "none":
                results = (piece.x for piece in record_features(model, corpus.records, **options))
            else:
                results = embed_records(model, corpus.records, pool=pool, **options)
            for x in results:
                if not x.isfinite().all():
                    raise loading.not_finite(arguments)
                write(x)
    print_row("name", "tokens")
    for record, length in enumerate(lengths):
        print_row(corpus.name(record), length)
