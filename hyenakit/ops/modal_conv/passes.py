"""The launches of `modal_conv`, and their tunings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.device.gemm.partial_sums import summed
from hyenakit.ops.device.signals import signals
from hyenakit.ops.device.toeplitz import CHUNK
from hyenakit.ops.modal_conv import kernels, modes
from hyenakit.ops.modal_conv.kernels import States
from hyenakit.ops.modal_conv.tunings import tiling
from hyenakit.ops.runtime.cards import Tuning, card, ceil_div, steps_per_program
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.packing.windows import Chunks, slots

_FEWEST_STEPS = 16

# Forward and backward tunings, by the padded size of the state.
_HOPPER = {
    64: (Tuning(4, 1, False), Tuning(4, 1, False)),
    128: (Tuning(8, 1, False), Tuning(8, 1, False)),
}
_HOPPER_PACKED = _HOPPER | {64: (Tuning(4, 1, False, registers=168), Tuning(4, 1, False))}
_SMALLER_CARDS = {64: (Tuning(4, 2), Tuning(4, 1)), 128: (Tuning(8, 1), Tuning(8, 1))}


class Filter(NamedTuple):
    log_poles: Tensor  # (channels, reals), contiguous, with complex numbers as pairs
    residues: Tensor
    skip: Tensor | None
    complex: bool


def forward(
    weights: Filter, ends: States, kept: Tensor | None, chunks: Chunks | None, **io: Any
) -> None:
    u = io["u"]
    parts, arguments = _arguments(u, weights, chunks, backward=False)
    launch(
        kernels.modal_forward, parts * u.shape[1], u.device, signals(**io), ends, kept, **arguments
    )


def backward(
    weights: Filter, ends: States, kept: Tensor, chunks: Chunks | None, **io: Any
) -> Tensor:
    """Fill the gradients in `io` and `ends`; return those of log_poles, residues and skip."""
    u = io["u"]
    parts, arguments = _arguments(u, weights, chunks, backward=True)
    grads = arguments["grad_weights"] = weights.residues.new_empty(
        parts, 3, *weights.residues.shape
    )
    launch(
        kernels.modal_backward, parts * u.shape[1], u.device, signals(**io), ends, kept, **arguments
    )
    return summed(grads)


def _arguments(
    u: Tensor, weights: Filter, chunks: Chunks | None, backward: bool
) -> tuple[int, dict[str, Any]]:
    """How many programs share a channel, and the kernel's arguments."""
    (batch, channels, length), reals = u.shape, weights.residues.shape[1]
    # Documents round up to whole chunks. An eighth more stands for that, in the choice of tiles.
    samples, groups, tiles, state = tiling(batch, length + length // 8 * bool(chunks), reals)
    on_hopper = _HOPPER_PACKED if chunks else _HOPPER
    tuning = (on_hopper if card(u.device).large_tiles else _SMALLER_CARDS)[state][backward]
    fewest_groups = ceil_div(_FEWEST_STEPS, max(tiles, 1))
    groups_each = steps_per_program(groups, channels, fewest_groups, u.device)
    sizes = {"batch": batch, "channels": channels, "length": length, "reals": reals}
    sizes |= {"slots": slots(chunks), "groups": groups_each, "SAMPLES": samples, "STATE": state}
    operands = {"tables": _tables(u, weights, state), "residues": weights.residues}
    operands |= {"chunks": chunks, "skip": weights.skip, "COMPLEX": weights.complex}
    return ceil_div(groups, groups_each), operands | sizes | tuning.options()


def _tables(u: Tensor, weights: Filter, state: int) -> modes.Tables:
    channels, reals = weights.residues.shape
    tables = modes.Tables(
        rising=u.new_empty(channels, state, CHUNK.value),
        falling=u.new_empty(channels, state, CHUNK.value),
        decays=u.new_empty(channels, modes.LEVELS.value, state, dtype=torch.float32),
        taps=u.new_empty(channels, CHUNK.value, dtype=torch.float32),
    )
    log_poles, residues, _, is_complex = weights
    launch(
        modes.tabulate, channels, u.device, tables, log_poles, residues, reals, state, is_complex
    )
    return tables
