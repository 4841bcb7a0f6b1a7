"""What every sequence mixer offers: a whole sequence at once, or the same in chunks."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Layer
from hyenakit.layers.checks import check_counts
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.padding import as_mask, as_segments, put_back, real_first
from hyenakit.layers.planned import on_kernels, planned
from hyenakit.layers.streaming import State, Step
from hyenakit.ops.runtime.checks import PADDING, check_tensor
from hyenakit.ops.runtime.precision import output_dtype


class Mixer(Layer):
    """A layer that mixes along the length. Subclasses write `_mix` and `_empty_state`."""

    causal = True
    # A convolution's rows run along the length. Unless each starts on a multiple of this many
    # positions, cuBLAS and the kernels load one number at a time, several times slower.
    _alignment = 16

    @planned
    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """Mix (batch, length, d_model) along its length.

        `mask` is True or 1 at real positions. In `segments`, each run of equal values is a
        document and -1 is padding. Each is (batch, length), and the output at padding is zero.
        """
        self._check_sequence(x)
        segments, length, kernels = as_segments(mask, segments, x), x.shape[1], on_kernels(self, x)
        extra = -length % self._alignment if kernels and not torch.compiler.is_exporting() else 0
        if segments is None and extra == 0:
            return self._mix(x, WHOLE)
        backend, dtype = (
            (self.backends["padding"], output_dtype(x)) if kernels else ("reference", x.dtype)
        )
        # No real output depends on the padding, so its gradient is zero.
        x = ops.padding(x, segments, length + extra, dtype, clean_gradient=True, backend=backend)
        longer = None if segments is None else F.pad(segments, (0, extra), value=PADDING)
        y = self._mix(x, Context(longer, length=length))
        return ops.padding(y, segments, length, y.dtype, backend=backend)

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state before the first position. Only a state that grows needs `max_length`."""
        self._check_causal()
        check_counts(batch=batch, minimum=0)
        if max_length is not None:
            check_counts(max_length=max_length)
        return State(self._empty_state(batch, max_length))

    def advance(
        self, x: Tensor, state: State, *, mask: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Mix any number of new positions, and return the state after them.

        `state` may be overwritten. Where the (batch, length) `mask` is False or 0, the output is
        zero and the state does not move.
        """
        self._check_causal()
        self._check_sequence(x)
        if mask is None:
            step = Step(state)
            return self._mix(x, Context(step=step)), State(step.kept)
        mask = as_mask(mask, x)
        step = Step(state, mask.sum(1))
        y = self._mix(real_first(x, mask), Context(step=step))
        return put_back(y, mask), State(step.kept)

    def _mix(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def _empty_state(self, batch: int, max_length: int | None) -> list[Tensor]:
        """The tensors that `_mix` recalls, in that order."""
        raise NotImplementedError

    def _check_sequence(self, x: Tensor) -> None:
        check_tensor("x", x, batch=None, length=None, d_model=self.d_model)

    def _check_causal(self) -> None:
        if not self.causal:
            raise ValueError(
                f"{type(self).__name__} with causal=False needs the whole sequence, "
                "so it has no init_state or advance; call it instead"
            )
