"""The launches of `fir_conv`, and their tunings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.fir_conv import kernels
from hyenakit.ops.fir_conv.kernels import Filter
from hyenakit.ops.launch import Tuning, card, ceil_div, launch, steps_per_program
from hyenakit.ops.signals import signals
from hyenakit.ops.toeplitz import CHUNK

_FEWEST_STEPS = 16


class Plan(NamedTuple):
    rows: int
    tuning: Tuning


# Forward and backward plans, by the chunks that the filter spans.
_HOPPER = {
    1: (Plan(64, Tuning(4, 3)), Plan(64, Tuning(4, 3))),
    2: (Plan(64, Tuning(4, 3)), Plan(32, Tuning(4, 3))),
    4: (Plan(64, Tuning(4, 2)), Plan(32, Tuning(8, 2))),
}
_SMALLER_CARDS = {
    1: (Plan(64, Tuning(4, 2)), Plan(32, Tuning(4, 2))),
    2: (Plan(64, Tuning(4, 2)), Plan(32, Tuning(8, 2))),
    4: (Plan(32, Tuning(8, 2)), Plan(32, Tuning(8, 1))),
}


def forward(weights: Filter, **io: Any) -> None:
    parts, arguments = _arguments(io["u"], weights, backward=False)
    launch(kernels.forward, parts * len(weights.k), io["u"].device, signals(**io), **arguments)


def backward(weights: Filter, **io: Any) -> Tensor:
    """Fill the gradients in `io`, and return those of the taps and bias: (channels, taps + 1)."""
    if io["grad_post_gate"] is not None:  # The forward pass again, with grad_y for its gate.
        inputs = {"u": io["u"], "pre_gate": io["pre_gate"], "post_gate": io["grad_y"]}
        forward(weights, **inputs, y=io["grad_post_gate"])
    parts, arguments = _arguments(io["u"], weights, backward=True)
    channels, taps = weights.k.shape
    grads = weights.k.new_empty(parts, channels, taps + 1, dtype=torch.float32)
    arguments["grad_weights"] = grads
    launch(kernels.backward, parts * channels, grads.device, signals(**io), **arguments)
    return grads[0] if parts == 1 else grads.sum(0)


def _arguments(u: Tensor, weights: Filter, backward: bool) -> tuple[int, dict[str, Any]]:
    """How many programs share a channel, and the kernel's arguments."""
    (batch, channels, length), taps = u.shape, weights.k.shape[1]
    plans = _HOPPER if card(u.device).roomy else _SMALLER_CARDS
    blocks = min(blocks for blocks in plans if blocks * CHUNK.value >= taps)
    rows, tuning = plans[blocks][backward]
    chunks = ceil_div(length, CHUNK.value)
    most_steps = steps_per_program(
        ceil_div(batch * chunks, rows), channels, _FEWEST_STEPS, u.device
    )
    stretches = ceil_div(chunks, most_steps)  # Of each sample.
    steps = ceil_div(chunks, max(stretches, 1))
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": taps, "steps": steps}
    sizes |= {"ROWS": rows, "BLOCKS": blocks}
    return ceil_div(batch * stretches, rows), {"weights": weights, **sizes, **tuning.options()}
