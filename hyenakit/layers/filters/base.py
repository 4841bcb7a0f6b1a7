"""What filters have in common: no weight decay and, for the long ones, no half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyenakit.layers.base import Device, OpCaller, Placement
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.ops.runtime.operators import trained
from hyenakit.ops.runtime.precision import HALF_DTYPES


class Filter(OpCaller):
    """A module that holds a filter's parameters and convolves with it."""

    def empty_state(self, batch: int, channels: int, max_length: int | None) -> list[Tensor]:
        """The tensors that `forward` recalls in a step of `advance`, in that order."""
        raise NotImplementedError

    def _step_backend(self, kind: str, u: Tensor, *others: Tensor | None) -> str | None:
        """The backend of `<kind>_step`, if that op can stand in for `<kind>_conv` on these."""
        convolution, step = self.backends[f"{kind}_conv"], self.backends[f"{kind}_step"]
        if u.shape[2] != 1 or convolution not in (AUTO, "triton") or trained(u, *others):
            return None
        return convolution if step == AUTO else step

    def no_weight_decay(self) -> list[str]:
        return [name for name, _ in self.named_parameters()]


class Float32Filter(Filter):
    """A filter whose tensors stay float32 when the model around it is cast to half precision.

    The rounding error of a pole or a frequency is multiplied by the lag, and ruins a long filter.
    """

    @staticmethod
    def placement(device: Device, dtype: torch.dtype | None) -> Placement:
        dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        return Placement(device=device, dtype=dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Intercept `to`, `half`, `bfloat16` and their kin, which all pass through here."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device, torch.float32) if result.dtype in HALF_DTYPES else result
            )

        return super()._apply(convert, recurse)
