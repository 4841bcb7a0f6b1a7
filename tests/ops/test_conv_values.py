"""Every convolution, on every backend, equals the oracle whatever the shapes and values."""

import pytest
import torch

from tests.ops.convolutions import (
    GPU,
    LENGTH,
    SIGNALS,
    Backend,
    assert_matches,
    channel_major,
    check,
    every_dtype,
    exact_output,
    first_dtype,
    gradients,
    last_dtype,
    leaves,
    make,
    on_gpu,
    random_cotangents,
    run,
)
from tests.support import TOLERANCE, relative_error


@every_dtype
def test_with_skip_and_gates(op, backend):
    outputs, _ = check(op, backend, make(op, backend.dtype))
    assert outputs[0].dtype == backend.dtype


@first_dtype
def test_with_no_options(op, backend):
    check(op, backend, make(op, backend.dtype, bare=True))


@first_dtype
@pytest.mark.parametrize("absent", [["pre_gate"], ["post_gate", "skip"]], ids="-".join)
def test_with_one_gate(op, backend, absent):
    inputs = make(op, backend.dtype)
    check(op, backend, {name: x for name, x in inputs.items() if name not in absent})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_reference_takes_any_dtype(op, dtype):
    inputs = make(op, dtype)
    if dtype == torch.float64:
        inputs = leaves({n: x.to(torch.promote_types(x.dtype, dtype)) for n, x in inputs.items()})
    outputs = run(op, Backend("reference", dtype), inputs)
    assert outputs[0].dtype == dtype
    assert_matches(op, inputs, outputs, tolerance=TOLERANCE.get(dtype, 1e-12))


@first_dtype
def test_parameters_in_the_dtype_of_the_input(op, backend):
    inputs = make(op, backend.dtype)
    inputs |= leaves(
        {n: inputs[n].to(backend.dtype) for n in inputs.keys() & {"k", "skip", "bias"}}
    )
    check(op, backend, inputs)


@last_dtype
@pytest.mark.parametrize(
    ("batch", "channels", "length"),
    [(3, 3, 1), (3, 3, 2), (1, 3, 197), (1, 2, 14_113), on_gpu(3, 111, 197)],
)
def test_ragged_shapes(op, backend, batch, channels, length):
    check(op, backend, make(op, backend.dtype, batch, channels, length))


@first_dtype
@pytest.mark.parametrize(("batch", "length"), [(0, LENGTH), (2, 0), (0, 0)])
def test_empty_input(op, backend, batch, length):
    check(op, backend, make(op, backend.dtype, batch, length=length))


@every_dtype
@pytest.mark.parametrize("rows", [1, 2])
def test_a_filter_shared_by_a_group(op, backend, rows):
    check(op, backend, make(op, backend.dtype, channels=12 if GPU else 2 * rows, rows=rows))


def _offset(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _amid_nans(x):
    """A slice of a larger tensor, where any read outside the slice shows."""
    margins = [16, 16] + [1, 1] * (x.ndim - 1)
    padded = torch.nn.functional.pad(x, margins, value=torch.nan)
    return padded[(slice(1, -1),) * (x.ndim - 1) + (slice(16, -16),)]


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: torch.stack([x, -x], -1)[..., 0],
    "sliced": _amid_nans,
    "expanded": lambda x: x[:1].expand_as(x),
    "odd offset": _offset,
}


@first_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs_and_output_gradients(op, backend, layout):
    inputs = leaves({name: LAYOUTS[layout](x) for name, x in make(op, backend.dtype).items()})
    outputs = run(op, backend, inputs)
    assert_matches(op, inputs, outputs, [LAYOUTS[layout](g) for g in random_cotangents(outputs)])


@every_dtype
def test_each_signal_has_its_own_strides(op, backend):
    inputs = make(op, backend.dtype)
    inputs |= leaves({"u": channel_major(inputs["u"]), "pre_gate": _amid_nans(inputs["pre_gate"])})
    outputs = run(op, backend, inputs)
    assert_matches(op, inputs, outputs, [g.new_ones(()).expand(g.shape) for g in outputs])


