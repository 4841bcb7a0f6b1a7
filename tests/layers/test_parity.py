"""Our layers against outputs of the original research code."""

import json

import pytest
from safetensors.torch import load_file

from tests.layers import converters
from tests.support import DEVICE, relative_error, shared

LIMIT = 2e-5
CASES = {
    "h3-layer-head1": converters.h3,
    "h3-layer-head4": converters.h3,
    "hyena-layer-order2": converters.hyena,
    "hyena-layer-order3": converters.hyena,
    "evo2-se": converters.evo2,
    "evo2-mr": converters.evo2,
    "evo2-li": converters.evo2,
}


@pytest.mark.parametrize("case", CASES)
def test_layer(case):
    folder = shared(f"golden/{case}")
    settings = json.loads((folder / "settings.json").read_text())
    layer = CASES[case](settings, load_file(folder / "weights.safetensors")).to(DEVICE)
    expected = load_file(folder / "expected.safetensors", device=DEVICE)
    x = expected["x"].requires_grad_()
    y = layer(x)
    y.backward(expected["g"])
    assert relative_error(y, expected["y"]) < LIMIT
    assert relative_error(x.grad, expected["grad_x"]) < LIMIT
