"""The state over the positions that follow the last whole chunk, where the kernel leaves it.

`end` and `rest` are (batch or 1, 1): there are `rest` such positions before `end`.
"""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.modal_conv import reference
from hyenakit.ops.modal_conv.tunings import padded_state
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.convolution import CHUNK, gated
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator
from hyenakit.ops.runtime.precision import as_complex, as_reals

_SAMPLES = 16  # That share one program's powers of the poles: the fewest in a matrix product.


def over_the_rest(
    state: Tensor, u: Tensor, pre_gate: Tensor | None, log_poles: Tensor, end: Tensor, rest: Tensor
) -> Tensor:
    """In PyTorch for the compiler, which fuses it or drops it, and otherwise in one launch."""
    run = _in_pytorch if torch.compiler.is_compiling() else _OnKernel.apply
    return run(state, u, pre_gate, log_poles, end, rest)


def _in_pytorch(
    state: Tensor, u: Tensor, pre_gate: Tensor | None, log_poles: Tensor, end: Tensor, rest: Tensor
) -> Tensor:
    """Every tensor here has a whole chunk's size, so one compiled graph serves any remainder."""
    poles, lags = (
        reference.Poles(log_poles, state),
        torch.arange(CHUNK - 1, -1, -1, device=u.device),
    )
    positions = (end - 1 - lags).clamp(min=0)[:, None].expand(*u.shape[:2], CHUNK)
    inside = (lags < rest)[:, None]
    x = u.gather(2, positions).where(inside, 0)
    gate = None if pre_gate is None else pre_gate.gather(2, positions).where(inside, 0)
    return state * poles.power(rest[..., None]) + reference.absorb(gated(x, gate), poles.powers())


class _OnKernel(torch.autograd.Function):
    """Few losses depend on a last state, so its derivative has no kernel."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args)
        state, u, pre_gate, log_poles, end, rest = args
        pairs = (as_reals(x.resolve_conj()).contiguous() for x in (state, log_poles))
        moved = _forward(*pairs, u, pre_gate, end, rest, state.is_complex())
        return as_complex(moved).detach() if state.is_complex() else moved

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args: list[Any] = [x if x is None else x.detach() for x in ctx.saved_tensors]
        trained = [x.requires_grad_() for x, t in zip(args, ctx.needs_input_grad, strict=True) if t]
        with torch.enable_grad():
            grads = iter(torch.autograd.grad(_in_pytorch(*args), trained, grad))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


@operator("modal_remainder")
def _forward(
    state: Tensor,
    log_poles: Tensor,
    u: Tensor,
    pre_gate: Tensor | None,
    end: Tensor,
    rest: Tensor,
    is_complex: bool,
) -> Tensor:
    from hyenakit.ops.device.signals import signals
    from hyenakit.ops.modal_conv.modes import absorb_rest

    (batch, channels, reals), moved = state.shape, torch.empty_like(state)
    end, rest = end.expand(batch, 1), rest.expand(batch, 1)
    tensors = signals(u=u, pre_gate=pre_gate), state, moved, log_poles, end, rest
    sizes = end.stride(0), rest.stride(0), batch, channels, reals, _SAMPLES, padded_state(reals)
    programs = channels * ceil_div(batch, _SAMPLES)
    launch(absorb_rest, programs, u.device, *tensors, *sizes, is_complex)
    return moved


@_forward.register_fake
def _empty_state(state: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(state)
