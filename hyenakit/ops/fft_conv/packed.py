"""The reference of `fft_conv` on packed documents."""

from typing import Any

from torch import Tensor

from hyenakit.ops.fft_conv import reference
from hyenakit.ops.runtime.packing.buckets import Buckets


def fft_conv(
    buckets: Buckets,
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    outputs = []
    for samples, signals in buckets.gathered(u, pre_gate=pre_gate, post_gate=post_gate):
        mask = None if dropout_mask is None else dropout_mask[samples]
        keywords: dict[str, Any] = options | signals
        outputs.append(reference.fft_conv(k=k, skip=skip, dropout_mask=mask, **keywords))
    return buckets.joined(outputs)
