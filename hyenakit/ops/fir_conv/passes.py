"""The launches of `fir_conv`."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.device.signals import signals
from hyenakit.ops.fir_conv import kernels
from hyenakit.ops.fir_conv.kernels import Filter
from hyenakit.ops.fir_conv.tunings import blocks_for, division, tile_for
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.packing.windows import Chunks, slots


def forward(weights: Filter, chunks: Chunks | None, **io: Any) -> None:
    parts, arguments = _arguments(io["u"], weights, chunks, backward=False)
    launch(kernels.fir_forward, parts * len(weights.k), io["u"].device, signals(**io), **arguments)


def backward(weights: Filter, chunks: Chunks | None, **io: Any) -> Tensor:
    """Fill the gradients in `io`, and return float32 parts of those of the taps and the bias."""
    if io["grad_post_gate"] is not None:  # The forward pass again, with grad_y for its gate.
        inputs = {"u": io["u"], "pre_gate": io["pre_gate"], "post_gate": io["grad_y"]}
        forward(weights, chunks, **inputs, y=io["grad_post_gate"])
    parts, arguments = _arguments(io["u"], weights, chunks, backward=True)
    channels, taps = weights.k.shape
    grads = weights.k.new_empty(parts, channels * (taps + 1), dtype=torch.float32)
    arguments["grad_weights"] = grads
    launch(kernels.fir_backward, parts * channels, grads.device, signals(**io), **arguments)
    return grads


def _arguments(
    u: Tensor, weights: Filter, chunks: Chunks | None, backward: bool
) -> tuple[int, dict[str, Any]]:
    """How many programs share a channel, and the kernel's arguments."""
    (batch, channels, length), taps = u.shape, weights.k.shape[1]
    blocks = blocks_for(taps)
    rows, tuning = tile_for(blocks, length, card(u.device), backward)
    parts, steps = division(u.shape, rows, u.device)
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": taps, "steps": steps}
    sizes |= {"ROWS": rows, "BLOCKS": blocks, "slots": slots(chunks)}
    return parts, {"chunks": chunks, "weights": weights} | sizes | tuning.options()
