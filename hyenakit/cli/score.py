"""`hyenakit score`: the log-likelihood of each record of a file."""

import argparse
import math
from typing import Any

import numpy as np

from hyenakit.cli import loading
from hyenakit.cli.table import print_row
from hyenakit.data.terminal import token_bar
from hyenakit.inference import score_records


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="print each record's log-likelihood",
        description="Print TSV with a row for each record: its name, how many tokens were scored "
        "(all but the first) and the sum of their log-probabilities, in nats.",
    )
    loading.add_model(parser)
    loading.add_file(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with loading.running_language_model(arguments) as model:
        corpus = loading.read_for(model, arguments)
        lengths = np.diff(corpus.records.offsets)
        print_row("name", "tokens", "log_likelihood")
        with token_bar("running", int(lengths.sum())) as advance:
            scores = score_records(model, corpus.records, window=arguments.window, progress=advance)
            for record, score in enumerate(scores):
                if not math.isfinite(score):
                    raise loading.not_finite(arguments)
                print_row(corpus.name(record), max(lengths[record] - 1, 0), score)
