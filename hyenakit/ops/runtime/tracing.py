"""A dry run of a function on tensors, written down as statements.

PyTorch's own operators do run, so every stride is a true one. Kernels do not, so the values mean
nothing, and a function that looks at one has no trace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.compiler import Launch, start_triton
from hyenakit.ops.runtime.expressions import NoPlan, Scope
from hyenakit.ops.runtime.launch import this_thread, without_memory
from hyenakit.ops.runtime.program import Cast, Statement

BODIES: dict[str, Callable[..., Any]] = {}
"""The function behind each of our operators, which a trace steps into."""

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_LARGEST_BATCHED_CAST = 2**23  # In numbers. A larger one keeps the GPU busier than the host.


def is_tracing() -> bool:
    return not torch.compiler.is_compiling() and this_thread.trace is not None


def depends_on(setting: Callable[[], Any]) -> None:
    """Make any plan that is being traced hold only while `setting()` gives what it gives now."""
    if is_tracing():
        this_thread.trace.conditions[setting] = setting()


def untraceable() -> None:
    """Give up any plan that is being traced."""
    if is_tracing():
        raise NoPlan


def takes_turned_gradients() -> None:
    """Have the plan of an op spare a column-major gradient its copy, as the op itself would."""
    if is_tracing():
        this_thread.trace.takes_turned_gradients = True


class Trace(TorchDispatchMode):
    """Collects statements, the `backends` of their ops and the `conditions` that they rest on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.scope = device, Scope()
        self.backends: list[tuple[str, str]] = []
        self.conditions: dict[Callable[[], Any], Any] = {}
        self.has_launched = self.takes_turned_gradients = False
        self._statements: list[Statement] = []
        self._given: set[str] = set()
        self._older: set[str] | None = None  # Than the operator being run, if that changes none.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # No trace starts under Dynamo, and importing it takes seconds.

    def given(self, tensors: Sequence[Tensor]) -> list[str]:
        """Name buffers that come from outside, which the dry run must leave as they are."""
        names = [self.scope.declare(x) for x in tensors]
        self._given.update(names)
        return names

    @contextmanager
    def taking(self) -> Iterator[list[Statement]]:
        """Trace the block, into a new list."""
        this_thread.trace, self._statements = self, []
        try:
            with self:
                yield self._statements
        finally:
            this_thread.trace = None

    def returning(self, tensors: Sequence[Tensor | None], also: Sequence[str] = ()) -> Statement:
        """The last statement, which returns these tensors and `also` some buffers.

        Views are detached, since autograd forbids changing one that a node has made.
        """
        codes = [*map(self.scope.value, tensors), *also]
        views = {code: f"view{i}" for i, code in enumerate(codes) if "(" in code}
        lines = [f"{name} = {code}.detach()" for code, name in views.items()]
        lines.append(f"return [{', '.join(views.get(code, code) for code in codes)}]")
        return Statement("; ".join(lines), self.scope.take_reads() | {*also}, None)

    def launch(self, kernel: Any, programs: int, args: Any, options: dict[str, Any]) -> None:
        if not triton_support.INTERPRETING:
            start_triton()
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        launch = Launch(kernel, programs, {k: without_memory(x) for k, x in arguments.items()})
        name = self.scope.constant(launch, kernel.__name__)
        head = f"{programs}, 1, 1, stream, {name}.function, {name}.metadata, None, None, None"
        rest = ", ".join(self.scope.operand(arguments[k]) for k in kernel.arg_names)
        reads = self.scope.take_reads()
        writes = None if self._older is None else reads - self._older
        self._statements.append(Statement(f"{name}.run({head}, {rest})", reads, writes, launch))
        self.has_launched = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "hyenakit":
            return self._step_into(op, args, kwargs)
        changed = {self.scope.buffer(x) for x in _overwritten(op, args, kwargs)}
        if changed & self._given or op._opname in ("resize_", "set_") or _READS_VALUES & {*op.tags}:
            raise NoPlan
        with self._own_random_state(op):
            result = op(*args, **kwargs)
        if op._opname != "promote_types" and torch.Tag.inplace_view not in op.tags:
            self._write_down(op, args, kwargs, result, changed)
        return result

    def _write_down(self, op: Any, args: Any, kwargs: Any, result: Any, changed: set[str]) -> None:
        scope, results = self.scope, result if isinstance(result, tuple | list) else [result]
        if result is not None and not any(isinstance(x, Tensor) for x in results):
            raise NoPlan
        if not (changed or result is None or any(map(scope.is_new, results))):
            return  # A view.
        if op._opname in _ALLOCATIONS:
            call = scope.allocation(result)
        else:
            call = scope.call(op._op, op._opname, *args, **kwargs)
        cast = None
        if op._opname == "_to_copy" and _is_a_small_cast(args[0], result):
            cast = Cast(
                scope.value(args[0]), scope.allocation(result), (args[0].dtype, result.dtype)
            )
        targets = [scope.declare(x) if scope.is_new(x) else "_" for x in results]
        code = f"[{', '.join(targets)}] = {call}" if results is result else f"{targets[0]} = {call}"
        writes = frozenset(changed.union(targets) - {"_"})
        self._statements.append(Statement(code, scope.take_reads(), writes or None, cast=cast))

    def _step_into(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer = self._older
        self._older = None if op._schema.is_mutable else set(self.scope.layouts)
        try:
            with self:
                return BODIES[op._opname](*args, **kwargs)
        finally:
            self._older = outer

    def _own_random_state(self, op: Any) -> Any:
        """A run's random numbers must not depend on which of its calls were traced."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return nullcontext()
        return torch.random.fork_rng([] if self.device.index is None else [self.device])


def _overwritten(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for i, declared in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
        if declared.is_write:
            value = args[i] if i < len(args) else kwargs[declared.name]
            yield from value if isinstance(value, list | tuple) else [value]


def _is_a_small_cast(x: Tensor, y: Tensor) -> bool:
    alike = x.is_floating_point() and y.is_floating_point() and x.stride() == y.stride()
    return alike and x.device == y.device and x.numel() <= _LARGEST_BATCHED_CAST
