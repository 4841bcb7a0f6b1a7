"""How a call finds its backend, and what a user is told when there is none."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.dispatch import OPS, Backend, bind
from hyenakit.ops.runtime.usage import record_backends
from tests.ops.convolutions import GPU, as_tuple, assert_matches, make, triton_only
from tests.support import DEVICE, ROOT


@pytest.fixture(autouse=True)
def _forget_registered_backends(monkeypatch):
    for op in OPS.values():
        monkeypatch.setattr(op, "backends", dict(op.backends))


@pytest.fixture
def inputs():
    return make("fir_conv", torch.float32, bare=True)


def doubled(u, k, skip):
    return 2 * u


def must_not_run(*args, **kwargs):
    pytest.fail("a backend ran")


def auto_runs_on(op, inputs):
    """The backend that "auto" takes, once `explain` has agreed and its result is right."""
    with record_backends() as used:
        outputs = as_tuple(getattr(ops, op)(**inputs))
    assert_matches(op, inputs, outputs)
    [name] = used[op]
    assert ops.explain(op, **inputs).chosen == name
    return name


def test_auto_keeps_float32_on_the_reference(op):
    assert auto_runs_on(op, make(op, torch.float32)) == "reference"


@triton_only
def test_auto_takes_the_kernels_on_a_gpu_and_never_the_interpreter(op, backend):
    inputs = make(op, backend.dtype)
    assert ops.explain(op, **inputs).verdicts["triton"] is None
    assert auto_runs_on(op, inputs) == ("triton" if GPU else "reference")


@pytest.mark.parametrize(
    ("op", "sizes"), [("fir_conv", {"taps": 257}), ("modal_conv", {"modes": 65})], ids=str
)
def test_auto_takes_the_reference_past_the_limits_of_the_kernels(op, sizes):
    assert auto_runs_on(op, make(op, torch.float16, **sizes)) == "reference"


@pytest.mark.parametrize(("channels", "chosen"), [(2, "reference"), (4, "quick")])
def test_auto_passes_over_a_backend_where_it_is_slower(monkeypatch, channels, chosen):
    op = OPS["fir_conv"]
    op.backends["quick"] = Backend(doubled, slower=lambda u, *_: u.shape[1] < 3)
    monkeypatch.setattr(op, "built_in", ("quick", "reference"))
    inputs = make("fir_conv", torch.float32, 1, channels, bare=True)
    assert ops.explain("fir_conv", **inputs).chosen == chosen
    assert ops.explain("fir_conv", **inputs, backend="quick").chosen == "quick"


def test_the_meta_device_gives_shapes(op):
    inputs = {name: x.to("meta") for name, x in make(op, torch.bfloat16).items()}
    y = as_tuple(getattr(ops, op)(**inputs))[0]
    assert (y.shape, y.dtype, y.device.type) == (inputs["u"].shape, torch.bfloat16, "meta")


@triton_only
def test_explain_gives_every_verdict_and_runs_nothing(backend, inputs):
    OPS["fir_conv"].backends["reference"] = Backend(must_not_run)
    explanation = ops.explain(ops.fir_conv, inputs["u"], inputs["k"])
    assert explanation == ops.explain("fir_conv", **inputs)
    assert str(explanation).splitlines() == [
        "fir_conv runs on reference",
        "  triton: refuses: needs bfloat16 or float16 input",
        "  reference: accepts",
    ]


@triton_only
def test_explain_follows_a_named_backend_and_autocast(backend, inputs):
    assert ops.explain("fir_conv", **inputs, backend="triton").chosen is None
    with torch.autocast(DEVICE, backend.dtype):
        assert ops.explain("fir_conv", **inputs, backend="triton").chosen == "triton"


def test_explain_rejects_what_the_op_would(inputs):
    with pytest.raises(ValueError, match=r"^u must"):
        ops.explain("fir_conv", inputs["u"][0], inputs["k"])
    with pytest.raises(TypeError, match="pregate"):
        ops.explain("fir_conv", **inputs, pregate=inputs["u"])
    with pytest.raises(ValueError, match=r"unknown op 'fir'; choose from .*fir_conv"):
        ops.explain("fir", **inputs)


def test_a_named_backend_raises_with_every_reason(inputs):
    ops.register_backend("fir_conv", "picky", must_not_run, lambda *_: "needs a full moon")
    with record_backends() as used, pytest.raises(ValueError, match="backend 'picky'") as error:
        ops.fir_conv(**inputs, backend="picky")
    assert not used
    for part in [
        f"torch.float32 tensor of shape {tuple(inputs['u'].shape)}",
        "picky: refuses: needs a full moon",
        "triton: refuses: ",
        "reference: accepts",
    ]:
        assert part in str(error.value)


def test_an_unknown_backend_lists_the_known_ones(op):
    with pytest.raises(ValueError, match="no backend 'sdpa'; choose from auto, triton, reference"):
        getattr(ops, op)(**make(op, torch.float32), backend="sdpa")


def test_the_error_of_a_backend_is_not_caught(inputs):
    def broken(*args, **kwargs):
        raise RuntimeError("out of order")

    fir_conv = OPS["fir_conv"]
    fir_conv.backends["reference"] = Backend(broken)
    with pytest.raises(RuntimeError, match="out of order"):
        ops.fir_conv(**inputs)


@triton_only
@pytest.mark.skipif(GPU, reason="needs the interpreter")
def test_the_interpreter_refuses_bfloat16(op, backend):
    with pytest.raises(ValueError, match="right only in float16"):
        getattr(ops, op)(**make(op, torch.bfloat16), backend=backend.name)


@pytest.mark.parametrize(
    ("major", "hip", "can_build", "reason"),
    [
        (8, None, True, None),
        (7, None, True, "needs a GPU of compute capability 8.0 (Ampere) or later"),
        (9, "6.4", True, "needs an NVIDIA GPU"),
        (9, None, False, "Triton needs a C compiler and Python's headers"),
    ],
)
def test_which_machines_run_the_kernels(monkeypatch, major, hip, can_build, reason):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(triton_support, "INSTALLED", True)
    monkeypatch.setattr(triton_support, "CAN_BUILD", can_build)
    assert triton_support.unavailable(torch.device("cuda")) == reason


def test_a_registered_backend_runs_only_when_named(inputs):
    ops.register_backend(ops.fir_conv, "mine", doubled)
    with record_backends() as used:
        assert torch.equal(ops.fir_conv(**inputs, backend="mine"), 2 * inputs["u"])
    assert used == {"fir_conv": {"mine"}}
    assert auto_runs_on("fir_conv", inputs) == "reference"


def test_a_registered_backend_gets_validated_arguments_outside_autocast(inputs):
    seen = []

    def spy(u, k, skip, **keywords):
        seen.append((u.dtype, skip, list(keywords), torch.is_autocast_enabled(DEVICE)))
        return u

    ops.register_backend("fir_conv", "spy", spy)
    with torch.autocast(DEVICE, torch.float16):
        ops.fir_conv(**inputs, post_gate=inputs["u"], backend="spy")
    assert seen == [(torch.float16, None, ["post_gate"], False)]


def test_a_registered_backend_compiles_and_is_differentiated(inputs):
    torch.compiler.reset()
    ops.register_backend("fir_conv", "mine", doubled)
    compiled = torch.compile(ops.fir_conv, fullgraph=True, backend="aot_eager")
    compiled(**inputs, backend="mine").sum().backward()
    assert (inputs["u"].grad == 2).all()


def test_registering_a_name_again_replaces_it(inputs):
    ops.register_backend("fir_conv", "mine", must_not_run, lambda *_: "never")
    ops.register_backend("fir_conv", "mine", doubled)
    assert torch.equal(ops.fir_conv(**inputs, backend="mine"), 2 * inputs["u"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fir", "mine", doubled), "unknown op 'fir'"),
        (("fir_conv", "", doubled), "name must be a non-empty string"),
        (("fir_conv", "auto", doubled), "'auto' is built into"),
        (("fir_conv", "reference", doubled), "'reference' is built into"),
        (("fir_conv", "mine", None), "must be functions"),
        (("fir_conv", "mine", doubled, "too long"), "must be functions"),
    ],
)
def test_bad_registrations(arguments, message):
    before = dict(OPS["fir_conv"].backends)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.register_backend(*arguments)
    assert OPS["fir_conv"].backends == before


def test_a_name_binds_the_ops_that_have_it():
    auto = dict.fromkeys(OPS, "auto")
    ops.register_backend("fir_conv", "mine", doubled)
    assert bind("auto") == auto
    assert bind("reference") == dict.fromkeys(OPS, "reference")
    assert bind("sdpa") == auto | {"attention": "sdpa"}
    assert bind("mine") == auto | {"fir_conv": "mine"}


def test_a_mapping_binds_the_ops_that_it_lists():
    choice = {"fft_conv": "reference", "attention": "sdpa"}
    assert bind(choice) == dict.fromkeys(OPS, "auto") | choice


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("trition", "unknown backend 'trition'; choose from .*triton"),
        (None, "unknown backend None"),
        ({"fft": "triton"}, "unknown op 'fft'; choose from .*fft_conv"),
        ({"fft_conv": "sdpa"}, "fft_conv has no backend 'sdpa'"),
    ],
    ids=str,
)
def test_bad_bindings(choice, message):
    with pytest.raises(ValueError, match=message):
        bind(choice)


def test_recordings_nest_and_end_with_their_block(inputs):
    ops.register_backend("fir_conv", "mine", doubled)
    with record_backends() as outer:
        with record_backends() as inner:
            ops.fir_conv(**inputs)
        ops.fir_conv(**inputs, backend="mine")
    assert (inner, outer) == ({"fir_conv": {"reference"}}, {"fir_conv": {"reference", "mine"}})


@pytest.mark.parametrize(
    ("setup", "device", "reason"),
    [
        ("sys.modules['triton'] = None", DEVICE, "Triton is not installed"),
        ("", "cpu", "needs an NVIDIA GPU"),
    ],
    ids=["no Triton", "no GPU"],
)
def test_the_convolutions_train_without_the_kernels(setup, device, reason):
    if not setup:
        pytest.importorskip("triton")
    script = f"""
import sys
{setup}
import torch
from hyenakit import ops
u = torch.ones(1, 1, 3, dtype=torch.float16, device="{device}", requires_grad=True)
k = torch.ones(1, 3, device="{device}")
for op, filters in [(ops.fft_conv, [k]), (ops.fir_conv, [k]), (ops.modal_conv, [0 * k, k / 3])]:
    y = op(u, *filters)[0]
    [grad] = torch.autograd.grad(y.sum(), u)
    print(y.flatten().tolist(), grad.flatten().tolist(), ops.explain(op, u, *filters).verdicts)
"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True
    )
    verdicts = {"triton": reason, "reference": None}
    assert result.stdout == f"[1.0, 2.0, 3.0] [3.0, 2.0, 1.0] {verdicts}\n" * 3, result.stderr
