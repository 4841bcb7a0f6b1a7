"""Bad arguments to a convolution get an error that names them."""

import pytest
import torch

from hyenakit import ops
from tests.ops.convolutions import OPS, make, randn

FAULTS = {
    "an extra dimension": lambda x: x[None],
    "a missing dimension": lambda x: x[0],
    "integers": lambda x: x.real.long(),
    "a list": lambda x: x.tolist(),
    "another device": lambda x: x.to("meta"),
    "five rows": lambda x: x[:1].expand(5, *x.shape[1:]),
}
# These define the device and the batch, so that other arguments are the ones at fault.
HARMLESS = {("u", "another device"), ("u", "five rows"), ("dropout_mask", "integers")}


def every_argument(op):
    more = {
        "fft_conv": {"k_future": randn(4, 3), "dropout_mask": randn(2, 4)},
        "fir_conv": {"history": randn(2, 4, 6)},
    }
    return make(op, torch.float32, 2, 4, 8) | more.get(op, {})


@pytest.mark.parametrize("fault", FAULTS)
def test_errors_name_the_argument(op, fault):
    inputs = every_argument(op)
    for name, x in inputs.items():
        if (name, fault) not in HARMLESS:
            with pytest.raises((TypeError, ValueError), match=f"^{name} (must|has)"):
                getattr(ops, op)(**inputs | {name: FAULTS[fault](x)})


@pytest.mark.parametrize(
    ("op", "name", "shape"),
    [
        *[(op, gate, (2, 4, 1)) for op in OPS for gate in ("pre_gate", "post_gate")],
        ("fft_conv", "k", (4, 0)),
        ("fft_conv", "k", (0, 8)),
        ("fft_conv", "k_future", (2, 3)),
        ("modal_conv", "log_poles", (4, 0)),
        ("modal_conv", "residues", (4, 3)),
        ("modal_conv", "state", (2, 4, 3)),
        ("fir_conv", "k", (4, 0)),
        ("fir_conv", "history", (2, 4, 7)),
    ],
    ids=str,
)
def test_wrong_sizes_are_never_broadcast_or_cut(op, name, shape):
    with pytest.raises(ValueError, match=f"^{name} (must|has)"):
        getattr(ops, op)(**every_argument(op) | {name: randn(*shape)})


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *[(op, "u") for op in OPS],
        ("fft_conv", "k"),
        ("modal_conv", "log_poles"),
        ("modal_conv", "residues"),
        ("fir_conv", "k"),
    ],
)
def test_a_required_argument_cannot_be_none(op, name):
    with pytest.raises(TypeError, match=f"^{name} must be a tensor"):
        getattr(ops, op)(**every_argument(op) | {name: None})


def test_an_unknown_activation():
    with pytest.raises(ValueError, match=r"^activation must be .*'gelu'.*got 'relu'"):
        ops.fft_conv(**every_argument("fft_conv"), activation="relu")


def test_real_modes_take_no_complex_state():
    inputs = make("modal_conv", torch.float32, real=True)
    with pytest.raises(TypeError, match=r"^state must"):
        ops.modal_conv(**inputs | {"state": inputs["state"] * 1j})
