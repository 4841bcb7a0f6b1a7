"""A linear head's loss with its gradient. The trainer calls this op; it is not public."""

from torch import Tensor

from hyenakit.ops.cross_entropy import reference, triton_backend
from hyenakit.ops.runtime.dispatch import Backend, Op


def cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, classes: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's float32 loss on the logits `x @ weight.T`, and their gradient in two factors.

    The (rows, columns) one, times each row's float32 scale, is softmax(logits) - one_hot(targets).
    Only the first `classes` columns count; the rest are padding. A row whose target is negative
    has a loss and a scale of zero. No result is differentiable.
    """
    return _OP(backend, x, weight, targets, classes)


_OP = Op(
    cross_entropy,
    triton=Backend(triton_backend.cross_entropy, triton_backend.refuses),
    reference=Backend(reference.cross_entropy),
)
