"""A call's forward and backward passes, traced once, as two programs under one autograd node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version, saved_tensors_hooks

from hyenakit.ops.runtime.expressions import ALLOCATORS, Layout, NoPlan
from hyenakit.ops.runtime.program import Program, Statement, given, needed
from hyenakit.ops.runtime.tracing import Trace

ALIGNMENT = 16  # In bytes. Kernels are compiled for whether an address is a multiple of it.


def placements(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Their strides, then their alignments. These are what a program takes for granted."""
    offsets = [address % ALIGNMENT for address in map(Tensor.data_ptr, tensors)]
    return *map(Tensor.stride, tensors), *offsets


class Plan:
    """Repeats `function(*tensors)` on others of the same layouts, dtypes and gradient needs.

    The function returns nothing, a tensor, or a tuple or list of them. With `spare_outputs`, all
    but the first often go unused, as a last state does, and that has a backward pass of its own.
    """

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], spare_outputs: bool
    ) -> None:
        self.device = tensors[0].device
        if any(x.device != self.device for x in tensors):
            raise NoPlan
        trace, training = Trace(self.device), torch.is_grad_enabled()
        with _apart_from_the_caller(self.device):
            inputs = [_stand_in(x) for x in tensors]
            names, versions = trace.given(inputs), [x._version for x in inputs]
            with trace.taking() as forward:
                result = function(*inputs)
            self._sequence = type(result) if isinstance(result, tuple | list) else None
            outputs = list(result) if self._sequence else [] if result is None else [result]
            self.trained = [i for i, y in enumerate(outputs) if training and y.requires_grad]
            trained = [outputs[i] for i in self.trained]
            if trained and any(trace.scope.buffer(y) in names for y in outputs):
                raise NoPlan
            counts = [] if not trained else [1, len(trained)] if spare_outputs else [len(trained)]
            kinds = [(count, False) for count in dict.fromkeys(counts)]
            if trained and spare_outputs and trace.takes_turned_gradients:
                kinds.append((1, True))
            passes = {(n, t): _trace_backward(trace, trained[:n], inputs, t) for n, t in kinds}
        if not trace.has_launched:
            raise NoPlan

        saved = sorted({name for grads, code in passes.values() for name in given(code) - {*grads}})
        forward.append(trace.returning(outputs, also=saved))
        self.forward = Program(names, needed(forward), trace.scope.constants, self.device)
        offsets = {name: x.data_ptr() % ALIGNMENT for name, x in zip(names, inputs, strict=True)}
        self.backwards = {
            kind: _Backward([*saved, *grads], code, trace, offsets)
            for kind, (grads, code) in passes.items()
        }
        usual = [self.forward, *self.backwards.values()][:2]
        self.launches = [launch for program in usual for launch in program.launches]
        self.backends, self.conditions = trace.backends, trace.conditions
        self.outputs = [Layout.of(y) for y in outputs]
        self._overwritten = [i for i, x in enumerate(inputs) if x._version != versions[i]]

    def __call__(self, tensors: list[Tensor]) -> Any:
        for i in self._overwritten:
            increment_version(tensors[i])
        if self.trained:
            return self._packed(_apply_node(self, *tensors)[:-1])
        with torch._C._AutoDispatchBelowAutograd():
            return self._packed(self.forward(tensors))

    def blank_result(self) -> Any:
        """Zeros that are laid out like the result, and need gradients if it does."""
        zeros = [_empty(layout, self.device).zero_().detach() for layout in self.outputs]
        return self._packed([y.requires_grad_(i in self.trained) for i, y in enumerate(zeros)])

    def differentiate(self, saved: list[Any], grads: Sequence[Tensor | None]) -> list[Any]:
        """The inputs' gradients, from the outputs'. It empties `saved`."""
        grads = [grads[i] for i in self.trained]
        turned = False
        if len(self.backwards) > 1 and all(grad is None for grad in grads[1:]):
            del grads[1:]
            turned = (1, True) in self.backwards and _is_turned(grads[0])
        backward = self.backwards[len(grads), turned]
        saved += grads
        backward.conform(saved, suspect=any(x is None or x.is_conj() for x in grads))
        return backward(saved)

    def _packed(self, outputs: Sequence[Tensor]) -> Any:
        return self._sequence(outputs) if self._sequence else outputs[0] if outputs else None


