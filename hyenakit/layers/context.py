"""What a mixer's parts need to know of the call that they serve."""

from typing import NamedTuple

from torch import Tensor

from hyenakit.layers.streaming import Step


class Context(NamedTuple):
    """A whole pass may bring segments and `advance` brings a step; no call has both."""

    segments: Tensor | None = None
    step: Step | None = None
    length: int | None = None  # The input's own, if `forward` has padded it to a round one.


WHOLE = Context()
