"""Where Triton can run, decided without importing it."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hyenakit.ops.runtime.precision import HALF_DTYPES

INSTALLED = importlib.util.find_spec("triton") is not None
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
# Triton builds a small C extension before its first launch.
CAN_BUILD = (
    any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang"))
    and (Path(sysconfig.get_path("include")) / "Python.h").exists()
)


def unavailable(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, or None if they can."""
    if not INSTALLED:
        return "Triton is not installed"
    if INTERPRETING and device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_properties(device).major < 8:
        return "needs a GPU of compute capability 8.0 (Ampere) or later"
    if not CAN_BUILD:
        return "Triton needs a C compiler and Python's headers"
    return None


def transformed() -> str | None:
    """Under these, an operator would fail or give a derivative of zero."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "has no forward-mode derivative and no rule for torch.func"
    return None


def refusal(x: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """Why no Triton kernel can take `x`, in its own dtype or the one given; or None."""
    dtype = dtype or x.dtype
    if reason := unavailable(x.device) or transformed():
        return reason
    if dtype not in HALF_DTYPES:
        return "needs bfloat16 or float16 input"
    if INTERPRETING and dtype != torch.float16:
        return "Triton's interpreter is right only in float16"
    return None
