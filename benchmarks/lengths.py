"""What a length costs for not being round, by CUDA-graph replay."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Call, Peer, gpu_ms
from benchmarks.suites import Row
from hyenakit import layers
from hyenakit.layers.registry import Factory
from hyenakit.models import LanguageModel

WIDTH, BATCH, ROUND = 1024, 7, 64
RAGGED = (197, 1001, 2045, 8191)
LIMIT = 8193  # `score` takes one more token than it reads.
SWEEP = sorted({*range(131, 8192, 211), *(2**n + 1 for n in range(8, 13)), *RAGGED, 8192})
SWEPT = ("H3", "Hyena", "HyenaSE")
MIXERS: dict[str, Factory] = {
    "H3": layers.H3,
    "S4D": layers.S4D,
    "Hyena": partial(layers.Hyena, max_length=LIMIT),
    "Hyena, both ways": partial(layers.Hyena, max_length=LIMIT, causal=False),
    "HyenaSE": layers.HyenaSE,
    "HyenaMR": layers.HyenaMR,
    "HyenaLI": layers.HyenaLI,
    "Attention": partial(layers.Attention, heads=WIDTH // 64),
}


def _model(name: str) -> LanguageModel:
    with torch.device("cuda"):
        return LanguageModel(256, WIDTH, 1, mixers=MIXERS, pattern=[name]).bfloat16()


def _training(model: LanguageModel, length: int) -> Call:
    """The mixer alone."""
    mixer = model.get_submodule("backbone.blocks.0.mixer")
    x, grad = torch.randn(2, BATCH, length, WIDTH, device="cuda", dtype=torch.bfloat16)
    return Peer(partial(mixer, x), [x.requires_grad_(), *mixer.parameters()]).with_backward(grad)


def _scoring(model: LanguageModel, length: int) -> Call:
    """A model of one block. `score` reads all but the last token."""
    ids: Tensor = torch.randint(256, (BATCH, length + 1), device="cuda")
    return partial(model.score, ids)


def _advancing(model: LanguageModel, length: int) -> Call:
    """The same model, from an empty state with room for just that many."""
    ids: Tensor = torch.randint(256, (BATCH, length), device="cuda")
    return torch.no_grad()(partial(model.advance, ids, model.init_state(BATCH, length)))


def ragged() -> Iterator[Row]:
    for name in MIXERS:
        model = _model(name)
        row: Row = {"mixer": name}
        for length in RAGGED:
            ratios = []
            for call in (_training, _scoring, _advancing) if model.backbone.causal else [_training]:
                rounded = length + -length % ROUND
                ms = gpu_ms({"ragged": call(model, length), "round": call(model, rounded)})
                ratios.append(f"{ms['ragged'] / ms['round']:.2f}")
            row[f"{length:,}"] = " / ".join(ratios)
        yield row


def sweep() -> Iterator[Row]:
    models = {name: _model(name) for name in SWEPT}
    for length in SWEEP:
        row: Row = {"length": length}
        for name, model in models.items():  # Apart, or the last would meet the card's power limit.
            row |= gpu_ms({name: _training(model, length)})
        yield row


SUITES = {"ragged": ragged, "sweep": sweep}
