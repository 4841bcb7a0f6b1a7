"""`modal_conv` on packed documents, through any backend that convolves whole rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from hyenakit.ops.documents import Documents
from hyenakit.ops.modal_conv.reference import decay_over


def modal_conv(
    run: Callable[..., tuple[Tensor, Tensor]],
    documents: Documents,
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    buckets = documents.buckets(u, pre_gate=pre_gate, post_gate=post_gate)
    results = [run(log_poles=log_poles, residues=residues, skip=skip, **x) for _, x in buckets]
    y = documents.joined([y for y, _ in results])
    last, exists = documents.outermost(last=True)
    final = torch.cat([end for _, end in results])[last].masked_fill(~exists[:, None, None], 0)
    if state is None:
        return y, final

    # By linearity the given state adds its own response. It lasts until a second document.
    free, _ = run(torch.zeros_like(u), log_poles, residues, state=state)
    alone = ~exists | (documents.outermost(last=False)[0] == last)
    steps = (documents.ends - documents.starts)[last] * exists
    left = state * decay_over(log_poles, residues, steps, u.shape[1])
    return y + documents.into_first(free, post_gate), final + left.masked_fill(
        ~alone[:, None, None], 0
    )
