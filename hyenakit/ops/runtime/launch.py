"""Launching a kernel: at once, or later and many times if a plan is being traced."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class _Thread(threading.local):
    trace: Any = None  # The `Trace` that takes this thread's launches.
    has_context = False  # A new thread has no CUDA context, and descriptors need one.


this_thread = _Thread()


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on `device`, which need not be the current one."""
    if not programs:
        return
    if this_thread.trace is not None:
        this_thread.trace.launch(kernel, programs, args, options)
    else:
        on_device(device.index, kernel[(programs,)], *args, **options)


def on_device(index: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with GPU `index` as the current one, if there is an index."""
    if index is None or (this_thread.has_context and index == torch._C._cuda_getDevice()):
        return function(*args, **kwargs)
    this_thread.has_context |= index == torch.cuda.current_device()
    with torch.cuda.device(index):
        torch.cuda.set_device(index)
        return function(*args, **kwargs)


@dataclass(slots=True)
class Pointer:
    """All that Triton asks of a tensor. Unlike a tensor, it keeps no memory alive."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def is_descriptor(argument: Any) -> bool:
    return hasattr(argument, "block_shape")


def with_base(descriptor: Any, base: Tensor | Pointer) -> Any:
    """The same tensor descriptor for other memory, without the constructor's checks."""
    moved = object.__new__(type(descriptor))
    moved.__dict__ = {**descriptor.__dict__, "base": base}
    return moved


def without_memory(argument: Any) -> Any:
    """A kernel's argument with a `Pointer` for each tensor in it. It compiles to the same code."""
    if isinstance(argument, Tensor):
        return Pointer(argument.dtype, argument.data_ptr())
    if is_descriptor(argument):
        return with_base(argument, without_memory(argument.base))
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(without_memory, argument))
    return argument
