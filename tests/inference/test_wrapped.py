"""Hooks, quantisation and offloading see `advance`, `generate`, `score` and `embed`."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from hyenakit import layers
from hyenakit.inference import chunks, score_records
from hyenakit.models import SequenceClassifier
from tests.layers import own
from tests.models.builders import MIXERS, random_ids, small_model
from tests.support import DEVICE, relative_error

ALL = MIXERS | {
    "global": partial(layers.Attention, heads=1),
    "conv": partial(layers.LongConv, filter=own.Decay),
}
CALLS = {
    "advance": lambda model, ids: model.advance(ids, model.init_state(2, 9))[0],
    "embed": lambda model, ids: model.embed(ids),
    "embed-chunks": lambda model, ids: model.embed(ids, chunk=2),
    "score": lambda model, ids: model.score(nn.functional.pad(ids, (0, 1)), chunk=4),
    "generate": lambda model, ids: model.generate(ids[:, :1], 9, temperature=0),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_hook_on_any_module_sees_every_position(call, monkeypatch):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 8)
    model, ids = small_model(["h3", "attention"], learned_positions=12), random_ids()
    parts = [
        "",
        "positions",
        "blocks.0",
        "blocks.0.mixer",
        "blocks.1.mixer.in_proj",
        "blocks.1.ffn",
    ]
    seen = dict.fromkeys(parts, 0)

    def count(name, module, args, y):
        seen[name] += y.shape[:2].numel()

    for name in parts:
        model.backbone.get_submodule(name).register_forward_hook(partial(count, name))
    CALLS[call](model, ids)
    assert seen == dict.fromkeys(parts, ids.numel())


@pytest.mark.parametrize("part", ["", "backbone.blocks.0", "backbone.blocks.1.mixer"])
def test_what_a_hook_returns_steers_a_stream_as_it_does_forward(part):
    model, ids = small_model(["h3", "attention"]), random_ids()
    plain = model(ids)
    model.get_submodule(part).register_forward_hook(lambda _, args, y: y.flip(-1))
    first, state = model.advance(ids[:, :5], model.init_state(2))
    streamed = torch.cat([first, model.advance(ids[:, 5:], state)[0]], 1)
    assert relative_error(streamed, model(ids)) < 1e-4 < relative_error(streamed, plain)


@pytest.mark.filterwarnings("ignore")  # PyTorch is moving this interface to another package.
def test_a_quantised_model_generates_scores_and_classifies():
    if not hasattr(torch.ao.quantization, "quantize_dynamic"):
        pytest.skip("this PyTorch has no quantize_dynamic")
    quantised = partial(torch.ao.quantization.quantize_dynamic, qconfig_spec={nn.Linear})
    model, ids = small_model(list(ALL), mixers=ALL).cpu(), random_ids().cpu()
    small = quantised(model)
    assert 1e-5 < relative_error(small.score(ids, chunk=4), model.score(ids)) < 0.05
    text = small.generate(ids[:, :3], 6, temperature=0)
    logits = model(text)[:, 2:-1]
    assert (logits.amax(-1) - logits.gather(2, text[:, 3:, None])[..., 0]).max() < 0.3
    classifier = SequenceClassifier(model.backbone, 3)
    assert relative_error(quantised(classifier)(ids), classifier(ids)) < 0.2


def test_an_offloaded_model_gives_the_same_results():
    accelerate = pytest.importorskip("accelerate")
    model, ids = small_model(list(ALL), mixers=ALL, learned_positions=12), random_ids()
    offloaded = accelerate.cpu_offload(deepcopy(model), torch.device(DEVICE))
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    with torch.no_grad():
        for call in CALLS.values():
            assert relative_error(call(offloaded, ids), call(model, ids)) < 1e-4
    scores = [list(score_records(each, ["some", "records"])) for each in (offloaded, model)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
