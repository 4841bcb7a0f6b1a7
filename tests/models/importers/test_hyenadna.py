import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import load, load_file, save_file

import hyenakit
from hyenakit.errors import InputError
from tests.models.damage import edit, edit_weights, truncate
from tests.support import DEVICE, relative_error, shared

EMBEDDING = "hyena.backbone.embeddings.word_embeddings.weight"
FILTERS = [f"hyena.backbone.layers.{i}.mixer.filter_fn" for i in range(2)]


def stored(folder):
    return load((folder / "model.safetensors").read_bytes())


def frequencies(sine):
    return [f"{name}.implicit_filter.{sine}.freq" for name in FILTERS]


@pytest.fixture
def folder(tmp_path):
    for path in shared("golden/hyenadna-hf").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    return tmp_path


@pytest.fixture
def expected(folder):
    return load_file(folder / "expected.safetensors", device=DEVICE)


def test_logits_are_the_original_codes(folder, expected):
    state = torch.get_rng_state()
    model = hyenakit.load(folder, device=DEVICE)
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training
    assert relative_error(model(expected["input_ids"]), expected["logits"]) < 2e-5


def test_chunked_scores_are_the_original_codes(folder, expected):
    ids, logits = expected["input_ids"], expected["logits"].double()
    want = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    assert relative_error(hyenakit.load(folder, device=DEVICE).score(ids, chunk=64), want) < 2e-5


@pytest.mark.parametrize("sines", [[3], [5], [1, 3, 5]])
def test_the_shared_frequencies_load_under_any_sines_name(folder, expected, sines):
    weights = stored(folder)
    shared = [weights.pop(name) for name in frequencies(1)]
    for sine in sines:
        weights |= {name: x.clone() for name, x in zip(frequencies(sine), shared, strict=True)}
    save_file(weights, folder / "model.safetensors")
    model = hyenakit.load(folder, device=DEVICE)
    assert relative_error(model(expected["input_ids"]), expected["logits"]) < 2e-5


@pytest.mark.parametrize(("setting", "value"), [(10, 10.0), (2.5, 2.5), (None, 1.0)])
@pytest.mark.parametrize("left_in_the_file", [None, torch.ones(1, 64) / 3], ids=["none", "stale"])
def test_untrained_frequencies_come_from_the_config(folder, setting, value, left_in_the_file):
    edit_weights({name: torch.full((1, 64), value) for name in frequencies(1)})(folder)
    want = hyenakit.load(folder).state_dict()
    edit_weights(dict.fromkeys(frequencies(1)) | {frequencies(1)[0]: left_in_the_file})(folder)
    edit(train_freq=False, activation_freq=setting)(folder)
    torch.testing.assert_close(hyenakit.load(folder).state_dict(), want, rtol=0, atol=0)


def test_a_folder_from_automodel_gives_the_original_features_and_warns(folder, expected):
    weights = {name.removeprefix("hyena."): x for name, x in stored(folder).items()}
    head = weights.pop("lm_head.weight").to(DEVICE)
    save_file(weights, folder / "model.safetensors")
    edit(architectures=["HyenaDNAModel"])(folder)
    with pytest.warns(UserWarning, match="saved without its head"):
        model = hyenakit.load(folder, device=DEVICE)
    assert relative_error(model.embed(expected["input_ids"]) @ head.T, expected["logits"]) < 2e-5
    assert model.head.weight is model.backbone.embedding.weight


@pytest.mark.parametrize("setting", [True, None])  # transformers 4 leaves out its default, true.
@pytest.mark.parametrize("name", [EMBEDDING, "lm_head.weight"])
def test_a_tied_head_loads_under_either_name(folder, expected, name, setting):
    weights, ids = stored(folder), expected["input_ids"]
    head, embedding = weights.pop("lm_head.weight"), weights.pop(EMBEDDING)
    save_file(weights | {name: embedding}, folder / "model.safetensors")
    edit(tie_word_embeddings=setting)(folder)
    model = hyenakit.load(folder, device=DEVICE)
    assert relative_error(model.embed(ids) @ head.T.to(DEVICE), expected["logits"]) < 2e-5
    assert model.head.weight is model.backbone.embedding.weight


def test_options_that_change_nothing_are_accepted(folder, expected):
    edit(bidirectional=False, modulate=True, shift=0.05, tie_word_embeddings=None)(folder)
    edit(use_bias=False, activation_freq=3, hyena_dropout=0.5, id2label={"0": "a"})(folder)
    edit_weights({f"{FILTERS[0]}.pos_emb.t": torch.linspace(0, 1, 258).bfloat16()})(folder)
    (folder / "weights.ckpt").touch()
    model = hyenakit.load(folder, device=DEVICE)
    assert relative_error(model(expected["input_ids"]), expected["logits"]) < 2e-5


