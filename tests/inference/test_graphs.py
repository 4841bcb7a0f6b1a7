"""`generate` in CUDA graphs, held to one plain pass over the text that it wrote."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from unittest.mock import Mock

import pytest
import torch

from hyenakit import layers
from hyenakit.inference import graphs, stream_tokens
from hyenakit.models.block import Block
from tests.models.builders import MIXERS, random_ids, small_model
from tests.support import relative_error

pytestmark = pytest.mark.gpu

ALL = MIXERS | {
    "hyena": partial(layers.Hyena, max_length=300),
    "order-3": partial(layers.Hyena, max_length=300, order=3),
    "global": partial(layers.Attention, heads=1),
}


@pytest.fixture
def model():
    return small_model(list(ALL), mixers=ALL)


@pytest.fixture
def captures(monkeypatch):
    monkeypatch.setattr(graphs, "Graphs", spy := Mock(side_effect=graphs.Graphs))
    return spy


@torch.no_grad()
def error_of_logits(model, ids, count):
    seen = []

    def sample(logits):
        seen.append(logits)
        return torch.randint(256, (len(logits), 1), device="cuda")

    text = torch.cat([ids, *stream_tokens(model, ids, count, sample=sample)], 1)
    want = copy.deepcopy(model).double()(text[:, :-1])[:, -count:]
    return relative_error(torch.stack(seen, 1), want)


@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_replays_are_exact_across_epochs(model, batch, backend, captures):
    layers.set_backend(model, backend)
    for length in (9, 5):
        assert error_of_logits(model, random_ids(batch, length), 280) < 1e-5
    assert captures.call_count == 1


def test_a_kept_graph_follows_the_weights_and_autocast(model, captures):
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            assert error_of_logits(model, random_ids(), 20) < 1e-2
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    assert captures.call_count == 1
    assert error_of_logits(model, random_ids(), 20) < 1e-5
    model.head.weight.data = -model.head.weight.data
    assert error_of_logits(model, random_ids(), 20) < 1e-5
    model.backbone.blocks[0].ffn_norm.eps = 0.5
    assert error_of_logits(model, random_ids(), 20) < 1e-5
    assert captures.call_count == 4


def test_two_streams_of_one_model_keep_apart(model):
    prompts, greedy = [random_ids(), random_ids()], lambda x: x.argmax(1, keepdim=True)
    want = [model.generate(ids, 20, temperature=0)[:, -20:] for ids in prompts]
    pairs = zip(*(stream_tokens(model, ids, 20, sample=greedy) for ids in prompts), strict=True)
    for got, tokens in zip(zip(*pairs, strict=True), want, strict=True):
        assert torch.equal(torch.cat(got, 1), tokens)


def test_the_host_waits_for_no_token():
    model = small_model(["h3", "global"], mixers=ALL)
    tokens = stream_tokens(model, random_ids(), 200)
    list(islice(tokens, 32))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            list(islice(tokens, 64))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 2


def test_a_hooked_model_is_not_captured(model, captures):
    model.backbone.blocks[1].ffn.register_forward_hook(lambda _, x, y: 2 * y)
    assert error_of_logits(model, random_ids(), 12) < 1e-5
    captures.assert_not_called()


def test_the_graphs_go_when_their_model_moves():
    model = small_model(["h3"])
    model.generate(random_ids(), 12)
    kept = weakref.ref(graphs._kept[model][1])
    model.cpu()
    assert kept() is None


def test_threads_with_seeds_write_what_each_would_alone(model):
    ids = random_ids()
    want = [model.generate(ids, 20, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        got = list(threads.map(lambda seed: model.generate(ids, 20, seed=seed), range(3)))
    assert all(map(torch.equal, got, want))


def test_the_graphs_go_with_their_model():
    model = small_model(["h3"])
    model.generate(random_ids(), 12)
    kept = weakref.ref(graphs._kept[model][1])
    del model
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("length", [1, 37])
def test_a_prompt_in_half_precision_is_read_by_plans(length, monkeypatch):
    model = small_model(["hyena", "s4d"], mixers=ALL).half()
    assert error_of_logits(model, random_ids(2, length), 20) < 1e-2
    if length > 1:
        monkeypatch.setattr(Block, "_branches", None)
    assert model.generate(random_ids(2, length), 20).shape == (2, length + 20)
