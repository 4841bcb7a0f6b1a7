"""A user's layers in a saved model: the same scores, or an error."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import hyenakit
from hyenakit import layers, register_layer
from hyenakit.errors import InputError
from hyenakit.layers import filters
from tests.layers import own
from tests.models.builders import random_ids, small_model
from tests.models.damage import edit
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("own_kinds")


@pytest.fixture
def leaky():
    class Leaky(nn.Module):
        """Its `decay` has no weights, and leaves its mark only in a buffer that is not saved."""

        def __init__(self, d_model, decay=0.9, *, inner=None, finish=torch.tanh, device=None):
            super().__init__()
            self.register_buffer("powers", decay ** torch.arange(12.0), persistent=False)
            self.inner = inner if isinstance(inner, nn.Module | None) else inner(d_model)
            self.finish, self.calls = finish, 0

        def forward(self, x):
            self.calls += 1
            x = x if self.inner is None else self.inner(x)
            return self.finish(x.cumsum(1) * self.powers[: x.shape[1], None])

    return Leaky


def saved(folder, factory, **keywords):
    model = small_model(["own"], depth=2, mixers={"own": factory}, **keywords)
    model(random_ids())
    model.save(folder)
    return model


def assert_loads_as(model, folder, **factories):
    loaded, ids = hyenakit.load(folder, device=DEVICE, **factories), random_ids()
    assert torch.equal(loaded.score(ids), model.score(ids))
    return loaded


def test_a_registered_layer_loads_with_its_keywords(tmp_path, leaky):
    assert register_layer(leaky) is leaky
    model = saved(tmp_path, lambda d: leaky(d, 0.5, device="cpu"), ffn=partial(leaky, decay=0.7))
    assert json.loads((tmp_path / "config.json").read_text())["mixers"] == {
        "own": {"kind": "Leaky", "settings": {"decay": 0.5, "inner": None}}
    }
    state = torch.get_rng_state()
    hyenakit.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert_loads_as(model, tmp_path)
    assert_loads_as(model, tmp_path, mixers={"own": leaky})


@pytest.mark.parametrize("form", ["class", "partial", "built", "ours"])
def test_nested_layers_are_saved_and_built_for_each_block(tmp_path, leaky, form):
    register_layer(name="leaky")(leaky)
    decay = register_layer(type("Decay", (own.Decay,), {}))
    conv = partial(layers.LongConv, filter=partial(decay, slowest=0.7))
    factory = {
        "class": partial(leaky, inner=layers.HyenaLI),
        "partial": partial(leaky, inner=conv),
        "built": lambda d: leaky(d, inner=layers.Attention(d, heads=2, window=3)),
        "ours": partial(layers.Bidirectional, mixer=lambda d: conv(d)),
    }[form]
    model, ids = saved(tmp_path / "first", factory), random_ids()
    hyenakit.load(tmp_path / "first").save(tmp_path / "second")
    assert torch.equal(hyenakit.load(tmp_path / "second", device=DEVICE)(ids), model(ids))


def test_a_kind_that_is_not_imported_is_named_and_a_bare_class_gets_its_keywords(
    tmp_path, leaky, own_kinds
):
    model = saved(tmp_path, partial(register_layer(leaky), decay=0.5))
    del own_kinds["Leaky"]
    with pytest.raises(InputError, match="'Leaky', which is not a registered layer; first import"):
        hyenakit.load(tmp_path)
    assert_loads_as(model, tmp_path, mixers={"own": leaky})


@pytest.mark.parametrize(
    ("keywords", "attribute"),
    [
        ({"decay": 0.5}, "powers"),
        ({"finish": torch.sin}, "finish"),
        ({"inner": partial(layers.Attention, heads=2)}, r"inner\.heads"),
    ],
)
def test_an_unregistered_layer_with_other_keywords_is_refused(tmp_path, leaky, keywords, attribute):
    bare = partial(leaky, inner=partial(layers.Attention, heads=1))
    right = partial(bare, **keywords)
    model = saved(tmp_path, right, ffn=[leaky, right])
    assert_loads_as(model, tmp_path, mixers={"own": right}, ffn=[leaky, right])
    with pytest.raises(InputError, match=f"'own': factory}} makes a layer whose {attribute} is"):
        hyenakit.load(tmp_path, mixers={"own": bare}, ffn=[leaky, right])
    with pytest.raises(InputError, match=f"ffn=factory makes a layer whose {attribute} is"):
        hyenakit.load(tmp_path, mixers={"own": right}, ffn=[leaky, bare])


def test_an_unregistered_filter_is_checked_too(tmp_path):
    conv = partial(layers.LongConv, filter=partial(own.Decay, slowest=0.7))
    with pytest.warns(UserWarning, match="need the factory of LongConv: its filter is neither"):
        model = saved(tmp_path, conv)
    assert_loads_as(model, tmp_path, mixers={"own": conv})
    with pytest.raises(InputError, match=r"filter\.slowest is 0\.1, but it was 0\.7"):
        hyenakit.load(tmp_path, mixers={"own": partial(conv, filter=own.Decay)})


def test_a_keyword_that_json_cannot_hold_loses_no_model(tmp_path, leaky):
    factory = partial(register_layer(leaky), finish=torch.sin)
    with pytest.warns(UserWarning, match="its finish is neither a JSON value"):
        model = saved(tmp_path, factory)
    assert_loads_as(model, tmp_path, mixers={"own": factory})


def test_a_subclass_that_hands_its_arguments_on_is_saved_or_says_why_not(tmp_path):
    @register_layer
    class Scaled(layers.SwiGLU):
        def __init__(self, *args, gain=1.0, **keywords):
            super().__init__(*args, **keywords)
            self.gain = gain

        def forward(self, x):
            return self.gain * super().forward(x)

    assert_loads_as(saved(tmp_path, partial(Scaled, gain=3.0, hidden=4)), tmp_path)
    with pytest.warns(UserWarning, match="its args is neither a JSON value"):
        saved(tmp_path, lambda d_model: Scaled(d_model, 4))


def test_a_setting_of_ours_that_was_changed_is_saved_as_it_is(tmp_path):
    model = small_model(["attention"])
    model.backbone.blocks[0].mixer.window = None
    model.save(tmp_path)
    assert_loads_as(model, tmp_path)


@pytest.mark.parametrize("name", ["H3", "ModalFilter", "custom"])
def test_a_name_in_use_is_refused(leaky, name, own_kinds):
    with pytest.raises(ValueError, match=f"the name '{name}' is in use"):
        register_layer(leaky, name=name)
    assert own_kinds["ModalFilter"] is filters.ModalFilter


def nested(depth):
    layer = {"kind": "HyenaLI", "settings": {}}
    for _ in range(depth):
        layer = {"kind": "Bidirectional", "settings": {"mixer": layer}}
    return layer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth": 10**9}, "depth is 1, not 1000000000"),
        ({"depth": 1e9}, "depth is 1, not 1000000000"),
        ({"d_model": 10**6}, "does not match"),
        ({"ffn": {"kind": "Hyena", "settings": {"max_length": 8, "order": 10**8}}}, "at most 64"),
        ({"ffn": nested(60)}, "mixer must be causal"),
        ({"ffn": []}, "cannot load"),
    ],
)
def test_a_config_that_would_take_for_ever_is_refused(tmp_path, change, message):
    small_model(["se"]).save(tmp_path)
    edit(**change)(tmp_path)
    with pytest.raises(InputError, match=message):
        hyenakit.load(tmp_path)


def test_a_setting_that_was_assigned_later_is_not_lost_in_silence(tmp_path):
    @register_layer
    class Scaled(nn.Module):
        def __init__(self, d_model, gain=1.0):
            super().__init__()
            self.gain = 2 * gain

        def forward(self, x):
            return self.gain * x

    model = saved(tmp_path, partial(Scaled, gain=3.0))
    assert_loads_as(model, tmp_path)
    model.backbone.blocks[1].mixer.gain = 0.5
    with pytest.warns(UserWarning, match=r"gain is 0\.5, but load will build it with 6\.0"):
        model.save(tmp_path)
