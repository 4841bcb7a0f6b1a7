"""The kernels of one position, held to the float64 oracle of the whole sequence."""

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.runtime.precision import as_reals
from hyenakit.ops.runtime.usage import record_backends
from tests.ops.convolutions import GPU, SIGNALS, exact_output, make, on_gpu, randn
from tests.support import DEVICE, TOLERANCE, relative_error

pytest.importorskip("triton")

STATE = {"fir_conv": "history", "modal_conv": "state"}
OPTIONAL = {"fir_conv": ["skip", "bias", *SIGNALS[1:]], "modal_conv": ["skip", *SIGNALS[1:]]}
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]
FILTERS = [
    *(("fir_conv", {"taps": taps}) for taps in (1, 3, 64, 130)),
    *(("modal_conv", {"modes": modes}) for modes in (1, 3, 32)),
    ("modal_conv", {"modes": 17, "real": True}),
]
every_op = pytest.mark.parametrize("op", STATE)


def problem(op, dtype, batch=3, length=3, **sizes):
    inputs = {n: x.detach() for n, x in make(op, dtype, batch, 2, length, **sizes).items()}
    if op == "fir_conv":
        inputs["history"] = randn(batch, 2, inputs["k"].shape[1] - 1)
    return inputs


@pytest.fixture(params=["triton", "reference"])
def backend(request):
    return request.param


def step(op, backend, inputs, t, counts=None):
    """The output at position t. The state in `inputs` moves on."""
    here = {name: x[..., t : t + 1] if name in SIGNALS else x for name, x in inputs.items()}
    here[STATE[op]] = as_reals(here[STATE[op]])
    name = op.replace("conv", "step")
    with record_backends() as used:
        y, state = getattr(ops, name)(**here, counts=counts, backend=backend)
    assert used == {name: {backend}}
    if backend == "triton":
        assert state.data_ptr() == inputs[STATE[op]].data_ptr()
    else:
        here[STATE[op]].copy_(state)
    return y, state


def assert_steps_match(op, backend, inputs):
    want, length = exact_output(op, inputs), inputs["u"].shape[2]
    y = torch.cat([step(op, backend, inputs, t)[0] for t in range(length)], 2)
    assert y.dtype == inputs["u"].dtype
    assert relative_error(y, want) < TOLERANCE[y.dtype]


@pytest.mark.parametrize(("op", "sizes"), FILTERS, ids=str)
def test_steps_equal_the_whole(op, backend, sizes):
    assert_steps_match(op, backend, problem(op, torch.float32, **sizes))


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_shared_filter_and_more_samples_than_a_tile(op, backend, dtype):
    assert_steps_match(op, backend, problem(op, dtype, batch=35, rows=1))


@every_op
def test_without_gates_skip_or_bias(op, backend):
    inputs = problem(op, torch.float16)
    assert_steps_match(
        op, backend, {name: x for name, x in inputs.items() if name not in OPTIONAL[op]}
    )


@every_op
def test_a_sample_of_padding_keeps_its_state(op, backend):
    inputs = problem(op, torch.float32)
    before = as_reals(inputs[STATE[op]]).clone()
    _, moved = step(op, backend, inputs | {STATE[op]: before.clone()}, 0)
    _, after = step(op, backend, inputs, 0, torch.tensor([1, 0, 1], device=DEVICE))
    assert torch.equal(after[1], before[1])
    assert torch.equal(after[::2], moved[::2])
    assert not torch.equal(moved[1], before[1])


# With its poles rounded to float32, the state is off by about 1e-6 and 1e-3 at these lengths.
@pytest.mark.parametrize(("length", "limit"), [(100, 5e-7), on_gpu(100_000, 1e-4)])
def test_poles_on_the_unit_circle_do_not_drift(length, limit):
    log_poles = torch.tensor([[0.001j, 0.3j, 3.1j, -1e-6 + 1j, -torch.inf]], device=DEVICE)
    x, state = randn(length, 1, 1, 1), torch.zeros_like(log_poles)[None]
    inputs = {"log_poles": log_poles, "residues": torch.ones_like(log_poles), "state": state}
    for u in x:
        step("modal_conv", "triton", inputs | {"u": u}, 0)
    lags = torch.arange(length - 1, -1, -1, device=DEVICE)[:, None]
    lasting = ((log_poles[:, :4].cdouble() * lags).exp() * x[:, 0, 0]).sum(0)
    assert relative_error(state[0, 0, :4], lasting) < limit
    assert state[0, 0, 4] == x[-1]


@every_op
def test_the_operators_declare_what_they_overwrite(op):
    inputs = problem(op, torch.float32, length=1)
    inputs = {name: as_reals(x).clone() for name, x in inputs.items()}
    operator, weights = torch.ops.hyenakit.fir_step, ["k", "skip", "bias"]
    if op == "modal_conv":
        operator, weights = torch.ops.hyenakit.modal_step, ["log_poles", "residues", "skip"]
    arguments = torch.zeros_like(inputs["u"]), inputs[STATE[op]], inputs["u"], None
    arguments += tuple(inputs[name] for name in SIGNALS[1:] + weights)
    torch.library.opcheck(operator, arguments, {"is_complex": True} if op == "modal_conv" else {})
