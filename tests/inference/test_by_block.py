"""Reading a long sequence one block at a time."""

import weakref
from functools import partial

import pytest
import torch

from hyenakit import layers
from hyenakit.inference import chunks, embed_records, score_records
from tests.models.builders import MIXERS, random_ids, small_model
from tests.support import DEVICE, PeakMemory, relative_error

FULL = MIXERS | {"full": partial(layers.Attention, heads=2)}


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(chunks, "STATE_BYTES", 0)


def order_of_blocks(model):
    order = []
    for i, block in enumerate(model.backbone.blocks):
        block.mixer.register_forward_hook(lambda *_, i=i: order.append(i))
    return order


@pytest.mark.parametrize("layer", [None, 3, -1])
@pytest.mark.parametrize("masked", [False, True])
def test_the_features_are_those_of_one_pass(no_room, layer, masked):
    model, ids = small_model(["full", *MIXERS], mixers=FULL, learned_positions=9), random_ids(2, 9)
    rows = [[1, 1, 0, 1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 0]]
    mask = torch.tensor(rows, device=DEVICE) if masked else None
    want = model.backbone(ids, mask=mask, layer=layer)
    order = order_of_blocks(model)
    assert relative_error(model.embed(ids, mask=mask, chunk=4, layer=layer), want) < 1e-4
    assert order == sorted(order)
    assert order.count(0) >= 3
    assert order[-1] == (3 if layer == 3 else 7)


def test_long_records_go_block_by_block(no_room, monkeypatch):
    model, ids = small_model(["full"], mixers=FULL, depth=3), random_ids(1, 20)
    score, mean = model.score(ids).sum().item(), model.embed(ids, layer=1).mean(1)[0].cpu()
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 10)
    order = order_of_blocks(model)
    assert list(score_records(model, ids)) == [pytest.approx(score)]
    assert relative_error(next(embed_records(model, ids, layer=1)), mean) < 1e-5
    assert order == [0, 0, 1, 1, 2, 2, 0, 0, 1, 1]


@pytest.mark.parametrize(("room", "caches"), [(-1, 1), (0, 6)])
def test_one_cache_is_held_once_all_would_not_fit(monkeypatch, room, caches):
    model, ids = small_model(["full"], mixers=FULL, depth=6), random_ids(1, 64)
    keys, held = [], []
    monkeypatch.setattr(chunks, "STATE_BYTES", 6 * (2 * 64 * 8 * 4 + 8) + room)
    empty_parts = layers.Attention._empty_parts

    def watched(*args):
        keys.append(weakref.ref((parts := empty_parts(*args))["keys"].untyped_storage()))
        held.append(sum(ref() is not None for ref in keys))
        return parts

    monkeypatch.setattr(layers.Attention, "_empty_parts", watched)
    model.embed(ids, chunk=16, pool="mean")
    assert max(held) == caches


def test_memory_does_not_grow_with_depth(monkeypatch):
    def peak(depth):
        model = small_model(["full"], mixers=FULL, depth=depth, vocab_size=4)
        weights = sum(x.nbytes for x in model.parameters())
        with PeakMemory() as memory:
            model.score(random_ids(1, 257, 4), chunk=64)
        return memory.peak - weights  # Views of the weights count as new.

    cache = 2 * 256 * 8 * 4
    assert peak(5) - peak(2) > 2.5 * cache
    monkeypatch.setattr(chunks, "STATE_BYTES", 0)
    assert peak(5) - peak(2) < 0.1 * cache


def test_constant_states_are_smaller_than_the_residual_stream(no_room):
    model = small_model(["se", "se"])
    order = order_of_blocks(model)
    model.embed(random_ids(1, 40), chunk=20)
    assert order == [0, 1, 0, 1]


def test_a_hook_on_the_backbone_still_sees_its_calls(no_room):
    model, ids = small_model(["full"], mixers=FULL, depth=3), random_ids(1, 8)
    want = 2 * model.embed(ids)
    model.backbone.register_forward_hook(lambda _, args, y: 2 * y)
    assert relative_error(model.embed(ids, chunk=4), want) < 1e-5
