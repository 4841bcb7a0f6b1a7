"""What the PyTorch operators around the kernels share."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import planning
from hyenakit.ops.runtime.tracing import BODIES

_SIGNAL_GRADS = ("grad_u", "grad_pre_gate", "grad_post_gate")


def operator(name: str, overwrites: Sequence[str] = ()) -> Callable[..., torch.library.CustomOpDef]:
    """Register a function as `torch.ops.hyenakit.<name>`, which compiled graphs call by a plan."""

    def register(body: Callable[..., Any]) -> torch.library.CustomOpDef:
        BODIES[name] = body
        planned = wraps(body)(lambda *args: planning.call(body, *args))
        return torch.library.custom_op(f"hyenakit::{name}", planned, mutates_args=overwrites)

    return register


def trained(*tensors: Tensor | None) -> bool:
    """Whether a backward pass can reach any of these."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def with_unit_stride(x: Any) -> Any:
    """A tensor with its last dimension adjacent in memory, copied only if it is not; or None."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def empty_signal(like: Tensor) -> Tensor:
    """An uninitialised (batch, channels, length) tensor, channel-major if `like` is."""
    batch, channels, length = like.shape
    if like.stride(1) > like.stride(0) > 0:
        return like.new_empty_strided(like.shape, (length, batch * length, 1))
    return like.new_empty(batch, channels, length)


def backward_signals(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    grad_y: Tensor,
    wanted: Sequence[bool],
) -> dict[str, Any]:
    """A backward kernel's signals, with room for the `wanted` gradients of the first three."""
    io = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "grad_y": with_unit_stride(grad_y)}
    for name, x, needed in zip(_SIGNAL_GRADS, (u, pre_gate, post_gate), wanted, strict=True):
        io[name] = empty_signal(x) if needed and x is not None else None
    return io


def signal_grads(io: dict[str, Any]) -> list[Tensor]:
    return pack(io[name] for name in _SIGNAL_GRADS)


def pack(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """An operator cannot return None, so it returns the tensors that it has."""
    return [x for x in tensors if x is not None]


def unpack(packed: Sequence[Tensor], present: Iterable[bool]) -> tuple[Any, ...]:
    tensors = iter(packed)
    return tuple(next(tensors) if here else None for here in present)
