"""What every sequence mixer offers: a whole sequence at once, or the same in chunks."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Layer
from hyenakit.layers.checks import check_counts
from hyenakit.layers.context import ALIGNMENT, Context
from hyenakit.layers.documents import one_by_one
from hyenakit.layers.filters import Filter
from hyenakit.layers.padding import as_mask, as_segments, put_back, real_first, surely
from hyenakit.layers.planned import on_kernels, planned
from hyenakit.layers.state import State
from hyenakit.layers.streaming import Carry, Step, Streaming, dotted, takes
from hyenakit.ops.runtime.checks import PADDING, check_tensor
from hyenakit.ops.runtime.precision import output_dtype


class Mixer(Layer, Streaming):
    """A layer that mixes along the length. A subclass writes `mix`, in either of two forms.

    `mix(x)` is given whole documents of equal length, with no padding, and so gets masks and
    packing. `mix(x, context)` mixes only through its filters and hands each the `context`. It runs
    packed rows in one call, and streams too. Set `causal = False` if the mixer sees the future.
    """

    causal = True
    _alignment = ALIGNMENT
    _takes_context: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_mix" in vars(cls):  # Its name in version 0.1.
            cls.mix = vars(cls)["_mix"]  # type: ignore[method-assign]
        cls._takes_context = takes(cls.mix, "context")

    @planned
    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        carry: Carry | None = None,
    ) -> Tensor:
        """Mix (batch, length, d_model) along its length.

        `mask` is True or 1 at real positions. In `segments`, each run of equal values is a
        document and -1 is padding. Each is (batch, length), and the output at padding is zero.
        `carry` is how `advance` passes its state: a subclass or a wrapper only hands it on.
        """
        self._check_sequence(x)
        if carry is not None:
            return self._continue(x, mask, carry)
        segments = as_segments(mask, segments, x)
        if not self._takes_context:
            return one_by_one(self.mix, x, segments)
        return self._mix_aligned(x, segments, None)

    def mix(self, x: Tensor, context: Context) -> Tensor:
        """The layer's equation, from (batch, length, d_model) to the same shape."""
        raise NotImplementedError(f"{type(self).__name__} must define mix")

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state before the first position. Only a state that grows needs `max_length`."""
        self._check_streams()
        check_counts(batch=batch, minimum=0)
        if max_length is not None:
            check_counts(max_length=max_length)
        return State(
            {
                dotted(path, name): tensor
                for path, module in self.named_modules()
                if isinstance(module, Mixer | Filter)
                for name, tensor in module._empty_parts(batch, max_length).items()
            }
        )

    def advance(
        self, x: Tensor, state: State, *, mask: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Mix any number of new positions, and return the state after them.

        `state` may be overwritten. Where the (batch, length) `mask` is False or 0, the output is
        zero and the state does not move.
        """
        self._check_streams()
        return self._advance(x, state, mask=mask)

    def _continue(self, x: Tensor, mask: Tensor | None, carry: Carry) -> Tensor:
        real = None if mask is None else as_mask(mask, x)
        step = Step(self, carry.before, x.device, None if real is None else real.sum(1))
        y = self._mix_aligned(x if real is None else real_first(x, real), None, step)
        if step.unused and not self._own_advance:
            raise ValueError(
                f"{type(self).__name__}.mix left the state's {step.unused[0]} unused; "
                "it must hand context to each filter, and to the mix of each nested mixer"
            )
        carry.after = step.state()
        return y if real is None else put_back(y, real)

    def _mix_aligned(self, x: Tensor, segments: Tensor | None, step: Step | None) -> Tensor:
        """`mix`, with zeros at the padding, and on the kernels at a length that suits them."""
        length = x.shape[1]
        # Padding would multiply the work of a few positions, and one has kernels of its own.
        kernels = (step is None or not surely(length <= ALIGNMENT)) and on_kernels(self, x)
        rounds = kernels and not torch.compiler.is_exporting()
        extra, own = (-length % self._alignment, length) if rounds else (0, None)
        if segments is None and extra == 0:
            return self.mix(x, Context(None, step, own))
        backend, dtype = (
            (self.backends["padding"], output_dtype(x)) if kernels else ("reference", x.dtype)
        )
        # No real output depends on the padding, so its gradient is zero.
        x = ops.padding(x, segments, length + extra, dtype, clean_gradient=True, backend=backend)
        longer = None if segments is None else F.pad(segments, (0, extra), value=PADDING)
        y = self.mix(x, Context(longer, step, own))
        return ops.padding(y, segments, length, y.dtype, backend=backend)

    def _empty_parts(self, batch: int, max_length: int | None) -> dict[str, Tensor]:
        """The zeros that this module itself recalls in its first step, by name."""
        return {}

    def _check_sequence(self, x: Tensor) -> None:
        self._refuse_tracing()
        check_tensor("x", x, batch=None, length=None, d_model=self.d_model)

    def _check_streams(self) -> None:
        if not self.causal:
            raise ValueError(
                f"{type(self).__name__} with causal=False needs the whole sequence, "
                "so it has no init_state or advance; call it instead"
            )
        if not self._takes_context:
            raise TypeError(
                f"{type(self).__name__} has no init_state and advance, as its mix takes no context"
            )


def streams(mixer: Any) -> bool:
    """Whether any module has an `advance` that computes what its `forward` does."""
    mixer = getattr(mixer, "_orig_mod", mixer)  # torch.compile's wrapper.
    if isinstance(mixer, Mixer) and not mixer._own_advance:
        return mixer.causal and mixer._takes_context and mixer._through_call
    return hasattr(mixer, "advance")
