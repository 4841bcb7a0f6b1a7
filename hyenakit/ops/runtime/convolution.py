"""What the three convolutions share: their arguments, gates and grouped filters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.runtime.checks import check_optional, check_segments, check_tensor
from hyenakit.ops.runtime.precision import output_dtype, working_dtype

CHUNK = 64  # Positions that one Toeplitz block filters.


def prepare_signals(
    u: Tensor,
    skip: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    segments: Tensor | None,
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """Check what every convolution takes. Return u and its keywords, in the output's dtype."""
    check_tensor("u", u, batch=None, channels=None, length=None)
    batch, channels, length = u.shape
    check_optional("skip", skip, u, channels=channels)
    check_segments(segments, u, batch=batch, length=length)
    dtype = output_dtype(u)
    gates = {"pre_gate": pre_gate, "post_gate": post_gate}
    for name, gate in gates.items():
        check_optional(name, gate, u, batch=batch, channels=channels, length=length)
        gates[name] = None if gate is None else gate.to(dtype)
    return u.to(dtype), gates | {"segments": segments}


def check_filter(
    name: str, k: Tensor, u: Tensor, columns: str = "taps", kind: str = "floating-point"
) -> None:
    """Check that `k` has at least one column, and a row for each equal run of channels."""
    check_tensor(name, k, u, kind=kind, **{"rows": None, columns: None})
    rows, channels = k.shape[0], u.shape[1]
    if rows == 0 or channels % rows:
        raise ValueError(f"{name} has {rows} rows, which must divide the {channels} channels of u")
    if k.shape[1] == 0:
        raise ValueError(f"{name} has no {columns}; it needs at least one")


def per_channel(k: Tensor, channels: int) -> Tensor:
    """Repeat each row of a grouped filter for the run of channels that it serves."""
    return k[:, None].expand(-1, channels // k.shape[0], *k.shape[1:]).flatten(0, 1)


def gated(x: Tensor, gate: Tensor | None) -> Tensor:
    """`gate * x` in at least float32."""
    x = x.to(working_dtype(x))
    return x if gate is None else x * gate


def plus_skip(y: Tensor, x: Tensor, skip: Tensor | None) -> Tensor:
    return y if skip is None else torch.addcmul(y, skip.to(y.dtype)[:, None], x)


def toeplitz(k: Tensor, before: int = 0) -> Tensor:
    """The (channels, before + taps, taps) matrices that filter a chunk of `taps` positions.

    A matrix's rows are the `before` positions that precede the chunk, then the chunk's own.
    """
    taps = k.shape[-1]
    return F.pad(k, (taps - 1, before)).unfold(-1, taps, 1).flip(-2)
