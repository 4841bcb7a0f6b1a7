import shutil

import pytest
import torch
from safetensors.torch import load_file

import hyenakit
from hyenakit.errors import InputError
from tests.models.damage import edit, edit_weights, truncate
from tests.support import DEVICE, relative_error, shared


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
