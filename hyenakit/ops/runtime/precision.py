"""The dtypes that ops compute in and return."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)


def _autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def output_dtype(x: Tensor) -> torch.dtype:
    """The dtype of `x`, or autocast's where that is on. Like autocast, it spares float64."""
    if _autocasting(x.device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype of `x`, widened to at least float32."""
    return torch.promote_types(x.dtype, torch.float32)


def as_reals(x: Tensor) -> Tensor:
    """x, with each complex number as two real ones along the last dimension."""
    return torch.view_as_real(x).flatten(-2) if x.is_complex() else x


def as_complex(x: Tensor) -> Tensor:
    """Undo `as_reals`."""
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def autocast_disabled(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocasting(device) else nullcontext()
