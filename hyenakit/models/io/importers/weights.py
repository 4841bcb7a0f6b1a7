"""A checkpoint's tensors, and which of them have been used."""

from copy import copy

from torch import Tensor


class Weights:
    """Tensors by name. One that is never read belongs to a computation that we would leave out."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self._unread, self._prefix = tensors, set(tensors), ""

    def under(self, module: str) -> "Weights":
        """The tensors of one submodule. Reading one there counts as reading it here."""
        view = copy(self)
        view._prefix += f"{module}."
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise ValueError(f"it lacks the tensor {self._prefix}{name}")
        self.ignore(name)
        return self._tensors[self._prefix + name]

    def ignore(self, *names: str) -> None:
        self._unread -= {self._prefix + name for name in names}

    def release(self) -> None:
        """Let go of the tensors that have been read."""
        for name in self._tensors.keys() - self._unread:
            del self._tensors[name]

    def check_all_read(self) -> None:
        if self._unread:
            raise ValueError(f"hyenakit has no counterpart of its tensor {min(self._unread)}")
