import argparse
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import hyenakit
from hyenakit.errors import InputError
from tests.models.builders import small_model, word_tokenizer
from tests.support import DEVICE, relative_error, shared


@pytest.fixture
def path():
    return shared("golden/h3-lm/model.pt")


@pytest.fixture
def tensors(path):
    return torch.load(path, weights_only=True)


@pytest.fixture
def load(tmp_path):
    def save_and_load(checkpoint, heads=4):
        torch.save(checkpoint, tmp_path / "model.pt")
        return hyenakit.load(tmp_path / "model.pt", heads=heads, device=DEVICE)

    return save_and_load


def assert_golden(model):
    expected = load_file(shared("golden/h3-lm/expected.safetensors"), device=DEVICE)
    assert relative_error(model(expected["input_ids"]), expected["logits"]) < 2e-5
    assert model.head.weight is model.backbone.embedding.weight


def test_logits_are_the_original_codes(path):
    model = hyenakit.load(path, heads=4, device=DEVICE)
    assert_golden(model)
    assert model.tokenizer is None


def test_it_is_saved_and_reloaded_with_its_tokenizer(path, tmp_path):
    (tmp_path / "words.json").write_text(word_tokenizer("hungry", "hippos").definition)
    hyenakit.load(path, heads=4, tokenizer=tmp_path / "words.json").save(tmp_path / "ours")
    model = hyenakit.load(tmp_path / "ours", device=DEVICE)
    assert_golden(model)
    assert model.tokenizer.encode("hungry hungry hippos") == [2, 2, 3]
    assert model.generate(torch.tensor([[2, 3]] * 8, device=DEVICE), 4).max() < 4


def lightning(tensors, **keywords):
    state = {f"model.{name}": tensor for name, tensor in tensors.items()}
    state["train_metrics.count"] = torch.ones(())
    recorded = {"hyper_parameters": {"seed": 0, "model": keywords}} if keywords else {}
    return {"pytorch-lightning_version": "1.8.6", "state_dict": state, **recorded}


def test_a_lightning_checkpoint_loads(tensors, load):
    assert_golden(load(lightning(tensors)))
    ssm, attention = {"mode": "diag", "disc": "bilinear"}, {"num_heads": 4, "rotary_emb_dim": 0}
    assert_golden(load(lightning(tensors, ssm_cfg=ssm, attn_cfg=attention)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attn_cfg": {"rotary_emb_dim": 8}}, "rotary_emb_dim=8"),
        ({"attn_cfg": {"causal": False}}, "causal=False"),
        ({"attn_cfg": {"softmax_scale": 1.0}}, "softmax_scale=1.0"),
        ({"attn_cfg": {"num_heads": 2}}, "records 2 attention heads, not 4"),
        ({"ssm_cfg": {"disc": "zoh"}}, "disc='zoh'"),
        ({"ssm_cfg": {"real_type": "relu"}}, "real_type='relu'"),
        ({"ssm_cfg": {"force_real": True}}, "force_real=True"),
        ({"config": {"ssm_cfg": {"bandlimit": 0.5}}}, "bandlimit=0.5"),
        ({"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon=1e-06"),
    ],
)
def test_recorded_options_that_change_the_maths_are_named(tensors, load, keywords, message):
    with pytest.raises(InputError, match=message):
        load(lightning(tensors, **keywords))


def test_the_published_rotary_model_is_refused_without_its_inv_freq(tensors, tmp_path):
    torch.save(tensors, tmp_path / "model-2attn-rotary.pt")
    with pytest.raises(InputError, match="its attention is rotary"):
        hyenakit.load(tmp_path / "model-2attn-rotary.pt", heads=4)


def test_older_names_load(tensors, load):
    older = {}
    for name, tensor in tensors.items():
        name = name.replace("backbone.embeddings.word_embeddings", "embedding")
        older[name.replace("ln_f", "norm").replace("backbone.", "s4seq.encoder.")] = tensor
    assert_golden(load(older))


def test_norms_stored_with_the_layer_before_them_load(tensors, load):
    older_names = {
        "layers.0.norm1": "ln_0",
        "layers.0.norm2": "layers.0.norm1",
        "layers.1.norm1": "layers.0.norm2",
        "layers.1.norm2": "layers.1.norm1",
        "layers.2.norm1": "layers.1.norm2",
        "layers.2.norm2": "layers.2.norm1",
        "ln_f": "layers.2.norm2",
    }
    for name, older in older_names.items():
        for kind in ("weight", "bias"):
            tensors[f"backbone.{older}.{kind}"] = tensors.pop(f"backbone.{name}.{kind}")
    assert_golden(load(tensors))


def test_a_model_without_attention_needs_no_heads(tensors, load):
    first = {k: v for k, v in tensors.items() if ".layers." not in k or ".layers.0." in k}
    assert load(first, heads=None).backbone.pattern == ("h3",)
    assert load(lightning(first, attn_cfg={"rotary_emb_dim": 8})).backbone.pattern == ("h3",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "whether that is rotary.* pass heads="),
        ({"heads": 5}, "heads must divide d_model=32, got 5"),
        ({"heads": 4, "tokenizer": hyenakit.models.ByteTokenizer()}, "256 ids, more than .* 56"),
        ({"heads": 4, "mixers": {}}, "mixers= does not apply to an H3 file"),
    ],
)
def test_bad_arguments_are_named(path, arguments, message):
    with pytest.raises(InputError, match=message):
        hyenakit.load(path, **arguments)


def test_a_folder_takes_no_heads(tmp_path):
    small_model(["se"]).save(tmp_path)
    with pytest.raises(InputError, match="heads= does not apply to a hyenakit folder"):
        hyenakit.load(tmp_path, heads=4)


@pytest.mark.parametrize(
    "name",
    [
        "backbone.layers.1.mixer.rotary_emb.inv_freq",
        "backbone.embeddings.position_embeddings.weight",
    ],
)
def test_position_terms_are_refused_by_name(tensors, load, name):
    with pytest.raises(InputError, match=f"no counterpart of its tensor {name}"):
        load(tensors | {name: torch.ones(4)})


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"fc.weight": torch.ones(2)}, "not the state dict of an H3 language model"),
        (torch.ones(2), "not a state dict"),
        ({"args": argparse.Namespace()}, "pickled objects"),
    ],
)
def test_a_foreign_file_says_so(load, checkpoint, message):
    with pytest.raises(InputError, match=message):
        load(checkpoint)


def test_a_damaged_file_or_its_folder_says_so(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"weight": torch.ones(64)}, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        hyenakit.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "not a model")
    with pytest.raises(InputError, match=r"damaged or is not from torch\.save"):
        hyenakit.load(path)
    with pytest.raises(FileNotFoundError, match=r"did you mean .*model\.pt\?"):
        hyenakit.load(tmp_path)
