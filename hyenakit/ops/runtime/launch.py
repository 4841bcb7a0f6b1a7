"""The one place where a kernel is launched."""

from typing import Any

import torch


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on `device`, which need not be the current one."""
    if programs:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if device.type == "cuda":  # A new thread has no CUDA context, and descriptors need one.
                torch.cuda.set_device(device.index)
            kernel[(programs,)](*args, **options)
