"""Python expressions for the arguments of traced calls.

A tensor is a place in a buffer, which is memory that the traced function was given or has made.
Views therefore need no statement of their own, and a kernel gets addresses.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.launch import Pointer, is_descriptor, with_base, without_memory

# The functions that Inductor's code calls, which take half the time of `torch.empty`.
ALLOCATORS = {
    kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")
}


class NoPlan(Exception):
    """The call does something that a plan cannot repeat, so it takes the ordinary way."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    start: int  # In bytes, from that of the storage.

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(tuple(x.shape), x.stride(), x.dtype, int(x.storage_offset()) * x.itemsize)


class Scope:
    """The names that statements use: `layouts` of buffers, and `constants`."""

    def __init__(self) -> None:
        self.layouts: dict[str, Layout] = {}  # Of the tensor that has each name at run time.
        self.constants: dict[str, Any] = {}
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._read: set[str] = set()

    def is_new(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage() not in self._names

    def declare(self, x: Tensor) -> str:
        """Name the buffer that x is the first to use."""
        if x.is_conj() or x.is_neg():
            raise NoPlan
        name = self._names[x.untyped_storage()] = f"t{len(self.layouts)}"
        self.layouts[name] = Layout.of(x)
        return name

    def buffer(self, x: Tensor) -> str:
        if self.is_new(x):
            raise NoPlan  # It is no argument, so the next call might have another.
        return self._names[x.untyped_storage()]

    def take_reads(self) -> frozenset[str]:
        """The buffers that expressions have named since this was last asked."""
        reads, self._read = frozenset(self._read), set()
        return reads

    def constant(self, value: Any, label: str = "c") -> str:
        exact = value is None or type(value) in (bool, int)
        if exact or (type(value) is float and math.isfinite(value)):
            return repr(value)
        self.constants[name := f"{label}_{len(self.constants)}"] = value
        return name

    def call(self, function: Any, label: str, /, *args: Any, **kwargs: Any) -> str:
        parts = [*map(self.value, args), *(f"{k}={self.value(x)}" for k, x in kwargs.items())]
        return f"{self.constant(function, label)}({', '.join(parts)})"

    def allocation(self, x: Tensor) -> str:
        return self.call(ALLOCATORS[x.device.type], "empty", x.shape, x.stride(), x.dtype)

    def value(self, x: Any) -> str:
        """An argument of one of PyTorch's operators."""
        if isinstance(x, tuple | list):
            return f"({''.join(f'{self.value(item)}, ' for item in x)})"
        if not isinstance(x, Tensor):
            return self.constant(x)
        code, whole, part = self._place(x)
        if part.dtype != whole.dtype:
            code = f"{self.constant(_reinterpreted)}({code}, {self.constant(part)})"
        elif part != whole:
            start = f", {code}.storage_offset() + {part.start // x.itemsize}" if part.start else ""
            code = f"{code}.as_strided({part.shape}, {part.strides}{start})"
        return code + ".conj()" * x.is_conj() + "._neg_view()" * x.is_neg()

    def operand(self, x: Any) -> str:
        """An argument of a kernel. Only the interpreter needs tensors, and tuples with fields."""
        interpreted = triton_support.INTERPRETING
        if isinstance(x, tuple):
            items = f"({''.join(f'{self.operand(item)}, ' for item in x)})"
            return (
                self.constant(type(x)) + items if interpreted and hasattr(x, "_fields") else items
            )
        if is_descriptor(x):
            base, _, part = self._place(x.base)  # A compiled kernel asks only for its address.
            if interpreted:
                base = self.value(x.base)
            elif part.start:
                base = f"{self.constant(Pointer)}(None, {self.operand(x.base)})"
            return f"{self.constant(with_base)}({self.constant(without_memory(x))}, {base})"
        if interpreted or not isinstance(x, Tensor):
            return self.value(x)
        name, _, part = self._place(x)
        return f"{name}.data_ptr()" + (f" + {part.start}" if part.start else "")

    def _place(self, x: Tensor) -> tuple[str, Layout, Layout]:
        """The name and layout of its buffer, and its own layout, both from the buffer's start."""
        self._read.add(name := self.buffer(x))
        whole, part = self.layouts[name], Layout.of(x)
        return name, whole._replace(start=0), part._replace(start=part.start - whole.start)


def _reinterpreted(buffer: Tensor, part: Layout) -> Tensor:
    """Part of a buffer as another dtype, as when pairs of reals are complex numbers."""
    start = (buffer.storage_offset() * buffer.itemsize + part.start) // part.dtype.itemsize
    x = torch.empty(0, dtype=part.dtype, device=buffer.device)
    return x.set_(buffer.untyped_storage(), start, part.shape, part.strides)
