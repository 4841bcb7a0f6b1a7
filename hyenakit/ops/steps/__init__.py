"""`fir_conv` and `modal_conv` for one new position. Layers decode with these; they are not public.

Signals are (batch, channels, 1). Each op returns the output and the state after this position,
which may be the old one, overwritten. Samples whose entry in `counts` is 0 keep their state.
"""

from typing import Any

from torch import Tensor

from hyenakit.ops.runtime.checks import check_device
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.precision import output_dtype
from hyenakit.ops.steps import reference, triton_backend


def fir_step(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    history: Tensor,
    counts: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    options = {"bias": bias, "pre_gate": pre_gate, "post_gate": post_gate, "counts": counts}
    return _FIR_STEP(backend, u, k, skip, history=history, **options)


def modal_step(
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    state: Tensor,
    counts: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The state is held `as_reals`: Inductor cannot compile an overwrite of a complex tensor."""
    options = {"pre_gate": pre_gate, "post_gate": post_gate, "counts": counts}
    return _MODAL_STEP(backend, u, log_poles, residues, skip, state=state, **options)


def _prepare(u: Tensor, *weights: Tensor | None, **options: Any) -> Arguments:
    state = options.pop("state" if "state" in options else "history")
    check_device("state", state, u)
    check_device("the filter", weights[0], u)
    return (u, state, *weights), options | {"dtype": output_dtype(u)}


_FIR_STEP = Op(
    fir_step,
    _prepare,
    triton=Backend(triton_backend.fir_step, triton_backend.refuses),
    reference=Backend(reference.fir_step),
)
_MODAL_STEP = Op(
    modal_step,
    _prepare,
    triton=Backend(triton_backend.modal_step, triton_backend.refuses),
    reference=Backend(reference.modal_step),
)
