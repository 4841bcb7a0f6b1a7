from functools import partial

import pytest
import torch

from hyenakit import layers
from hyenakit.models import ByteTokenizer, LanguageModel
from tests.models.builders import MIXERS, random_ids, small_model
from tests.support import DEVICE, relative_error


def test_logits_follow_the_pre_norm_residual_equations():
    model, ids = small_model(["h3", "attention"]).double(), random_ids()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter)

    def norm(x, module):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * module.weight

    x = model.backbone.embedding.weight[ids]
    for block in model.backbone.blocks:
        x = x + block.mixer(norm(x, block.mixer_norm))
        x = x + block.ffn(norm(x, block.ffn_norm))
    want = norm(x, model.backbone.norm) @ model.head.weight.T
    assert relative_error(model(ids), want) < 1e-6


def test_the_pattern_repeats_over_the_depth():
    blocks = small_model(["h3", "attention"], depth=5, ffn=layers.MLP).backbone.blocks
    assert [type(b.mixer).__name__ for b in blocks] == ["H3", "Attention"] * 2 + ["H3"]
    assert blocks[0].mixer is not blocks[2].mixer
    assert {type(b.ffn) for b in blocks} == {layers.MLP}


def test_a_model_builds_on_the_meta_device():
    with torch.device("meta"):
        empty = LanguageModel(256, 8, len(MIXERS), mixers=MIXERS, pattern=list(MIXERS))
    direct, ids = small_model(), random_ids()
    for model in (empty.to_empty(device=DEVICE), direct):
        torch.manual_seed(1)
        model.reset_parameters()
    assert torch.equal(empty(ids), direct(ids))


def test_packed_and_padded_rows_give_the_logits_of_each_document():
    mixers = MIXERS | {"both": partial(layers.Hyena, max_length=12, causal=False)}
    model, ids = small_model(list(mixers), mixers=mixers), random_ids(1, 9)
    segments = torch.tensor([[-1, 4, 4, 4, 2, 2, 2, 2, 2]], device=DEVICE)
    logits = model(ids.masked_fill(segments < 0, -100), segments=segments)
    assert not logits[:, 0].any()
    assert (
        relative_error(logits[:, 1:], torch.cat([model(ids[:, 1:4]), model(ids[:, 4:])], 1)) < 1e-4
    )
    assert relative_error(model(ids, mask=segments == 4)[:, 1:4], model(ids[:, 1:4])) < 1e-4
    assert (
        relative_error(model.embed(ids, mask=segments == 2)[:, 4:], model.backbone(ids[:, 4:]))
        < 1e-4
    )


def test_a_token_changes_only_its_own_and_later_logits():
    model, ids = small_model(), random_ids()
    changed = ids.clone()
    changed[:, 5] = (ids[:, 5] + 1) % 256
    difference = (model(ids) - model(changed)).abs().amax(dim=(0, 2))
    assert difference[:5].max() < 1e-4 < difference[5:].min()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pattern": ["h3", "mamba"]}, "unknown mixer 'mamba'; choose from h3"),
        ({"pattern": []}, "non-empty list"),
        ({"pattern": "h3"}, "non-empty list"),
        ({"norm": "batch"}, "norm must be 'rms', 'layer' or 'rms_outside'"),
        ({"norm_eps": -1}, "norm_eps must be"),
        ({"depth": 0}, "depth must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        LanguageModel(256, 8, **{"depth": 1, "pattern": ["h3"], **keywords}, mixers=MIXERS)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.zeros(4, dtype=torch.long), r"ids must be a \(batch, length\)"),
        (torch.zeros(1, 4), "got torch.float32"),
        (torch.zeros(1, 13, dtype=torch.long), "max_length"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        small_model(["hyena"])(ids.to(DEVICE))


def test_the_tokenizer_is_utf8():
    tokenizer = ByteTokenizer()
    assert tokenizer.encode("aé\r\n") == [0x61, 0xC3, 0xA9, 0x0D, 0x0A]
    assert tokenizer.decode(torch.tensor([0x61, 0xC3, 0xA9, 0xFF])) == "aé\ufffd"
    with pytest.raises(ValueError, match="one sequence"):
        tokenizer.decode(torch.zeros(1, 2, dtype=torch.long))
