"""Every convolution, on every backend, behaves as training loops expect of a PyTorch op."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.ops.convolutions import (
    SIGNALS,
    assert_matches,
    channel_major,
    check,
    every_dtype,
    first_dtype,
    gradients,
    leaves,
    make,
    random_cotangents,
    run,
    triton_only,
)
from tests.support import DEVICE


@every_dtype
def test_backward_twice_gives_the_same_and_changes_nothing(op, backend):
    inputs = make(op, backend.dtype)
    copies = [x.clone() for x in inputs.values()]
    outputs = run(op, backend, inputs)
    cotangents = random_cotangents(outputs)
    copies += [x.clone() for x in (*outputs, *cotangents)]
    first, second = (gradients(inputs, outputs, cotangents, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close([*inputs.values(), *outputs, *cotangents], copies, rtol=0, atol=0)


@first_dtype
def test_gradients_accumulate_apart_in_a_single_channel(op, backend):
    inputs = make(op, backend.dtype, channels=1)
    outputs = run(op, backend, inputs)
    cotangents = random_cotangents(outputs)
    for _ in range(2):
        torch.autograd.backward(outputs, cotangents, retain_graph=True)
    halves = {name: x.grad / 2 for name, x in inputs.items()}
    assert_matches(op, inputs, outputs, cotangents, halves)


@triton_only
def test_the_kernels_refuse_forward_mode_and_torch_func(op, backend):
    inputs = make(op, backend.dtype)
    message = "triton: refuses: has no forward-mode derivative"
    with pytest.raises(ValueError, match=message):
        torch.func.grad(lambda u: run(op, backend, inputs | {"u": u})[0].sum())(inputs["u"])
    with forward_ad.dual_level(), pytest.raises(ValueError, match=message):
        run(op, backend, inputs | {"u": forward_ad.make_dual(inputs["u"], inputs["u"])})


TRAINED = {
    "u": {"u"},
    "pre_gate": {"pre_gate"},
    "post_gate": {"post_gate"},
    "filter": {"k", "log_poles"},
    "skip": {"skip"},
}


@first_dtype
@pytest.mark.parametrize("trained", TRAINED)
def test_one_input_needs_a_gradient(op, backend, trained):
    inputs = make(op, backend.dtype)
    inputs = {name: x.requires_grad_(name in TRAINED[trained]) for name, x in inputs.items()}
    _, grads = check(op, backend, inputs)
    assert len(grads) == 1


@every_dtype
def test_the_output_may_be_changed_in_place(op, backend):
    inputs = make(op, backend.dtype)
    y, *state = run(op, backend, inputs)
    assert_matches(op, inputs, (y.neg_().neg_(), *state))


@every_dtype
def test_checkpointing(op, backend):
    inputs = make(op, backend.dtype)
    assert_matches(op, inputs, checkpoint(run, op, backend, inputs, use_reentrant=False))


@every_dtype
@pytest.mark.parametrize("recompute", [False, True], ids=["plain", "checkpointed"])
def test_autocast_with_mixed_dtypes(op, backend, recompute):
    half = torch.bfloat16 if backend.dtype == torch.float32 else backend.dtype
    inputs = make(op, half)
    inputs |= leaves({name: inputs[name].float() for name in ("u", "post_gate")})
    with torch.autocast(DEVICE, half):
        if recompute:
            outputs = checkpoint(run, op, backend, inputs, use_reentrant=False)
        else:
            outputs = run(op, backend, inputs)
    assert outputs[0].dtype == half
    assert_matches(op, inputs, outputs)


@first_dtype
def test_inference_mode_then_training(op, backend):
    inputs = make(op, backend.dtype)
    with torch.inference_mode():
        outputs = run(op, backend, inputs)
    assert_matches(op, {name: x.detach() for name, x in inputs.items()}, outputs)
    check(op, backend, inputs)


@triton_only
def test_channel_major_inputs_give_channel_major_outputs_and_gradients(op, backend):
    inputs = make(op, backend.dtype, length=128)
    inputs |= leaves({name: channel_major(inputs[name]) for name in SIGNALS})
    outputs, grads = check(op, backend, inputs)
    for x in (outputs[0], *(grads[name] for name in SIGNALS)):
        assert x.stride() == inputs["u"].stride()
