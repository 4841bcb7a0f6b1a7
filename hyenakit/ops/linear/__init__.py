"""A linear map whose backward pass gets the bias's gradient inside the weight's."""

from torch import Tensor

from hyenakit.ops.linear import reference, triton_backend
from hyenakit.ops.runtime.checks import check_optional, check_tensor
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.precision import output_dtype
from hyenakit.ops.runtime.rows import check_rows

__all__ = ["linear"]


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Compute `x @ weight.T + bias`.

    Args:
        x: (..., width), with any strides.
        weight: (features, width).
        bias: (features,).
        backend: "auto", "triton", "reference" or a registered name.

    Returns:
        (..., features), in the dtype of `x` or autocast's. The weight and bias are cast to it.
    """
    return _OP(backend, x, weight, bias)


def _prepare(x: Tensor, weight: Tensor, bias: Tensor | None) -> Arguments:
    check_rows(x)
    check_tensor("weight", weight, x, features=None, width=x.shape[-1])
    check_optional("bias", bias, x, features=weight.shape[0])
    dtype = output_dtype(x)
    return (x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)), {}


_OP = Op(
    linear,
    _prepare,
    triton=Backend(triton_backend.linear, triton_backend.refuses, triton_backend.slower),
    reference=Backend(reference.linear),
)
