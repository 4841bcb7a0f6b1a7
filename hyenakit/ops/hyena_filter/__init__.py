"""The taps of Hyena's implicit filter. Layers call this op; it is not public."""

from collections.abc import Sequence

from torch import Tensor

from hyenakit.ops.hyena_filter import reference, triton_backend
from hyenakit.ops.runtime.dispatch import Backend, Op


def hyena_filter(
    features: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    frequency: Tensor,
    readout: Tensor,
    decay: Tensor,
    gain: Tensor,
    shift: float,
    *,
    backend: str = "auto",
) -> Tensor:
    """k[:, t] = gain * (exp(-decay * t) + shift) * (readout @ sines(features[t])).

    `sines` applies h = sin(frequency * (weight @ h + bias)) for each of `weights` and `biases`.
    `features` is (length, any) and `readout` is (rows, width). Autocast does not lower any of it.
    """
    return _OP(backend, features, weights, biases, frequency, readout, decay, gain, shift)


_OP = Op(
    hyena_filter,
    triton=Backend(triton_backend.hyena_filter, triton_backend.refuses, triton_backend.slower),
    reference=Backend(reference.hyena_filter),
)
