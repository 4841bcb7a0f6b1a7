"""What the layers have in common: a choice of backends, a width and settings."""

from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from hyenakit.layers import registry
from hyenakit.layers.checks import check_counts
from hyenakit.ops.runtime.dispatch import AUTO, BackendChoice, bind

Device = torch.device | str | int | None


class Placement(TypedDict):
    """Where a module's tensors are made."""

    device: Device
    dtype: torch.dtype | None


class OpCaller(nn.Module):
    """A module that calls ops. `backends` names the backend of each."""

    def __init__(self) -> None:
        super().__init__()
        self.backends = bind(AUTO)

    def settings(self) -> dict[str, Any]:
        """The keywords that rebuild it, as JSON: all but the width, backend, device and dtype."""
        return registry.settings(self)

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer afresh, as is needed after `to_empty`."""
        reset_submodules(self)

    def _refuse_tracing(self) -> None:
        if torch.jit.is_tracing():
            raise RuntimeError(
                f"torch.jit.trace would fix the length of {type(self).__name__}'s input, and be "
                "wrong at any other; use torch.export or torch.compile"
            )


def set_backend(module: nn.Module, backend: BackendChoice) -> None:
    """Choose the backends of every hyenakit layer in `module`.

    A name binds each op that has such a backend, and a mapping such as {"fft_conv": "reference"}
    binds the ops it lists. All other ops go back to "auto".
    """
    backends = bind(backend)
    for caller in module.modules():
        if isinstance(caller, OpCaller):
            caller.backends = dict(backends)


def reset_submodules(module: nn.Module) -> None:
    for child in module.children():
        getattr(child, "reset_parameters", partial(reset_submodules, child))()


class Layer(OpCaller):
    """A layer of width `d_model`."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        check_counts(d_model=d_model)
        self.d_model = d_model

    def extra_repr(self) -> str:
        shown = (f"{k}={v}" for k, v in self.settings().items() if k not in self._modules)
        return ", ".join([str(self.d_model), *shown])

    def _check_features(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(
                f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x))}"
            )
        if x.ndim == 0 or x.shape[-1] != self.d_model:
            raise ValueError(
                f"x must have shape (..., d_model={self.d_model}), got {tuple(x.shape)}"
            )
