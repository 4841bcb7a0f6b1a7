"""`hyenakit embed`: a vector for each record of a file, or for each token."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hyenakit.cli import loading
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
        "-o", "--output", metavar="OUT", type=local_path, required=True, help="a new .npy file"
    )
    parser.add_argument(
        "--pool",
        choices=[*POOLS, "none"],
        default="mean",
        help="the mean of a record's tokens (default), its last, or a row for every token",
    )
    parser.add_argument(
        "--layer",
        metavar="N",
        type=int,
        help="the residual stream after block N, from 0 or negative (default: the last norm's)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with loading.running(arguments) as model:
        layer, depth = arguments.layer, model.backbone.depth
        if layer is not None and not -depth <= layer < depth:
            raise InputError(f"--layer must be from {-depth} to {depth - 1}, got {layer}")
        corpus = loading.read_for(model, arguments.file, arguments.window)
        lengths, pool = np.diff(corpus.records.offsets), arguments.pool
        if pool != "none" and not lengths.all():
            empty = corpus.name(int(lengths.argmin()))
            raise InputError(f"{empty} in {corpus.source} has no tokens to pool; remove it")
        rows = int(lengths.sum()) if pool == "none" else len(lengths)
        with (
            _npy_writer(arguments.output, (rows, model.backbone.d_model)) as write,
            token_bar("running", int(lengths.sum())) as advance,
        ):
            options = {"layer": layer, "window": arguments.window, "progress": advance}
            if pool == "none":
                for piece in record_features(model, corpus.records, **options):
                    write(piece.x)
            else:
                for vector in embed_records(model, corpus.records, pool=pool, **options):
                    write(vector)
    print_row("name", "tokens")
    for record, length in enumerate(lengths):
        print_row(corpus.name(record), length)


@contextmanager
def _npy_writer(path: Path, shape: tuple[int, int]) -> Iterator[Callable[[Tensor], object]]:
    """A function that appends rows to a new float32 array. A failure leaves no file."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    try:
        file = path.open("xb")
        try:
            with file:
                np.lib.format.write_array_header_1_0(file, header)
                yield lambda x: file.write(x.float().numpy().tobytes())
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
