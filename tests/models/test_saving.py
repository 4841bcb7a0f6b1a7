import copy
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hyenakit
from hyenakit import layers
from hyenakit.errors import InputError
from hyenakit.models.io import tensors
from tests.models.builders import RunningMean, random_ids, small_model, word_tokenizer
from tests.models.damage import edit, truncate
from tests.support import DEVICE


def assert_same(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
    ids = random_ids(vocab_size=want.backbone.vocab_size)
    assert torch.equal(got(ids), want(ids))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_every_mixer_round_trips_in_its_dtype(tmp_path, dtype):
    model = small_model().to(dtype)
    model.save(tmp_path / "new" / "model")
    loaded = hyenakit.load(str(tmp_path / "new" / "model"), device=DEVICE)
    assert_same(loaded, model)
    assert not loaded.training
    assert loaded.tokenizer.encode("a") == [97]


def test_a_tied_head_stays_tied(tmp_path):
    model = small_model(["se"])
    model.head.weight = model.backbone.embedding.weight
    model.save(tmp_path)
    loaded, first = hyenakit.load(tmp_path, device=DEVICE), contents(tmp_path)
    assert loaded.head.weight is loaded.backbone.embedding.weight
    assert_same(loaded, model)
    for _ in range(4):
        loaded.save(tmp_path)
        assert contents(tmp_path) == first


def test_compiled_parts_are_saved_as_plain_ones(tmp_path):
    model = small_model(["se", "h3"])
    compiled, blocks = copy.deepcopy(model), nn.ModuleList()
    for block in compiled.backbone.blocks:
        block.mixer = torch.compile(block.mixer)
        blocks.append(torch.compile(block))
    compiled.backbone.blocks = blocks
    compiled.save(tmp_path)
    assert_same(hyenakit.load(tmp_path, device=DEVICE), model)


def test_a_model_that_could_not_be_loaded_replaces_nothing(tmp_path):
    model = small_model(["se"])
    model.save(tmp_path)
    before, mixer = contents(tmp_path), model.backbone.blocks[0].mixer
    mixer.in_proj = nn.Sequential(mixer.in_proj)
    with pytest.raises(ValueError, match=r"mixer\.in_proj\.0\.weight does not fit"):
        model.save(tmp_path)
    assert contents(tmp_path) == before


def test_loading_in_another_dtype_keeps_the_pinned_parameters(tmp_path):
    model = small_model(["h3"])
    model.save(tmp_path)
    loaded = hyenakit.load(tmp_path, device=DEVICE, dtype=torch.bfloat16)
    assert {p.dtype for p in loaded.parameters()} == {torch.bfloat16, torch.float32}
    assert_same(loaded, model.bfloat16())


def test_a_tensor_kept_more_precise_than_the_rest_is_not_rounded(tmp_path):
    model = small_model(["se"]).bfloat16()
    torch.nn.init.normal_(model.head.float().weight)
    model.save(tmp_path)
    assert torch.equal(hyenakit.load(tmp_path, device=DEVICE).head.weight, model.head.weight)


def test_loading_leaves_the_random_stream_alone(tmp_path):
    small_model(["h3"]).save(tmp_path)
    state = torch.get_rng_state()
    hyenakit.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


def test_own_layers_load_from_the_callers_factories(tmp_path):
    class Subclass(layers.MLP):
        pass

    own = {"mean": RunningMean}
    model = small_model(["mean"], vocab_size=5, mixers=own, ffn=Subclass)
    model.save(tmp_path)
    with pytest.raises(InputError, match=r"pass mixers=\{'mean': factory\}"):
        hyenakit.load(tmp_path, ffn=Subclass)
    with pytest.raises(InputError, match="pass ffn=factory"):
        hyenakit.load(tmp_path, mixers=own)
    loaded = hyenakit.load(tmp_path, device=DEVICE, mixers=own, ffn=Subclass)
    assert_same(loaded, model)
    assert loaded.tokenizer is None
    mixer = loaded.backbone.blocks[0].mixer
    assert mixer.first.weight is mixer.second.weight


def test_a_model_that_its_config_cannot_describe_is_not_saved(tmp_path):
    model = small_model(["attention"], depth=2)
    model.backbone.blocks[1].mixer = layers.Attention(8, heads=2, kv_heads=1, window=6)
    with pytest.raises(ValueError, match="'attention' layers differ"):
        model.save(tmp_path)
    assert contents(tmp_path) == {}


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path):
    small_model(["h3"]).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    model = small_model(["se", "li"])
    model.save(tmp_path)
    assert_same(hyenakit.load(tmp_path, device=DEVICE), model)
    files = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert set(contents(tmp_path)) == files | {"tokenizer.json", "tokenizer_config.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    small_model(["se"], vocab_size=5).save(tmp_path)
    assert set(contents(tmp_path)) == files


def test_weights_that_are_views_of_one_tensor_are_saved(tmp_path):
    model = small_model(["se"])
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    model.head.weight.data = model.head.weight.T.contiguous().T
    model.save(tmp_path)
    loaded = hyenakit.load(tmp_path, device=DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_loaded_model_outlives_its_files(tmp_path):
    model = small_model(["se"])
    model.save(tmp_path)
    loaded, file = hyenakit.load(tmp_path, device=DEVICE), tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_same(loaded, model)


def test_saving_copies_no_weight_and_loading_converts_one_at_a_time(tmp_path, monkeypatch):
    model, written, read = small_model(["se", "h3"]).cpu(), {}, []
    monkeypatch.setattr(
        tensors, "save_file", lambda x, path, metadata: (written.update(x), save_file(x, path))
    )
    model.save(tmp_path)
    assert {x.data_ptr() for x in written.values()} == {x.data_ptr() for x in model.parameters()}

    convert = torch.Tensor.to

    def watched(x, *args, **kwargs):
        if x.is_cpu:
            assert all(earlier() is None for earlier in read)
            read.append(weakref.ref(x))
        return convert(x, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    assert hyenakit.load(tmp_path, device="meta").head.weight.is_meta
    assert len(read) == len(written)


@pytest.mark.parametrize(
    "failing", ["writing", "config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch, failing):
    old, new = small_model(["h3"]), small_model(["se"])
    old.tokenizer, new.tokenizer = word_tokenizer("old"), word_tokenizer("new")
    old.save(tmp_path)
    before, replace = contents(tmp_path), Path.replace

    def write_half(weights, filename, metadata):
        Path(filename).write_bytes(b"half")
        raise OSError("disk failed")

    def replace_or_fail(source, target):
        if source.name == failing:
            raise OSError("disk failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    if failing == "writing":
        monkeypatch.setattr(tensors, "save_file", write_half)
    with pytest.raises(OSError, match="disk failed"):
        new.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_foreign_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="not the config of a hyenakit model"):
        small_model(["se"]).save(tmp_path)
    assert contents(tmp_path) == {"config.json": b'{"model_type": "gpt2"}'}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate("config.json"), "config.json is truncated"),
        (truncate("model.safetensors"), "model.safetensors is truncated"),
        (edit(format=None), "not the config of a hyenakit model"),
        (edit(format_version=3), "version 3, newer than the 2 .* upgrade"),
        (edit(format_version="one"), "damaged"),
        (edit(kind="Translator"), "names 'Translator'"),
        (edit(ffn={"kind": "torch.nn.Identity", "settings": {}}), "names 'torch.nn.Identity'"),
        (edit(ffn={"kind": "MLP", "settings": {"experts": 2}}), "experts"),
        (edit(tied=True), "tied"),
        (edit(mixers=None), "lacks the key 'mixers'"),
        (edit(d_model=16), "does not match its config.json"),
        (lambda f: save_file({"w": torch.ones(1)}, f / "model.safetensors"), "does not match"),
    ],
)
def test_a_damaged_foreign_or_newer_folder_says_so(tmp_path, damage, message):
    small_model(["se"]).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        hyenakit.load(tmp_path)


@pytest.mark.parametrize("inner", ["", "model"])
def test_a_stopped_run_says_how_to_get_its_model(tmp_path, inner):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/last.ckpt").touch()
    with pytest.raises(FileNotFoundError, match=r"has not finished\. Repeat its command"):
        hyenakit.load(tmp_path / inner)
    small_model(["se"]).save(tmp_path / inner)
    assert hyenakit.load(tmp_path / inner).backbone.pattern[0] == "se"


def test_a_wrong_path_says_what_is_missing(tmp_path):
    small_model(["se"]).save(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        hyenakit.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"did you mean .*model\?"):
        hyenakit.load(tmp_path)
    with pytest.raises(InputError, match="is one file of a model; pass its folder"):
        hyenakit.load(tmp_path / "model" / "config.json")
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is missing"):
        hyenakit.load(tmp_path / "model")
