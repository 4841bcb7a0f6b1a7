"""A diagonal state-space model's modes. Layers call this op; it is not public."""

from torch import Tensor

from hyenakit.ops.runtime.dispatch import Backend, Op
from hyenakit.ops.ssm_modes import reference, triton_backend


def ssm_modes(
    log_step: Tensor, log_decay: Tensor, frequency: Tensor, weight: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The log-poles step * (-decay, frequency) and the residues step * weight.

    `log_step` is (rows,), and the next two are (rows, modes). The weight and both results are
    complex numbers as pairs of reals: (rows, modes, 2).
    """
    return _OP(backend, log_step, log_decay, frequency, weight)


_OP = Op(
    ssm_modes,
    triton=Backend(triton_backend.ssm_modes, triton_backend.refuses, triton_backend.slower),
    reference=Backend(reference.ssm_modes),
)
