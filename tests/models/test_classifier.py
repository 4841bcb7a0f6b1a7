import pytest
import torch

import hyenakit
from hyenakit.models import SequenceClassifier
from tests.models.builders import POOLED, random_ids, small_model, word_tokenizer
from tests.support import DEVICE, relative_error

BIDIRECTIONAL = {"hyena": lambda width: hyenakit.layers.Hyena(width, max_length=12, causal=False)}


@pytest.mark.parametrize("pool", POOLED)
@pytest.mark.parametrize("keywords", [{}, {"mixers": BIDIRECTIONAL}])
def test_a_padded_row_gets_the_head_of_its_own_pooled_features(pool, keywords):
    model = SequenceClassifier(small_model(["hyena"], **keywords).backbone, 3, pool=pool)
    ids, spans = random_ids(3), [slice(0, 9), slice(0, 4), slice(6, 9)]
    mask = torch.zeros_like(ids)
    for row, span in zip(mask, spans, strict=True):
        row[span] = 1
    got = model(ids.masked_fill(mask == 0, -1), mask=mask)
    model.double()
    alone = [model.backbone(row[None, span])[0] for row, span in zip(ids, spans, strict=True)]
    pooled = torch.stack([POOLED[pool](x) for x in alone])
    assert relative_error(got, pooled @ model.head.weight.T + model.head.bias) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_loads_with_its_classes_tokenizer_and_pool(tmp_path, dtype):
    backbone = small_model(["h3", "attention"], vocab_size=4).backbone.to(dtype)
    model, ids = SequenceClassifier(backbone, 2, pool="last"), random_ids(vocab_size=4)
    model.classes, model.tokenizer = ["non", "été"], word_tokenizer("a", "b")
    model.save(tmp_path)
    loaded = hyenakit.load(tmp_path, device=DEVICE)
    assert (loaded.classes, loaded.tokenizer.encode("b a")) == (["non", "été"], [3, 2])
    assert torch.equal(loaded(ids), model(ids))


@pytest.mark.parametrize("pool", POOLED)
def test_a_row_of_only_padding_gets_the_bias(pool):
    model, ids = SequenceClassifier(small_model(["se"]).backbone, 2, pool=pool), random_ids(1)
    assert torch.equal(model(ids, mask=torch.zeros_like(ids))[0], model.head.bias)
    assert torch.equal(model(ids[:, :0])[0], model.head.bias)


def test_large_values_keep_their_resolution_under_autocast():
    model, ids = SequenceClassifier(small_model(["se"]).backbone, 1), random_ids()
    torch.nn.init.constant_(model.head.bias, 3003.0)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = model(ids)
    assert (got - model.double()(ids)).abs().max() < 0.1


def test_bad_arguments_are_named(tmp_path):
    language_model = small_model(["se"])
    with pytest.raises(TypeError, match=r"such as a model's \.backbone"):
        SequenceClassifier(language_model, 2)
    with pytest.raises(ValueError, match="outputs"):
        SequenceClassifier(language_model.backbone, 0)
    with pytest.raises(ValueError, match="pool must be 'mean', 'last' or 'max'"):
        SequenceClassifier(language_model.backbone, 2, pool="median")
    model, ids = SequenceClassifier(language_model.backbone, 2), random_ids()
    with pytest.raises(ValueError, match="at least one token"):
        model.embed(ids, mask=torch.zeros_like(ids), pool="mean")
    model.classes = ["one"]
    with pytest.raises(ValueError, match="classes must name 2 outputs"):
        model.save(tmp_path)
