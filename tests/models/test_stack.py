"""Models from parts: continuous inputs, feed-forward patterns, dropout, ties and inner features."""

import inspect
from dataclasses import fields
from functools import partial

import pytest
import torch

import hyenakit
from hyenakit import layers
from hyenakit.models import Backbone, LanguageModel, Stack
from hyenakit.models.config import Config
from hyenakit.testing import check_mixer
from tests.models.builders import MIXERS, random_ids, small_model
from tests.support import DEVICE, relative_error


def test_a_stack_keeps_the_contract_of_a_mixer():
    stack = partial(
        Stack, depth=2, mixers=MIXERS, pattern=["h3", "attention"], learned_positions=12
    )
    assert check_mixer(stack, d_model=8, device=DEVICE)[-3:] == ["packing", "streaming", "state"]


def test_a_stack_is_a_backbone_without_its_embedding():
    backbone, ids = small_model(["h3", "se"]).backbone, random_ids()
    stack = Stack(8, 2, mixers=MIXERS, pattern=["h3", "se"]).to(DEVICE)
    assert stack.load_state_dict(backbone.state_dict(), strict=False) == ([], ["embedding.weight"])
    assert torch.equal(stack(backbone.embedding(ids)), backbone(ids))
    with pytest.raises(TypeError, match="x must be floating-point"):
        stack(ids)


def test_nan_in_a_stacks_padding_reaches_no_gradient():
    stack = Stack(8, 1, mixers=MIXERS, pattern=["se"]).to(DEVICE)
    mask = torch.arange(6, device=DEVICE)[None] < 4
    x = torch.randn(1, 6, 8, device=DEVICE).masked_fill(~mask[..., None], torch.nan)
    stack(x, mask=mask).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in stack.parameters())


def test_feed_forward_layers_repeat_and_every_setting_is_saved(tmp_path):
    settings = {"norm": "layer", "norm_eps": 0.1, "learned_positions": 9, "dropout": 0.25}
    ffn = [layers.MLP, layers.MLP, partial(layers.SwiGLU, hidden=4)]
    model, ids = (
        small_model(["se"], depth=5, ffn=ffn, tie_embeddings=True, **settings),
        random_ids(),
    )
    model.save(tmp_path)
    loaded = hyenakit.load(tmp_path, device=DEVICE)
    assert [block.ffn.hidden for block in loaded.backbone.blocks] == [32, 32, 4, 32, 32]
    assert loaded.backbone.config == Config(d_model=8, depth=5, pattern=["se"], **settings)
    assert loaded.tie_embeddings
    assert loaded.head.weight is loaded.backbone.embedding.weight
    assert torch.equal(loaded(ids), model(ids))


@pytest.mark.parametrize("cls", [Stack, Backbone, LanguageModel])
def test_each_field_of_the_record_is_a_keyword_and_a_typo_is_not(cls):
    assert {field.name for field in fields(Config)} <= set(inspect.signature(cls).parameters)
    with pytest.raises(TypeError, match="dropuot"):
        cls(*[8] * (2 if cls is Stack else 3), mixers=MIXERS, pattern=["se"], dropuot=0.1)


class Constant(torch.nn.Module):
    def __init__(self, d_model, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return torch.full_like(x, self.value)


def test_dropout_drops_each_branch_apart_and_only_in_training():
    mixers, ffn = {"one": partial(Constant, value=3)}, partial(Constant, value=6)
    stack = Stack(8, 1, mixers=mixers, pattern=["one"], ffn=ffn, dropout=0.25).to(DEVICE)
    x = torch.zeros(1, 2000, 8, device=DEVICE)
    values, counts = stack(x, layer=0).round().unique(return_counts=True)
    assert values.tolist() == [0, 4, 8, 12]
    assert (counts / 1000).tolist() == pytest.approx([1, 3, 3, 9], abs=0.25)
    assert stack.eval()(x, layer=0).unique().tolist() == [9]


def test_a_tied_model_starts_near_chance_and_stays_tied_from_the_meta_device():
    with torch.device("meta"):
        model = LanguageModel(256, 64, 1, mixers=MIXERS, pattern=["se"], tie_embeddings=True)
    model.to_empty(device=DEVICE).reset_parameters()
    assert model.head.weight is model.backbone.embedding.weight
    loss = torch.nn.functional.cross_entropy(model(random_ids(8)).mT, random_ids(8))
    assert loss.item() == pytest.approx(5.55, abs=0.5)


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("layer", [0, 1, -1, -3])
def test_embed_gives_a_blocks_output_and_runs_no_later_block(layer, chunk):
    model, ids, outputs = small_model(["h3", "attention", "se"]), random_ids(), []
    for block in model.backbone.blocks:
        block.register_forward_hook(lambda block, args, y: outputs.append((block, y)))
    model(ids)
    want = outputs[layer][1]
    outputs.clear()
    assert relative_error(model.embed(ids, layer=layer, chunk=chunk), want) < 1e-5
    assert len({block for block, _ in outputs}) == layer % 3 + 1


@pytest.mark.parametrize("layer", [2, -3, 0.5, True])
def test_a_layer_that_does_not_exist_is_refused(layer):
    with pytest.raises((TypeError, ValueError), match="layer must be"):
        small_model(["se", "se"]).embed(random_ids(), layer=layer)
