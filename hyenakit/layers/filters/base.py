"""A filter of any kind, from its impulse response."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyenakit import ops
from hyenakit.layers.base import Device, OpCaller, Placement
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.documents import convolved
from hyenakit.layers.filters.history import History
from hyenakit.layers.padding import is_readable
from hyenakit.layers.registry import is_built_in
from hyenakit.layers.streaming import Step, check_room, read_runs, write_runs
from hyenakit.ops.runtime.checks import check_tensor
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.ops.runtime.operators import trained
from hyenakit.ops.runtime.precision import HALF_DTYPES, autocast_disabled, output_dtype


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
                u = self._continue(u if gate is None else u * gate, stage, step)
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
            for name, zeros in History.empty(batch, like, size)._asdict().items()
        }

    def _a_number_per_channel(self) -> Tensor:
        """On the device and in the dtype of the weights."""
        return self.impulse_response(1)[:, 0]

    def _continue(self, x: Tensor, stage: int, step: Step) -> Tensor:
        """Add the new inputs to those of the past, and give the outputs at their positions."""
        batch, channels, length = x.shape
        row, rows = (batch,), (batch, channels, None)
        shapes = zip(History._fields, (row, rows, row, rows, rows), strict=True)
        past = History(*(step.recall(self, f"{name}{stage}", *shape) for name, shape in shapes))
        seen, convolution = past.seen, partial(self._convolution, stage=stage)
        check_room(seen, length, past.inputs.shape[2])
        past = past._replace(inputs=write_runs(past.inputs, 2, seen, x))
        # On a GPU one shape serves every step, and so does one kernel and one CUDA graph.
        on_the_host = seen.is_cpu and is_readable(seen) and batch > 0
        if on_the_host and length == 1 and not trained(past.inputs, *self.parameters()):
            past = past.within_an_epoch(convolution, x.dtype)
            y = past.output()[..., None].to(output_dtype(x))
        else:
            inputs = past.inputs[..., : int(seen.max()) + length] if on_the_host else past.inputs
            y = read_runs(convolution(inputs)(inputs.to(x.dtype)), 2, seen, length)
        for name, kept in past._replace(seen=seen + step.real(length))._asdict().items():
            step.keep(self, f"{name}{stage}", kept)
        return y

    def _step_backend(self, kind: str, u: Tensor, *others: Tensor | None) -> str | None:
        """The backend of `<kind>_step`, if that op can stand in for `<kind>_conv` on these."""
        convolution, step = self.backends[f"{kind}_conv"], self.backends[f"{kind}_step"]
        if u.shape[2] != 1 or convolution not in (AUTO, "triton") or trained(u, *others):
            return None
        return convolution if step == AUTO else step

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