class _Backward(Program):
    """A gradient may come in any layout, and so may what a hook has offloaded and brought back."""

    def __init__(
        self, names: list[str], statements: list[Statement], trace: Trace, offsets: dict[str, int]
    ) -> None:
        super().__init__(names, statements, trace.scope.constants, trace.device)
        self._layouts = [trace.scope.layouts[name] for name in names]
        self._offsets = [offsets.get(name, 0) for name in names]
        self._placements = *(layout.strides for layout in self._layouts), *self._offsets

    def conform(self, buffers: list[Any], suspect: bool) -> None:
        """Lay each of `buffers` out as in the trace. None stands for zeros."""
        if suspect or placements(buffers) != self._placements:
            for i, (layout, offset) in enumerate(zip(self._layouts, self._offsets, strict=True)):
                x = _empty(layout, self.device).zero_() if buffers[i] is None else buffers[i]
                buffers[i] = _laid_out(x.resolve_conj(), layout, offset)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, count = plan.forward(list(tensors)), len(plan.outputs)
        # An empty last output, through which `_FirstDerivative` depends on all the inputs.
        ctx.plan, link = plan, ALLOCATORS["cpu"]((0,), (1,), torch.float32)
        ctx.save_for_backward(*results[count:], link)
        ctx.set_materialize_grads(False)
        if len(plan.trained) < count:
            ctx.mark_non_differentiable(*(results[i] for i in {*range(count)} - {*plan.trained}))
        return *results[:count], link

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *saved, link = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        if torch.is_grad_enabled():
            return None, *_FirstDerivative.apply(ctx.plan, saved, link, *grads)
        return None, *ctx.plan.differentiate(saved, grads)


# `Function.apply` first prepares each argument for torch.func, under which no plan runs.
_apply_node = super(torch.autograd.Function, _Node).apply


class _FirstDerivative(torch.autograd.Function):
    """Under `create_graph`, gradients that refuse a second derivative and do not give zero."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, saved: Any, link: Tensor, *grads: Any) -> tuple[Any, ...]:
        return tuple(plan.differentiate(saved, grads))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError('the kernels have no second derivative; pass backend="reference"')


@contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """The caller's hooks and autocast's cache must not see the dry run, which has one thread."""
    training = torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
        torch.autograd.set_multithreading_enabled(False),
        saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.autocast(device.type, *autocast, cache_enabled=False),
    ):
        yield


def _trace_backward(
    trace: Trace, outputs: list[Tensor], inputs: list[Tensor], turned: bool
) -> tuple[list[str], list[Statement]]:
    """The names of the outputs' gradients, and the statements that lead to the inputs'."""
    grads = [_turned_like(y) if turned else torch.empty_like(y) for y in outputs]
    names, trained = trace.given(grads), [x for x in inputs if x.requires_grad]
    with trace.taking() as statements, torch._C._DisableAutocast():
        # This is `torch.autograd.grad`, less a check that takes a second to import SymPy.
        found = torch.autograd.Variable._execution_engine.run_backward(
            tuple(outputs), tuple(grads), True, False, tuple(trained), True, False
        )
    results = iter(found)
    statements.append(trace.returning([next(results) if x.requires_grad else None for x in inputs]))
    return names, needed(statements)


def _turned_like(y: Tensor) -> Tensor:
    """With the last dimension outermost in memory: column-major, as a matrix."""
    return y.new_empty(y.shape[-1], *y.shape[:-1]).movedim(0, -1)


def _is_turned(grad: Tensor | None) -> bool:
    return grad is not None and grad.stride(-1) > 1 and grad.movedim(-1, 0).is_contiguous()


def _stand_in(x: Tensor) -> Tensor:
    """The memory of x, as a buffer that is apart from any other argument's, and from its graph."""
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    alias.set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
    return alias.requires_grad_(x.requires_grad)


def _empty(layout: Layout, device: torch.device, offset: int = 0) -> Tensor:
    """Starting `offset` bytes past a multiple of the alignment."""
    first = offset // layout.dtype.itemsize
    last = sum(max(n - 1, 0) * step for n, step in zip(layout.shape, layout.strides, strict=True))
    memory = torch.empty(first + last + 1, dtype=layout.dtype, device=device)
    return memory.as_strided(layout.shape, layout.strides, first)


def _laid_out(x: Tensor, layout: Layout, offset: int) -> Tensor:
    """x with these strides and this offset: a copy, unless only unused strides differ."""
    strides = zip(layout.shape, layout.strides, x.stride(), strict=True)
    if all(n == 1 or a == b for n, a, b in strides) and x.data_ptr() % ALIGNMENT == offset:
        return x.as_strided(layout.shape, layout.strides)
    copy = _empty(layout, x.device, offset)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)  # If it is expanded.
    copy[once] = x[once]
    return copy
