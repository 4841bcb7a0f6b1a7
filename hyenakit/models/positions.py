"""Learned positions, for attention that has no rotary ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit.layers.state import State, placed
from hyenakit.layers.streaming import Carry, check_room
from hyenakit.ops.runtime.checks import PADDING


class LearnedPositions(nn.Module):
    """Adds to each of (batch, length, d_model) a vector for its place in its document."""

    def __init__(self, max_length: int, d_model: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.table = nn.Embedding(max_length, d_model)

    def forward(self, x: Tensor, segments: Tensor | None, carry: Carry | None = None) -> Tensor:
        if carry is not None:
            return self._continue(x, segments, carry)
        if x.shape[1] > self.max_length:
            raise ValueError(
                f"the input has {x.shape[1]} tokens, past learned_positions={self.max_length}"
            )
        places = torch.arange(x.shape[1], device=x.device)
        if segments is not None:
            starts = F.pad(segments[:, 1:] != segments[:, :-1], (1, 0))
            places = places - (places * starts).cummax(1).values
        return x + self.table(places)

    def init_state(self, batch: int) -> State:
        """How many real positions each row has had."""
        return State({"seen": self.table.weight.new_zeros(batch, dtype=torch.int64)})

    def _continue(self, x: Tensor, segments: Tensor | None, carry: Carry) -> Tensor:
        seen = placed(carry.before["seen"], x.device)
        check_room(seen, x.shape[1], self.max_length)
        real = seen.new_ones(x.shape[:2]) if segments is None else (segments != PADDING).long()
        carry.after = State({"seen": seen + real.sum(1)})
        return x + self.table(seen[:, None] + real.cumsum(1) - real)
