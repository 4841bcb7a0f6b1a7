"""Records of any lengths, held to a float64 pass over each alone."""

from copy import deepcopy
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch

from hyenakit import layers
from hyenakit.inference import chunks, embed_records, record_features, records, score_records
from tests.models.builders import POOLED, small_model
from tests.support import DEVICE, relative_error

TEXTS = ["ab", "GATTACA" * 6, "x", "hello", "sixteen letters.", "abc", "TTG" * 3]


@pytest.fixture
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 16)


def as_ids(text):
    return torch.tensor(list(text.encode()), device=DEVICE)


def shapes_run(model):
    shapes = []
    model.backbone.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("window", [None, 4, 20])
def test_scores_come_in_order(window):
    model, done = small_model(["h3", "attention"]), []
    wide = deepcopy(model).double()
    got = list(score_records(model, ["", *TEXTS], window=window, progress=done.append))
    assert (got[0], sum(done)) == (0, len("".join(TEXTS)))
    for score, ids in zip(got[1:], map(as_ids, TEXTS), strict=True):
        logits = torch.cat([wide(part[None])[0] for part in ids.split(window or len(ids))])
        want = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).sum().item()
        assert score == pytest.approx(want, rel=1e-5)


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize(("causal", "layer"), [(True, None), (True, 0), (False, None)])
def test_features_and_vectors_come_in_order(causal, layer):
    model = small_model(["a", "a"], mixers={"a": partial(layers.Attention, heads=2, causal=causal)})
    wide = deepcopy(model.backbone).double()
    want = [wide(as_ids(text)[None], layer=layer)[0] for text in TEXTS]
    for pool, pooled in POOLED.items():
        got = torch.stack(list(embed_records(model, TEXTS, pool=pool, layer=layer)))
        assert relative_error(got, torch.stack([pooled(x) for x in want])) < 1e-5
    pieces = list(record_features(model, TEXTS, layer=layer))
    assert relative_error(torch.cat([piece.x for piece in pieces]), torch.cat(want)) < 1e-5
    assert all(relative_error(x, want[r][start:][: len(x)]) < 1e-5 for r, start, x in pieces)


def test_a_few_long_records_do_not_pad_the_short_ones():
    model = small_model(["se"])
    shapes, lengths = shapes_run(model), [1000 if i % 64 == 0 else 20 for i in range(640)]
    assert len(list(score_records(model, ("A" * n for n in lengths)))) == 640
    assert sum(shape.numel() for shape in shapes) == sum(lengths)
    assert len(shapes) == 11


@pytest.mark.usefixtures("_small_chunks")
def test_batches_are_bounded_and_records_are_read_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(records, "ROWS_IN_A_BATCH", 3)
    model, numbers = small_model(["se"]), count()
    shapes = shapes_run(model)
    list(islice(score_records(model, ("a" * (1 + i % 7) for i in numbers)), 3))
    assert next(numbers) < 20
    assert max(shape.numel() for shape in shapes) <= 16
    assert max(rows for rows, _ in shapes) == 3


def test_a_record_may_be_text_a_list_an_array_or_a_tensor():
    forms = ["ab", [97, 98], np.array([97, 98], np.uint8), as_ids("ab")]
    first, *rest = score_records(small_model(["se"]), forms)
    assert rest == pytest.approx([first] * 3)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("text", {}, r"for one, pass \[text\]"),
        (["a", [[1]]], {}, "record 1 must be a text or one sequence"),
        ([[0.5]], {}, "record 0 must be .* got float64"),
        ([[-1]], {}, "record 0 has an id that is not from 0 to 255"),
        (["a" * 13], {}, "13 tokens, past the model's max_length=12; pass window=12"),
        (["a", ""], {}, "record 1 has no tokens to pool"),
        (["a"], {"window": 0}, "window must be at least 1"),
        (["a"], {"pool": "median"}, "pool must be"),
    ],
)
def test_bad_records_are_named(given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(embed_records(small_model(["hyena"]), given, **options))
