"""`fir_conv` on packed documents: its reference, and a history on any backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.fir_conv import reference
from hyenakit.ops.runtime.packing.buckets import Buckets
from hyenakit.ops.runtime.packing.documents import first_and_last, moved_into


def fir_conv(
    buckets: Buckets,
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    bias: Tensor | None = None,
    **gates: Tensor,
) -> Tensor:
    gathered = buckets.gathered(u, **gates)
    return buckets.joined([reference.fir_conv(k=k, skip=skip, bias=bias, **x) for _, x in gathered])


def with_history(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extend a backend that takes `segments` or a history to both. The two responses add up."""

    def extended(u: Tensor, k: Tensor, skip: Tensor | None, **options: Any) -> Tensor:
        if "history" not in options or "segments" not in options or u.numel() == 0:
            return run(u, k, skip, **options)
        response = run(torch.zeros_like(u), k, history=options.pop("history"))
        first, _ = first_and_last(options["segments"])
        return run(u, k, skip, **options) + moved_into(first, response, options.get("post_gate"))

    return extended
