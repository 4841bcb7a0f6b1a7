"""Traced statements as one Python function, with nothing left to decide when it runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hyenakit.ops.runtime.compiler import Launch, compile_together
from hyenakit.ops.runtime.launch import on_device

_FUNCTIONS: dict[str, Any] = {
    "current_stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),
    "copy_each": torch._foreach_copy_,
}


class Cast(NamedTuple):
    """The parts of a statement that only changes a tensor's dtype."""

    source: str
    allocation: str
    dtypes: tuple[torch.dtype, torch.dtype]


class Statement(NamedTuple):
    """A line of code and the buffers that it names. It is dropped if nothing needs its `writes`."""

    code: str
    reads: frozenset[str]
    writes: frozenset[str] | None  # None for a statement that must run in any case.
    launch: Launch | None = None
    cast: Cast | None = None


def needed(statements: Sequence[Statement]) -> list[Statement]:
    """All but the statements whose results nothing reads."""
    kept, live = [], set[str]()
    for statement in reversed(statements):
        if statement.writes is None or statement.writes & live:
            kept.append(statement)
            live |= statement.reads
    return kept[::-1]


def given(statements: Sequence[Statement]) -> set[str]:
    """The buffers that the statements read and do not make."""
    made: set[str] = set()
    found: set[str] = set()
    for statement in statements:
        found |= statement.reads - made
        made |= statement.writes or set()
    return found


def _with_casts_batched(statements: Sequence[Statement]) -> list[Statement]:
    """Autocast's casts as one launch at the start, and those of the gradients as one at the end."""
    *body, last = statements
    if any(statement.writes is None for statement in body):  # It may change what a cast reads.
        return list(statements)
    last_writes = {name: i for i, s in enumerate(body) for name in s.writes or ()}
    read = {name for statement in body for name in statement.reads}
    early, middle, late = [], [], []
    for i, statement in enumerate(body):
        changed_at = max((last_writes.get(name, -1) for name in statement.reads), default=-1)
        if statement.cast and changed_at < 0:
            early.append(statement)
        elif statement.cast and changed_at < i and read.isdisjoint(statement.writes or ()):
            late.append(statement)
        else:
            middle.append(statement)
    return [*_batched(early), *middle, *_batched(late), last]


def _batched(statements: list[Statement]) -> Iterator[Statement]:
    for dtypes in dict.fromkeys(s.cast.dtypes for s in statements if s.cast):
        alike = [s for s in statements if s.cast and s.cast.dtypes == dtypes]
        casts = {name: s.cast for s in alike if s.cast for name in s.writes or ()}
        lines = [f"{name} = {cast.allocation}" for name, cast in casts.items()]
        sources = ", ".join(cast.source for cast in casts.values())
        code = "; ".join([*lines, f"copy_each([{', '.join(casts)}], [{sources}])"])
        reads = frozenset().union(*(s.reads for s in alike))
        yield Statement(code, reads, frozenset(casts)) if len(alike) > 1 else alike[0]


class Program:
    """Runs statements on a list of buffers, which it empties. Each is freed after its last use."""

    def __init__(
        self,
        parameters: Sequence[str],
        statements: Sequence[Statement],
        constants: dict[str, Any],
        device: torch.device,
    ) -> None:
        statements = _with_casts_batched(statements)
        self.launches = [statement.launch for statement in statements if statement.launch]
        self.device, self._index, self._compiled = device, device.index, False
        stream = "None" if device.index is None else f"current_stream({device.index})"
        lines = [f"[{', '.join(parameters)}] = buffers", "buffers.clear()", f"stream = {stream}"]
        last_uses = {name: i for i, s in enumerate(statements) for name in s.reads}
        for i, statement in enumerate(statements[:-1]):
            lines.append(statement.code)
            lines += [f"del {name}" for name in sorted(statement.reads) if last_uses[name] == i]
        self.source = "\n    ".join(["def run(buffers):", *lines, statements[-1].code])
        scope = _FUNCTIONS | constants
        exec(compile(self.source, "<hyenakit plan>", "exec"), scope)
        self._run: Callable[[list[Any]], Any] = scope["run"]

    def __call__(self, buffers: list[Any]) -> Any:
        if not self._compiled:
            compile_together(self.launches, self._index)
            self._compiled = True
        if not torch._C._is_any_autocast_enabled():
            return on_device(self._index, self._run, buffers)
        with torch._C._DisableAutocast():  # Its casts are among the statements.
            return on_device(self._index, self._run, buffers)