@pytest.mark.parametrize("target", [".", "weights.ckpt", "renamed.pt"])
@pytest.mark.parametrize("extras", [{}, {"hyper_parameters": argparse.Namespace()}], ids=str)
def test_the_research_codes_files_point_to_the_hf_folder(tmp_path, target, extras):
    state = {"model.backbone.layers.0.mixer.filter_fn.implicit_filter.0.bias": torch.ones(2)}
    for name in ("weights.ckpt", "renamed.pt"):
        torch.save({"state_dict": state, **extras}, tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps({"layer": {"_name_": "hyena"}}))
    with pytest.raises(InputError, match=r"HyenaDNA's research code.*seqlen-hf$"):
        hyenakit.load(tmp_path / target)


def test_half_precision_leaves_the_long_filters_unrounded(folder):
    got, want = hyenakit.load(folder, dtype=torch.bfloat16), hyenakit.load(folder).bfloat16()
    assert {p.dtype for p in got.parameters()} == {torch.bfloat16, torch.float32}
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_the_tokenizer_reads_bases_in_either_case(folder):
    tokenizer = hyenakit.load(folder).tokenizer
    assert tokenizer.vocab_size == 12
    assert tokenizer.encode("ACGTNacgtnRy \n") == [7, 8, 9, 10, 11] * 2 + [6] * 4
    assert tokenizer.decode(range(12)) == "[CLS][SEP][BOS][MASK][PAD][RESERVED][UNK]ACGTN"


def test_it_is_fine_tuned_saved_and_reloaded(folder, expected, tmp_path):
    model, ids = hyenakit.load(folder, device=DEVICE), expected["input_ids"]
    model(ids).square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    model.save(tmp_path / "ours")
    loaded = hyenakit.load(tmp_path / "ours", device=DEVICE)
    assert torch.equal(loaded(ids), model(ids))
    assert loaded.tokenizer.encode("gaTc") == [9, 7, 10, 8]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 2}, {"top_p": 0.5}])
def test_ids_that_pad_the_embedding_are_never_generated(folder, options):
    model, ids = hyenakit.load(folder, device=DEVICE), torch.tensor([[7, 8]] * 8, device=DEVICE)
    model.head.bias = torch.nn.Parameter(100.0 * (torch.arange(16, device=DEVICE) >= 12))
    assert model(ids).argmax(-1).min() >= 12
    assert model.generate(ids, 4, **options).max() < 12


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(hyena_order=3), "hyena_order=3, only 2"),
        (edit(short_filter_order=5), "short_filter_order=5"),
        (edit(num_inner_mlps=1), "num_inner_mlps=1"),
        (edit(layer_norm_epsilon=1e-6), "layer_norm_epsilon=1e-06"),
        (edit(vocab_size=16), "vocab_size=16"),
        (edit(bidirectional=True), "bidirectional=True, only False"),
        (edit(causal=False), "causal=False"),
        (edit(modulate=False), "modulate=False"),
        (edit(normalized=True), "normalized=True"),
        (edit(shift=0.0), "shift=0.0, only 0.05"),
        (edit(activation="gelu"), "activation='gelu'"),
        (edit(num_heads=2), "num_heads=2"),
        (edit(num_blocks=2), "num_blocks=2"),
        (edit(outer_mixing=True), "outer_mixing=True"),
        (edit_weights({f"{FILTERS[1]}.pos_emb.t": torch.linspace(0, 2, 258)}), r"pos_emb\.t"),
        (edit_weights({frequencies(3)[1]: torch.ones(1, 64)}), "a freq of their own"),
        (edit_weights({frequencies(1)[1]: None}), r"lacks the tensor .*1\.freq"),
        (edit(d_model=None), "lacks the key 'd_model'"),
        (edit(n_layer=1), r"no counterpart of its tensor hyena\.backbone\.layers\.1\."),
        (edit(n_layer=3), r"lacks the tensor hyena\.backbone\.layers\.2\."),
        (edit(d_inner=64), r"mlp\.fc1 has a weight of shape \(128, 32\)"),
        (edit(max_seq_len=1026), "size mismatch for features"),
        (edit(tie_word_embeddings=True), "should be tied"),
        (edit_weights({"lm_head.weight": None}), r"lacks the tensor lm_head\.weight"),
        (truncate("model.safetensors"), r"model\.safetensors is truncated"),
    ],
)
def test_what_would_compute_something_else_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        hyenakit.load(folder)
