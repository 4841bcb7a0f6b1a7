"""A linear map whose output is channel-major. Layers call this op; it is not public."""

from torch import Tensor

from hyenakit.ops.projection import reference, triton_backend
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.precision import output_dtype


def projection(
    x: Tensor, weight: Tensor, bias: Tensor | None, streams: int, *, backend: str = "auto"
) -> tuple[Tensor, ...]:
    """weight @ x.T + bias for x of (tokens, width), cut into `streams` of (channels, tokens).

    The backward pass takes the streams' gradients as they come, and never concatenates them.
    """
    return _OP(backend, x, weight, bias, streams)


def _prepare(x: Tensor, weight: Tensor, bias: Tensor | None, streams: int) -> Arguments:
    x, weight = x.to(output_dtype(x)), weight.to(output_dtype(weight))
    if x.dtype != weight.dtype:
        raise TypeError(f"x must be {weight.dtype} like the layer's weights, got {x.dtype}")
    if x.device != weight.device:
        raise ValueError(f"x must be on {weight.device} like the layer's weights, got {x.device}")
    return (x, weight, None if bias is None else bias.to(x.dtype), streams), {}


_OP = Op(
    projection,
    _prepare,
    triton=Backend(triton_backend.projection, triton_backend.refuses),
    reference=Backend(reference.projection),
)
