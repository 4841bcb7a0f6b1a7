"""How a state travels: down through each `forward` in a `Carry`, and to filters in a `Step`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyenakit.layers.padding import is_readable
from hyenakit.layers.registry import is_built_in
from hyenakit.layers.schedule import is_scheduled
from hyenakit.layers.state import State, parts_of, placed
from hyenakit.ops.runtime.tracing import is_tracing


class Carry:
    """Takes a state into `forward` and the next one out, so that `forward` returns one tensor.

    `before` stays as it is, for a checkpoint that calls `forward` a second time.
    """

    def __init__(self, before: Any) -> None:
        self.before: Any = before
        self.after: Any = None


class Streaming(nn.Module):
    """A module whose `advance` is a call of itself with a `carry`, which hooks and wrappers see.

    A user's subclass may have a `forward` that takes no `carry`, or an `advance` that repeats what
    its `forward` adds. Then `advance` goes straight to the `forward` of the class that it extends.
    """

    _extends: ClassVar[Any]
    _own_advance: ClassVar[bool]
    _through_call: ClassVar[bool]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base: Any = next(filter(is_built_in, cls.__mro__))
        cls._extends = base
        cls._own_advance = getattr(cls, "advance", None) is not getattr(base, "advance", None)
        cls._through_call = cls.forward is base.forward or (
            takes(cls.forward, "carry") and not cls._own_advance
        )

    def _advance(self, x: Tensor, state: State, **options: Any) -> tuple[Tensor, State]:
        carry = Carry(state)
        given = {name: value for name, value in options.items() if value is not None}
        if self._through_call:
            y = self(x, carry=carry, **given)
        if carry.after is None:
            if not (self._own_advance or torch.compiler.is_compiling()):
                warnings.warn(
                    f"advance leaves out {type(self).__name__}.forward, "
                    "which does not take **options and pass them on",
                    stacklevel=3,
                )
            y = self._extends.forward(self, x, carry=carry, **given)
        return y, carry.after


def takes(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


class Step:
    """One call of a mixer's `advance`. Each module in it recalls its tensors, and keeps new ones.

    If the rows are padded, their real positions come first and `counts` says how many there are.
    """

    def __init__(
        self, mixer: nn.Module, state: State, device: torch.device, counts: Tensor | None
    ) -> None:
        self.counts, self.device = counts, device
        self._modules = list(mixer.named_modules())
        self._parts = parts_of(state)
        self.unused = list(self._parts)

    def recall(self, owner: nn.Module, name: str, *shape: int | None) -> Tensor:
        """What `owner` keeps under `name`, which must have this shape. A size of None is free."""
        key = self._key(owner, name)
        tensor = self._parts.get(key)
        if not isinstance(tensor, Tensor) or tensor.ndim != len(shape):
            raise ValueError("state must come from this layer's init_state or advance")
        if any(n is not None and n != got for n, got in zip(shape, tensor.shape, strict=True)):
            raise ValueError(
                f"state must come from this layer's init_state for a batch of {shape[0]}; "
                f"it has a batch of {len(tensor)}, and {key} of shape {tuple(tensor.shape)}"
            )
        if key not in self.unused:
            raise ValueError(f"{key} serves one call in each step; give each call its own module")
        self.unused = [other for other in self.unused if other != key]
        return placed(tensor, self.device)

    def peek(self, owner: nn.Module, name: str) -> Any:
        """What `recall` would give, unchecked; or None."""
        return self._parts.get(self._key(owner, name))

    def keep(self, owner: nn.Module, name: str, tensor: Tensor) -> None:
        self._parts[self._key(owner, name)] = tensor

    def real(self, length: int) -> Tensor | int:
        """How many of each row's `length` positions are real."""
        return length if self.counts is None else self.counts

    def state(self) -> State:
        return State(self._parts)

    def _key(self, owner: nn.Module, name: str) -> str:
        for path, module in self._modules:
            if module is owner:
                return dotted(path, name)
        raise ValueError(f"a {type(owner).__name__} must be a submodule of its mixer to stream")


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _runs(starts: Tensor, length: int) -> Tensor:
    return starts[:, None] + torch.arange(length, device=starts.device)


def _index(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Index each row's own `positions` along `dim` of x."""
    shape = [positions.shape[1] if axis == dim else size for axis, size in enumerate(x.shape)]
    view = [size if axis in (0, dim) else 1 for axis, size in enumerate(shape)]
    return positions.view(view).expand(shape)


def read_runs(x: Tensor, dim: int, starts: Tensor, length: int) -> Tensor:
    """`length` positions from each row's start. Any past the end of x repeat its last."""
    return x.gather(dim, _index(x, dim, _runs(starts, length).clamp(max=x.shape[dim] - 1)))


def write_runs(buffer: Tensor, dim: int, starts: Tensor, new: Tensor) -> Tensor:
    """`buffer` with `new` at each row's start: written in place unless a gradient needs it.

    A plan's dry run must leave it alone too.
    """
    index, new = _index(buffer, dim, _runs(starts, new.shape[dim])), new.to(buffer.dtype)
    spared = new.requires_grad or buffer.requires_grad or is_tracing()
    return (buffer.scatter if spared else buffer.scatter_)(dim, index, new)


def check_room(filled: Tensor, length: int, max_length: int) -> None:
    if is_scheduled():
        return
    fits = (filled + length <= max_length).all()
    if not is_readable(fits):
        torch._assert_async(fits, "the sequence has outgrown the max_length of its state")
    elif not fits:
        raise ValueError(
            f"state holds {int(filled.max())} positions and has no room for {length} more; "
            f"it was made with max_length={max_length}"
        )