@every_dtype
def test_an_impulse_at_the_end_does_not_wrap_around(op, backend):
    inputs = make(op, backend.dtype)
    quiet = {
        name: torch.zeros_like(inputs[name]) for name in inputs.keys() & {"u", "state", "bias"}
    }
    quiet["u"][..., -1] = 1
    inputs |= quiet | {gate: torch.ones_like(quiet["u"]) for gate in SIGNALS[1:]}
    y = run(op, backend, inputs)[0]
    # Nearly all of the response is cut off, so errors are measured against the whole of it.
    whole = exact_output(op, inputs | {"u": inputs["u"].flip(-1)})
    assert (y - exact_output(op, inputs)).norm() <= TOLERANCE[y.dtype] * whole.norm()


def _extremes(dtype):
    return (1e-3, 3e2) if dtype == torch.float16 else (1e-8, 1e4)


def _scaled(inputs, names, factor):
    return inputs | leaves({name: inputs[name] * factor for name in names if name in inputs})


@every_dtype
@pytest.mark.parametrize("sizes", ["small input", "small gradient", "both small", "both large"])
def test_extreme_magnitudes(op, backend, sizes):
    small, large = _extremes(backend.dtype)
    share = 0.5 if backend.dtype == torch.float16 else 1  # Their product must fit in the dtype.
    of_input, of_gradient = {
        "small input": (small, large),
        "small gradient": (large, small),
        "both small": (small**share, small**share),
        "both large": (large**share, large**share),
    }[sizes]
    inputs = _scaled(make(op, backend.dtype), ["u", "state", "bias"], of_input)
    outputs = run(op, backend, inputs)
    assert_matches(op, inputs, outputs, [g * of_gradient for g in random_cotangents(outputs)])


@every_dtype
def test_a_filter_below_the_range_of_float16(op, backend):
    inputs = _scaled(make(op, backend.dtype), ["k", "residues", "skip"], 1e-6)
    inputs = _scaled(_scaled(inputs, ["u", "state"], 1e3), ["bias"], 1e-3)
    y, *state = run(op, backend, inputs)
    cotangents = [torch.randn_like(y) * 1e3, *(torch.randn_like(s) * 1e-3 for s in state)]
    assert_matches(op, inputs, (y, *state), cotangents)


@every_dtype
def test_a_constant_input(op, backend):
    inputs = make(op, backend.dtype)
    check(op, backend, inputs | leaves({name: torch.ones_like(inputs["u"]) for name in SIGNALS}))


@every_dtype
def test_rows_of_zeros(op, backend):
    inputs = make(op, backend.dtype)
    with torch.no_grad():
        inputs["u"][0, 0] = inputs["post_gate"][1, 0] = 0
        for name in inputs.keys() & {"k", "residues", "skip"}:
            inputs[name][-1] = 0
    check(op, backend, inputs)


@every_dtype
@pytest.mark.parametrize("value", [1e4, torch.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in the interpreter.
def test_one_sample_does_not_disturb_the_others(op, backend, value):
    inputs = make(op, backend.dtype, batch=3)
    outputs = run(op, backend, inputs)
    cotangents = random_cotangents(outputs)
    grads = gradients(inputs, outputs, cotangents)
    with torch.no_grad():
        for x in (inputs["u"], cotangents[0]):
            x[1, :, [0, LENGTH - 1]] = value
    disturbed = run(op, backend, inputs)
    disturbed_grads = gradients(inputs, disturbed, cotangents)
    assert not relative_error(disturbed[0][1], outputs[0][1]) < 1
    pairs = [*zip(outputs, disturbed, strict=True)]
    pairs += [(grads[name], disturbed_grads[name]) for name in grads.keys() & {*SIGNALS, "state"}]
    for before, after in pairs:
        assert torch.equal(before[::2], after[::2])


@every_dtype
@pytest.mark.parametrize("op", ["modal_conv", "fir_conv"])
def test_a_huge_late_value_leaves_earlier_outputs_identical(op, backend):
    inputs, late = make(op, backend.dtype), 100
    with torch.no_grad():
        inputs["pre_gate"][..., late] = inputs["post_gate"][..., late:] = 1
    before = run(op, backend, inputs)[0]
    with torch.no_grad():
        inputs["u"][..., late] = 1e4 if backend.dtype == torch.float16 else 1e10
    after = run(op, backend, inputs)[0]
    assert torch.equal(after[..., :late], before[..., :late])
    assert relative_error(after, before) > 10
