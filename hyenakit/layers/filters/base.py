"""A filter of any kind, from its impulse response."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Device, OpCaller, Placement
from hyenakit.layers.context import ALIGNMENT, WHOLE, Context
from hyenakit.layers.documents import convolved
from hyenakit.layers.filters import history
from hyenakit.layers.registry import is_built_in
from hyenakit.layers.streaming import Step, check_room, read_runs, write_runs
from hyenakit.ops.runtime.checks import check_tensor
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.ops.runtime.operators import trained
from hyenakit.ops.runtime.precision import HALF_DTYPES, autocast_disabled
from hyenakit.ops.steps.operands import Epoch


class Filter(OpCaller):
    """A module that holds a filter's parameters and convolves with it.

    A subclass writes `impulse_response`, and gets `fft_conv`, padding, packing and streaming. It
    may have a (channels,) parameter `skip`, which adds `skip * u`, and may set `max_length`.

    Its parameters are spared weight decay. They stay float32 when the model around them is cast
    to half precision: the rounding error of a pole or a frequency is multiplied by the lag.
    """

    causal = True
    max_length: int | None = None
    stages = 1  # Convolutions in a row, each after a gate of its own.
    _stays_float32 = True
    _state_name = "inputs0"  # What the first of its `_operands` is kept under.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base = next(filter(is_built_in, cls.__mro__))
        if base not in (cls, Filter) and "impulse_response" in vars(cls):
            raise TypeError(
                f"{base.__name__} convolves without its impulse_response, so that of "
                f"{cls.__name__} would be ignored; subclass Filter instead"
            )

    def impulse_response(self, length: int) -> Tensor:
        """The (channels, length) weights of lags 0 to `length - 1`, less any `skip`.

        The weight of a lag must not depend on `length`. It is computed outside autocast.
        """
        raise NotImplementedError(f"{type(self).__name__} must define impulse_response")

    def forward(
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        *later_gates: Tensor,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        """`post_gate * conv(pre_gate * u)`, of (batch, channels, length) signals.

        `context` is what a mixer's `mix` was given. A filter of several stages takes a gate each.
        """
        self._refuse_tracing()
        (segments, step, length), gates = context, (pre_gate, *later_gates)
        if len(gates) != self.stages:
            raise ValueError(f"a filter of {self.stages} stages takes as many gates before them")
        if step is not None:
            for stage, gate in enumerate(gates):
                u = self._continue(u if gate is None else u * gate, stage, step, length)
            return u if post_gate is None else u * post_gate
        length = u.shape[2] if length is None else length
        if self.max_length is not None and length > self.max_length:
            raise ValueError(f"length must be at most max_length={self.max_length}, got {length}")
        for stage, gate in enumerate(gates):
            if gate is not None and not self.causal and segments is None and length < u.shape[2]:
                gate[..., length:].zero_()  # The future must not hold the padding.
            last = post_gate if stage == self.stages - 1 else None
            u = convolved(self._convolution(u, stage), u, gate, last, segments)
        return u

    def no_weight_decay(self) -> list[str]:
        """The names of the parameters that `param_groups` spares: all of them."""
        return [name for name, _ in self.named_parameters()]

    def _convolution(self, u: Tensor, stage: int) -> partial[Tensor]:
        """An op with this stage's weights, for inputs as long as u."""
        length = max(u.shape[2], 1)
        with autocast_disabled(u.device):
            k = self.impulse_response(length)
        check_tensor("impulse_response(length)", k, channels=u.shape[1], length=length)
        skip = getattr(self, "skip", None)
        return partial(ops.fft_conv, k=k, skip=skip, backend=self.backends["fft_conv"])

    def _empty_parts(self, batch: int, max_length: int | None) -> dict[str, Tensor]:
        """The zeros that the first step recalls, by name: room for every input of each stage."""
        limit = self.max_length
        if (size := max_length or limit) is None:
            raise ValueError(f"max_length is required: {type(self).__name__} keeps every input")
        if limit is not None and size > limit:
            raise ValueError(f"max_length must be at most the layer's {limit}, got {max_length}")
        like = self._a_number_per_channel()
        return {
            f"{name}{stage}": zeros
            for stage in range(self.stages)
            for name, zeros in history.empty_history(batch, like, size)._asdict().items()
        }

    def _a_number_per_channel(self) -> Tensor:
        """On the device and in the dtype of the weights."""
        return self.impulse_response(1)[:, 0]

    def _continue(self, x: Tensor, stage: int, step: Step, own: int | None) -> Tensor:
        """Add the new inputs to those of the past, and give the outputs at their positions.

        `own` is the `length` of the context.
        """
        padded, x = x.shape[2], x[..., :own]
        length, past = x.shape[2], self._recall(x, step, stage)
        if (
            length == 1
            and self._has_operands(x)
            and not trained(x, past.inputs, *self.parameters())
        ):
            past = self._in_an_epoch(past, x, stage)
            y, inputs = ops.filter_step(x, past, backend=self.backends["filter_step"])
            past = past._replace(inputs=inputs)
        else:
            past = past._replace(inputs=write_runs(past.inputs, 2, past.seen, x))
            inputs = history.filled(past, length).to(x.dtype)
            if own is not None and (extra := -inputs.shape[2] % ALIGNMENT):
                inputs = F.pad(inputs, (0, extra))
            y = read_runs(self._convolution(inputs, stage)(inputs), 2, past.seen, padded)
        self._keep(past, length, step, stage)
        return y

    def _has_operands(self, u: Tensor) -> bool:
        """Whether the ops of one position can stand in for its convolution."""
        return history.epochs_serve(u)

    def _operands(self, u: Tensor, step: Step) -> Any:
        """What those ops take of it, for an input like u. The caller keeps the state they give."""
        past = self._in_an_epoch(self._recall(u, step, 0), u, 0)
        self._keep(past, 1, step, 0)
        return past

    def _recall(self, u: Tensor, step: Step, stage: int) -> Epoch:
        row, rows = u.shape[:1], (*u.shape[:2], None)
        shapes = zip(Epoch._fields, (rows, row, row, rows, rows), strict=True)
        past = Epoch(*(step.recall(self, f"{name}{stage}", *shape) for name, shape in shapes))
        check_room(past.seen, u.shape[2], past.inputs.shape[2])
        return past

    def _in_an_epoch(self, past: Epoch, u: Tensor, stage: int) -> Epoch:
        return history.within_an_epoch(past, partial(self._convolution, stage=stage), u.dtype)

    def _keep(self, past: Epoch, length: int, step: Step, stage: int) -> None:
        for name, kept in past._replace(seen=past.seen + step.real(length))._asdict().items():
            step.keep(self, f"{name}{stage}", kept)

    def _stepped(
        self, op: str, u: Tensor, operands: Any, step: Step, **gates: Any
    ) -> Tensor | None:
        """The output of `filter_step`, if that can stand in for the convolution `op` here."""
        convolution, backend = self.backends[op], self.backends["filter_step"]
        able = u.shape[2] == 1 and convolution in (AUTO, "triton") and self._has_operands(u)
        if not able or trained(u, *operands, *gates.values()):
            return None
        backend = convolution if backend == AUTO else backend
        y, state = ops.filter_step(u, operands, **gates, counts=step.counts, backend=backend)
        step.keep(self, self._state_name, state)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Intercept `to`, `half`, `bfloat16` and their kin, which all pass through here."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device, torch.float32) if result.dtype in HALF_DTYPES else result
            )

        return super()._apply(convert if self._stays_float32 else fn, recurse)


def at_least_float32(device: Device, dtype: torch.dtype | None) -> Placement:
    dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
    return Placement(device=device, dtype=dtype)
