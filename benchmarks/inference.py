"""The time that `generate` takes for each new token."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import ROUNDS
from benchmarks.suites import Row
from hyenakit import layers
from hyenakit.inference import stream_tokens
from hyenakit.layers.registry import Factory
from hyenakit.models import LanguageModel

VOCABULARY, WIDTH, DEPTH, HEAD_DIM = 256, 768, 12, 64
MIXERS: dict[str, Factory] = {
    "H3": layers.H3,
    "Transformer": lambda width: layers.Attention(width, heads=width // HEAD_DIM),
}
WARM_UP, STEPS = 8, 32  # The warm-up reads the prompt, compiles and captures the CUDA graph.


class Case(NamedTuple):
    model: str
    batch: int
    prompt: int


# Each case, and the one that it is compared with.
PAIRS = [
    (Case("H3", 1, 100_000), Case("H3", 1, 32)),
    (Case("H3", 64, 8192), Case("Transformer", 64, 8192)),
]


def build(name: str, width: int = WIDTH, depth: int = DEPTH) -> LanguageModel:
    return LanguageModel(VOCABULARY, width, depth, mixers=MIXERS, pattern=[name]).eval()


def warmed_up(model: LanguageModel, prompt: Tensor, steps: int) -> Iterator[Tensor]:
    """The last `steps` tokens of the loop that `generate` runs, sampling included."""
    tokens = stream_tokens(model, prompt, WARM_UP + steps)
    list(islice(tokens, WARM_UP))
    return tokens


def _step_ms(tokens: Iterator[Tensor]) -> float:
    """The GPU starts idle, so this includes any wait for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(STEPS):
        next(tokens)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / STEPS


@torch.no_grad()
def decoding() -> Iterator[Row]:
    with torch.device("cuda"):
        models = {name: build(name).bfloat16() for name in MIXERS}
    prompt = partial(torch.randint, VOCABULARY, device="cuda")
    for pair in PAIRS:
        loops = [warmed_up(models[c.model], prompt(c[1:]), ROUNDS * STEPS) for c in pair]
        rounds = [[_step_ms(tokens) for tokens in loops] for _ in range(ROUNDS)]
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        rows: list[Row] = [
            case._asdict() | {"ms a step": ms, "tokens a second": case.batch * 1e3 / ms}
            for case, ms in zip(pair, times, strict=True)
        ]
        yield rows[1]
        yield rows[0] | {"speed against the row above": f"**{times[1] / times[0]:.2f}x**"}


SUITES: dict[str, Callable[[], Iterator[Row]]] = {"decoding": decoding}
