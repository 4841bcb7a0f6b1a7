"""The Triton backend of `fir_step` and `modal_step`: one kernel that overwrites its state."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator, trained
from hyenakit.ops.runtime.precision import as_reals

_TILE = 1024  # The numbers of the state that one warp takes.
_MOST_SAMPLES = 32
_OPERANDS = ("counts", "pre_gate", "post_gate")


def refuses(u: Tensor, state: Tensor, *weights: Any, dtype: Any, **options: Any) -> str | None:
    if trained(u, state, *weights, *options.values()):
        return "has no derivative"
    if state.dtype != torch.float32:
        return "needs a float32 state"
    if dtype == torch.float32:  # No tensor core rounds anything here.
        return triton_support.unavailable(u.device) or triton_support.transformed()
    return triton_support.refusal(u, dtype)


def fir_step(
    u: Tensor, history: Tensor, k: Tensor, skip: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    y, history = u.new_empty(u.shape, dtype=options["dtype"]), history.contiguous()
    _fir_step(y, history, u, *map(options.get, _OPERANDS), k, skip, options.get("bias"))
    return y, history


def modal_step(
    u: Tensor, state: Tensor, log_poles: Tensor, residues: Tensor, skip: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    y, state = u.new_empty(u.shape, dtype=options["dtype"]), state.contiguous()
    weights = as_reals(log_poles), as_reals(residues), skip
    _modal_step(y, state, u, *map(options.get, _OPERANDS), *weights, residues.is_complex())
    return y, state


@operator("fir_step", overwrites=("y", "history"))
def _fir_step(
    y: Tensor,
    history: Tensor,
    u: Tensor,
    counts: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    k: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
) -> None:
    from hyenakit.ops.steps import kernels

    io = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "y": y}
    _launch(kernels.fir_step, io, history, counts, k, skip, bias)


@operator("modal_step", overwrites=("y", "state"))
def _modal_step(
    y: Tensor,
    state: Tensor,
    u: Tensor,
    counts: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    is_complex: bool,
) -> None:
    from hyenakit.ops.steps import kernels

    io = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "y": y}
    _launch(kernels.modal_step, io, state, counts, log_poles, residues, skip, COMPLEX=is_complex)


def _launch(
    kernel: Any, io: dict[str, Any], state: Tensor, counts: Any, *weights: Any, **options: bool
) -> None:
    """The first of `weights` is the filter's (rows, columns), which sets the tile."""
    from hyenakit.ops.device.signals import signals

    (batch, channels, _), (rows, columns) = state.shape, weights[0].shape
    width = 1 << (columns - 1).bit_length()
    samples = min(ceil_div(_TILE, width), _MOST_SAMPLES)
    tensors = [x if x is None else x.contiguous() for x in (counts, *weights)]
    launch(
        kernel,
        channels * ceil_div(batch, samples),
        state.device,
        *(signals(**io), state, *tensors, batch, channels),
        **{"GROUP": channels // rows, "COLUMNS": columns, "WIDTH": width, "SAMPLES": samples},
        **options,
        num_warps=1,
    )
