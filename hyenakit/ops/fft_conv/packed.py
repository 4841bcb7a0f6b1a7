"""`fft_conv` on packed documents, through any backend that convolves whole rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hyenakit.ops.documents import Documents


def fft_conv(
    run: Callable[..., Tensor],
    documents: Documents,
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
    for samples, signals in documents.buckets(u, pre_gate=pre_gate, post_gate=post_gate):
        mask = None if dropout_mask is None else dropout_mask[samples]
        outputs.append(run(k=k, skip=skip, dropout_mask=mask, **signals, **options))
    return documents.joined(outputs)
