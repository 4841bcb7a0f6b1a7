"""The kernel of `padding`: a copy of (ROWS, COLUMNS) tiles that reads only real positions.

Memory bounds it. PyTorch's own strided copies move one element at a time, at half the speed.
"""

import triton
import triton.language as tl

from hyenakit.ops.runtime import checks

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)
_PADDING = tl.constexpr(checks.PADDING)


@triton.jit(do_not_specialize=["rows", "length", "shared"])
def copy_real(
    x: tl.tensor,
    segments: tl.tensor | None,
    y: tl.tensor,
    sample_stride: int,
    rows: int,
    length: int,
    shared: int,
    features: int,
) -> None:
    """y is (rows, features), in samples of `length` whose first `shared` positions come from x."""
    across = tl.cdiv(features, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sample, position = row // length, row % length
    real = (row < rows) & (position < shared)
    if segments is not None:
        real &= tl.load(segments + sample * shared + position, mask=real) != _PADDING
    source = x + (sample * sample_stride + position * features)[:, None] + column
    values = tl.load(source, mask=real[:, None] & (column < features), other=0.0)
    inside = (row < rows)[:, None] & (column < features)
    tl.store(y + row[:, None] * features + column, values, mask=inside)
