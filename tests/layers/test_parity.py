"""Our layers against outputs of the original research code."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from hyenakit.layers import MLP, Attention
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


def under(prefix, weights):
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def with_projections(layer, weights, first, second):
    state = converters.linear("in_proj", first, weights)
    layer.load_state_dict(state | converters.linear("out_proj", second, weights))
    return layer


def assert_logits_match(folder, weights, prefix, depth, make_mixer):
    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], **under(f"{prefix}{name}.", weights))

    expected = load_file(folder / "expected.safetensors")
    x = weights[f"{prefix}embeddings.word_embeddings.weight"][expected["input_ids"]]
    for n in range(depth):
        block = under(f"{prefix}layers.{n}.", weights)
        x = x + make_mixer(under("mixer.", block))(norm(f"layers.{n}.norm1", x))
        x = x + with_projections(MLP(32), block, "mlp.fc1", "mlp.fc2")(norm(f"layers.{n}.norm2", x))
    assert relative_error(norm("ln_f", x) @ weights["lm_head.weight"].T, expected["logits"]) < LIMIT


def test_layers_hold_a_hyenadna_checkpoint():
    folder = shared("golden/hyenadna-hf")
    weights = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"order": 2, "l_max": settings["max_seq_len"], "shift": 0.05}
    assert_logits_match(
        folder, weights, "hyena.backbone.", 2, lambda mixer: converters.hyena(settings, mixer)
    )


def test_layers_hold_an_h3_checkpoint():
    def make_mixer(weights):
        if "Wqkv.weight" not in weights:
            return converters.h3({"d_model": 32, "d_state": 64, "head_dim": 1}, weights)
        attention = Attention(32, heads=4, rotary=False, bias=True)
        return with_projections(attention, weights, "Wqkv", "out_proj")

    folder = shared("golden/h3-lm")
    weights = torch.load(folder / "model.pt", weights_only=True)
    assert_logits_match(folder, weights, "backbone.", 3, make_mixer)
