"""The Triton backend of the ops of one position. Their kernels overwrite the states."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator, trained
from hyenakit.ops.steps import tunings
from hyenakit.ops.steps.operands import GATED, Cache, Epoch, Filter, Modes, Norm, Rotary, Taps

_FILTERS = {kind.__name__: kind for kind in (Taps, Modes, Epoch)}


def tensors_in(operands: Iterable[Any]) -> Iterator[Tensor]:
    for x in operands:
        if isinstance(x, tuple):
            yield from tensors_in(x)
        elif isinstance(x, Tensor):
            yield x


def refuses(x: Tensor, *operands: Any, dtype: torch.dtype, **options: Any) -> str | None:
    tensors = list(tensors_in((x, *operands, *options.values())))
    if trained(*tensors):
        return "has no derivative"
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        return "computes in float32, not in float64"
    if dtype == torch.float32 and torch.compiler.is_exporting():
        return "would be the only operator of hyenakit's in a float32 program"
    if dtype == torch.float32:  # No tensor core rounds anything here.
        return triton_support.unavailable(x.device) or triton_support.transformed()
    return triton_support.refusal(x, dtype)


def refuses_rows(x: Tensor, *operands: Any, **options: Any) -> str | None:
    if x.shape[-1] > tunings.MOST_FEATURES:
        return "takes at most 32,768 features"
    # A copy would cost more than the kernel, which would also read it without waiting for it.
    if not all(y.is_contiguous() for y in tensors_in((*operands, options.get("norm")))):
        return "needs contiguous weights and states"
    return refuses(x, *operands, **options)


def refuses_attention(qkv: Tensor, cache: Cache, **options: Any) -> str | None:
    if cache.keys.shape[3] > tunings.WIDEST_HEAD:
        return "takes heads of at most 256"
    if not all(x.is_contiguous() for x in tensors_in((cache, options.get("rotary")))):
        return "needs a contiguous cache"
    return refuses(qkv, cache, **options)


def filter_step(u: Tensor, filter: Filter, **options: Any) -> tuple[Tensor, Tensor]:
    y, state = u.new_empty(u.shape, dtype=options["dtype"]), filter[0].contiguous()
    weights = [None if x is None else x.contiguous() for x in filter[1:]]
    operands = map(options.get, ("pre_gate", "post_gate", "counts"))
    _filter_step(y, state, u, *operands, type(filter).__name__, weights)
    return y, state


@operator("filter_step", overwrites=("y", "state"))
def _filter_step(
    y: Tensor,
    state: Tensor,
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    counts: Tensor | None,
    kind: str,
    weights: list[Tensor | None],
) -> None:
    """A compiled step calls this. The other ops serve none, as it folds the norms in by itself."""
    from hyenakit.ops.device.signals import signals
    from hyenakit.ops.steps import kernels

    filter, (batch, channels, _) = _FILTERS[kind]._make([state, *weights]), u.shape
    shape = _shape(filter)
    samples, warps = (1, 4) if kind == "Epoch" else (tunings.samples(shape.width), 1)
    launch(
        kernels.filter_step,
        channels * ceil_div(batch, samples),
        u.device,
        *(signals(u=u, pre_gate=pre_gate, post_gate=post_gate, y=y), filter),
        *(None if counts is None else counts.contiguous(), batch, channels, *_epoch_sizes(filter)),
        SHAPE=shape,
        SAMPLES=samples,
        num_warps=warps,
    )


def linear_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    from hyenakit.ops.steps import kernels

    streams = 1 + (activation in GATED)
    outputs, tile = len(weight) // streams, tunings.product(x.shape[-1], streams)
    y = x.new_empty(len(x), 1, outputs, dtype=dtype if residual is None else residual.dtype)
    launch(
        kernels.linear_step,
        len(x) * ceil_div(outputs, tile["ROWS"]),
        x.device,
        *(x.contiguous(), weight, bias, None if residual is None else residual.contiguous(), y),
        batch=len(x),
        ACTIVATION=activation,
        GATED=streams == 2,
        OUTPUTS=outputs,
        **_norm_arguments(norm) | tile | tunings.overlap(x.device),
    )
    return y


def mixer_step(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    filters: tuple[Filter | None, ...],
    *,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    from hyenakit.ops.steps import kernels

    y, tile = x.new_empty(x.shape, dtype=dtype), tunings.mixer(x.shape[-1])
    shapes = dict(zip(("Q", "K", "V", "LONG"), map(_shape, filters), strict=True))
    max_length, steps = _epoch_sizes(filters[3])
    launch(
        kernels.mixer_step,
        x.numel(),
        x.device,
        *(x.contiguous(), weight, bias, *filters, y),
        batch=len(x),
        max_length=max_length,
        steps=steps,
        **_norm_arguments(norm) | shapes | tile | tunings.overlap(x.device),
    )
    increment_version(states := [filter[0] for filter in filters if filter is not None])
    return y, *states


def attention_step(
    qkv: Tensor, cache: Cache, *, dtype: torch.dtype, windowed: bool, rotary: Rotary | None = None
) -> tuple[Tensor, ...]:
    from hyenakit.ops.steps.attention_kernels import attend, merge

    (batch, size, kv_heads, head_dim), device = cache.keys.shape, qkv.device
    heads, span = qkv.shape[-1] // head_dim - 2 * kv_heads, tunings.padded(head_dim)
    block, splits = tunings.attention(batch * heads, size, head_dim, device)
    parts = qkv.new_empty(batch, splits, heads, 2 * span, dtype=torch.float32)
    y, seen = qkv.new_empty(batch, 1, heads * head_dim, dtype=dtype), torch.empty_like(cache.seen)
    shared = {"HEADS": heads, "HEAD": head_dim, "SPAN": span, **tunings.overlap(device)}
    merging = tunings.merging(batch * heads, head_dim, device)
    launch(
        attend,
        batch * splits * heads,
        device,
        *(qkv.contiguous(), cache, rotary and rotary.frequencies, parts, size, splits),
        LOG_RATIO=rotary and -2 * math.log(rotary.base) / head_dim,
        SCALE=rotary and float(rotary.scale),
        KV_HEADS=kv_heads,
        BLOCK=block,
        num_warps=tunings.ATTENTION_WARPS,
        **shared,
    )
    launch(
        merge,
        batch * heads * span // merging["COLUMNS"],
        device,
        *(parts, cache.seen, y, seen, None if windowed else size, splits),
        sanitize_overflow=False,
        **shared | merging,
    )
    increment_version([cache.keys, cache.values])
    return y, cache.keys, cache.values, seen


def _norm_arguments(norm: Norm | None) -> dict[str, Any]:
    kind, weight, bias, eps = norm or (None, None, None, 0.0)
    return {"NORM": kind, "norm_weight": weight, "norm_bias": bias, "eps": float(eps)}


def _shape(filter: Filter | None) -> Any:
    from hyenakit.ops.steps.filters import Shape

    if filter is None:
        return None
    if isinstance(filter, Epoch):
        return Shape("Epoch", 1, 0, tunings.EPOCH_TILE)
    _, channels, columns = filter[0].shape
    width = tunings.padded(columns + isinstance(filter, Taps))
    return Shape(type(filter).__name__, channels // len(filter[1]), columns, width)


def _epoch_sizes(filter: Filter | None) -> tuple[int, int]:
    return (filter.inputs.shape[2], filter.taps.shape[2]) if isinstance(filter, Epoch) else (0, 0)
