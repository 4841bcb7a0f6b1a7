"""The loss over a vocabulary with its gradient. The trainer calls this op; it is not public."""

from torch import Tensor

from hyenakit.ops.cross_entropy import reference, triton_backend
from hyenakit.ops.runtime.dispatch import Backend, Op


def cross_entropy(
    logits: Tensor, targets: Tensor, classes: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each row's float32 loss, and its gradient softmax(logits) - one_hot(targets).

    Only the first `classes` columns of the (rows, columns) logits count; the rest are padding.
    A row whose target is negative gives zeros. Neither result is differentiable.
    """
    return _OP(backend, logits, targets, classes)


_OP = Op(
    cross_entropy,
    triton=Backend(triton_backend.cross_entropy, triton_backend.refuses),
    reference=Backend(reference.cross_entropy),
)
