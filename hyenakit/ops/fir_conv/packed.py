"""`fir_conv` on packed documents, through any backend that convolves whole rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from hyenakit.ops.documents import Documents


def fir_conv(
    run: Callable[..., Tensor],
    documents: Documents,
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    buckets = documents.buckets(u, pre_gate=pre_gate, post_gate=post_gate)
    y = documents.joined([run(k=k, skip=skip, bias=bias, **signals) for _, signals in buckets])
    if history is None:
        return y
    return y + documents.into_first(run(torch.zeros_like(u), k, history=history), post_gate)
