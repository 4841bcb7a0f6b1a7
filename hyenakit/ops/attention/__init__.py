"""Softmax attention, in memory that is linear in length."""

import math

import torch
from torch import Tensor

from hyenakit.ops.attention import reference, sdpa, triton_backend
from hyenakit.ops.runtime.checks import check_optional, check_segments, check_tensor
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.precision import output_dtype

__all__ = ["attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Tensor | None = None,
    segments: Tensor | None = None,
    key_lengths: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute `softmax(scale * q @ k.T + bias) @ v` over the keys that each query may see.

    The last query has the position of the last key. A query that sees no key gives zero.

    Args:
        q: (batch, queries, heads, head_dim).
        k: (batch, keys, kv_heads, head_dim). Each head serves a run of consecutive query heads.
        v: (batch, keys, kv_heads, value_dim).
        causal: hide the keys after a query's position.
        window: hide the keys this many positions away or more.
        bias: broadcasts to (batch, heads, queries, keys). Either boolean, True to attend, or added
            to the scores, where -inf and the lowest finite value of its dtype hide a key.
        segments: integer (batch, keys). Each run of equal values is a document that sees no
            other, and -1 is padding. A query belongs to the document at its position.
        key_lengths: integer (batch,). How many keys of a part-filled cache are real, and so which
            is the last. The rest may hold anything, even NaN.
        dropout: the probability of dropping each attention weight.
        scale: positive; by default 1 / sqrt(head_dim).
        backend: "auto", "triton", "sdpa", "reference" or a registered name.

    Returns:
        (batch, queries, heads, value_dim), in the dtype of `q` or autocast's.
    """
    return _OP(
        backend,
        q,
        k,
        v,
        causal=causal,
        window=window,
        bias=bias,
        segments=segments,
        key_lengths=key_lengths,
        dropout=dropout,
        scale=scale,
    )


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
    segments: Tensor | None,
    key_lengths: Tensor | None,
    dropout: float,
    scale: float | None,
) -> Arguments:
    check_tensor("q", q, batch=None, queries=None, heads=None, head_dim=None)
    batch, queries, heads, head_dim = q.shape
    if heads == 0 or head_dim == 0:
        raise ValueError(f"q must have at least one head and one channel, got {tuple(q.shape)}")
    check_tensor("k", k, q, batch=batch, keys=None, kv_heads=None, head_dim=head_dim)
    _, keys, kv_heads, _ = k.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")
    check_tensor("v", v, q, batch=batch, keys=keys, kv_heads=kv_heads, value_dim=None)
    check_segments(segments, q, batch=batch, keys=keys)
    check_optional("key_lengths", key_lengths, q, kind="integer", batch=batch)
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if window is not None and (
        isinstance(window, bool) or not isinstance(window, int) or window < 1
    ):
        raise ValueError(f"window must be a positive integer or None, got {window!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {dropout}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    dtype = output_dtype(q)
    return (q.to(dtype), k.to(dtype), v.to(dtype)), {
        "causal": causal,
        "window": None if window is None or window >= max(queries, keys) else window,
        "bias": None if bias is None else _prepare_bias(bias, q, (batch, heads, queries, keys)),
        "segments": segments,
        "key_lengths": key_lengths,
        "dropout": dropout,
        "scale": head_dim**-0.5 if scale is None else scale,
    }


def _prepare_bias(bias: Tensor, q: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Check `bias` and give it four dimensions, without expanding it."""
    if not isinstance(bias, Tensor) or not (bias.is_floating_point() or bias.dtype == torch.bool):
        found = getattr(bias, "dtype", type(bias))
        raise TypeError(f"bias must be a floating-point or boolean tensor, got {found}")
    shape = (1,) * (4 - bias.ndim) + tuple(bias.shape)
    if bias.ndim > 4 or any(n != 1 and n != full for n, full in zip(shape, scores, strict=True)):
        raise ValueError(
            f"bias must broadcast to (batch, heads, queries, keys) = {scores}, "
            f"got {tuple(bias.shape)}"
        )
    if bias.device != q.device:
        raise ValueError(f"bias must be on {q.device} like the input, got {bias.device}")
    return bias.view(shape)


_OP = Op(
    attention,
    _prepare,
    triton=Backend(triton_backend.attention, triton_backend.refuses, triton_backend.slower),
    sdpa=Backend(sdpa.attention),
    reference=Backend(reference.attention),
)
