"""`modal_conv` on packed documents: its reference, and a first state on any backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.modal_conv import reference
from hyenakit.ops.runtime.packing.buckets import Buckets
from hyenakit.ops.runtime.packing.documents import first_and_last, moved_into

Result = tuple[Tensor, Tensor]


def modal_conv(
    buckets: Buckets,
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    **gates: Tensor,
) -> Result:
    results = [
        reference.modal_conv(log_poles=log_poles, residues=residues, skip=skip, **signals)
        for _, signals in buckets.gathered(u, **gates)
    ]
    outputs, states = zip(*results, strict=True)
    return buckets.joined(list(outputs)), buckets.of_last(torch.cat(states))


def with_state(run: Callable[..., Result]) -> Callable[..., Result]:
    """Extend a backend that takes `segments` or a state to both. The two responses add up."""

    def extended(
        u: Tensor, log_poles: Tensor, residues: Tensor, skip: Tensor | None, **options: Any
    ) -> Result:
        if "state" not in options or "segments" not in options or u.numel() == 0:
            return run(u, log_poles, residues, skip, **options)
        state = options.pop("state")
        y, final = run(u, log_poles, residues, skip, **options)
        response, _ = run(torch.zeros_like(u), log_poles, residues, state=state)
        first, last = first_and_last(options["segments"])
        # What is left of the state lasts until a second document.
        steps = (last.end - last.start)[:, 0]
        left = state * reference.decay_over(log_poles, residues, steps, u.shape[1])
        left = left.masked_fill((first.end != last.end)[..., None], 0)
        return y + moved_into(first, response, options.get("post_gate")), final + left

    return extended
