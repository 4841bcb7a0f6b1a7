"""What a mixer's parts need to know of the call that they serve."""

from typing import NamedTuple

from torch import Tensor

from hyenakit.layers.streaming import Step

# A convolution's rows run along the length. Unless each starts on a multiple of this many
# positions, cuBLAS and the kernels load one number at a time, several times slower.
ALIGNMENT = 16


class Context(NamedTuple):
    """A whole pass may bring segments and `advance` brings a step; no call has both."""

    segments: Tensor | None = None
    step: Step | None = None
    length: int | None = None  # On the kernels, the input's own, which may have been padded.


WHOLE = Context()
