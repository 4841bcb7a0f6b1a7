"""`fir_conv` and `modal_conv` for one new position, each as one kernel that overwrites its state.

Layers decode with these where `serves` allows, and otherwise call the op. They are not public.
Signals are (batch, channels, 1). Samples whose entry in `counts` is 0 keep their state.
"""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.dispatch import AUTO, record
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import pack, trained
from hyenakit.ops.runtime.precision import as_reals, output_dtype

_TILE = 1024  # The numbers of the state that one warp takes.
_MOST_SAMPLES = 32


def serves(backend: str, u: Tensor, state: Tensor, *others: Tensor | None) -> bool:
    """Whether these kernels can stand in for a convolution on `backend`, given all its tensors."""
    if u.shape[2] != 1 or not (backend == "triton" or (backend == AUTO and u.is_cuda)):
        return False
    if state.requires_grad or trained(u, *others):
        return False
    if state.dtype != torch.float32 or any(x.device != u.device for x in pack([state, *others])):
        return False
    if u.dtype == torch.float32:  # No tensor core rounds anything here.
        return not (triton_support.unavailable(u.device) or triton_support.transformed())
    return not triton_support.refusal(u)


def fir_conv(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    bias: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    history: Tensor,
    counts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the history that ends with this position."""
    record("fir_conv", "triton")
    y, history = u.new_empty(u.shape, dtype=output_dtype(u)), history.contiguous()
    _fir_step(y, history, counts, u, pre_gate, post_gate, k, skip, bias)
    return y, history


def modal_conv(
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    *,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    state: Tensor,
    counts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the state after this position.

    The state is held `as_reals`, since Inductor cannot compile an overwrite of a complex tensor.
    """
    record("modal_conv", "triton")
    y, state = u.new_empty(u.shape, dtype=output_dtype(u)), state.contiguous()
    weights = as_reals(log_poles), as_reals(residues), skip
    _modal_step(y, state, counts, u, pre_gate, post_gate, *weights, residues.is_complex())
    return y, state


@torch.library.custom_op("hyenakit::fir_step", mutates_args=("y", "history"))
def _fir_step(
    y: Tensor,
    history: Tensor,
    counts: Tensor | None,
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    k: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
) -> None:
    from hyenakit.ops.one_position import kernels

    io = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "y": y}
    _launch(kernels.fir_step, io, history, counts, k, skip, bias)


@torch.library.custom_op("hyenakit::modal_step", mutates_args=("y", "state"))
def _modal_step(
    y: Tensor,
    state: Tensor,
    counts: Tensor | None,
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    is_complex: bool,
) -> None:
    from hyenakit.ops.one_position import kernels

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
