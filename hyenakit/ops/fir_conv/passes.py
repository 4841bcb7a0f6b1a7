"""The launches of `fir_conv`, and their tunings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.fir_conv import kernels
from hyenakit.ops.fir_conv.kernels import Filter
from hyenakit.ops.launch import Tuning, card, ceil_div, launch, steps_per_program
from hyenakit.ops.signals import signals

_FEWEST_STEPS = 8


class Plan(NamedTuple):
    rows: int
    width: int
    tuning: Tuning


# Forward and backward plans, by the most taps that they take.
_HOPPER = {
    16: (Plan(64, 64, Tuning(4, 3)), Plan(64, 64, Tuning(4, 3))),
    64: (Plan(64, 64, Tuning(4, 3)), Plan(64, 64, Tuning(4, 2))),
    128: (Plan(64, 64, Tuning(4, 2)), Plan(64, 64, Tuning(4, 2))),
    256: (Plan(64, 64, Tuning(8, 1)), Plan(32, 64, Tuning(8, 1))),
}
_SMALLER_CARDS = {
    16: (Plan(64, 64, Tuning(4, 2)), Plan(64, 64, Tuning(4, 2))),
    64: (Plan(64, 64, Tuning(4, 2)), Plan(32, 64, Tuning(4, 2))),
    128: (Plan(32, 64, Tuning(4, 2)), Plan(32, 64, Tuning(8, 1))),
    256: (Plan(32, 64, Tuning(8, 1)), Plan(16, 64, Tuning(8, 1))),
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
    halo = min(most for most in plans if most >= taps)
    rows, width, tuning = plans[halo][backward]
    tiles = ceil_div(batch * ceil_div(length, width), rows)
    steps = steps_per_program(tiles, channels, _FEWEST_STEPS, u.device)
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": taps}
    sizes |= {"steps": steps, "tiles": tiles, "ROWS": rows, "WIDTH": width, "HALO": halo}
    return ceil_div(tiles, steps), {"weights": weights, **sizes, **tuning.options()}
