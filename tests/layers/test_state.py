"""A state's names and methods, in a layer and in a model. `check_mixer` tries each mixer's."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from hyenakit import State, layers
from tests.layers import own
from tests.layers.mixers import build, inputs
from tests.models.builders import MIXERS, random_ids, small_model
from tests.release import own_layers as released
from tests.support import DEVICE, relative_error

OWN = {"delay": released.Delay, "average": released.MovingAverage, "wrapper": released.Wrapper}


@pytest.fixture
def model():
    return small_model([*MIXERS, "wrapper"], mixers=MIXERS | OWN, learned_positions=12)


def test_each_tensor_is_a_leaf_under_the_name_of_its_module():
    state = small_model(["h3"]).init_state(2)
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(state)[0]]
    assert paths == ["['blocks.0.mixer']['shift.history']", "['blocks.0.mixer']['ssm.modes']"]
    ones = pytree.tree_map(torch.ones_like, state)
    assert isinstance(ones, State)
    assert ones["blocks.0.mixer"]["ssm.modes"].all()


@torch.no_grad()
def test_a_models_state_is_selected_reset_moved_and_saved(model):
    ids, rows, file = random_ids(3), torch.tensor([2, 2, 0, 1]), io.BytesIO()
    _, state = model.advance(ids[:, :4], model.init_state(3, 9))
    torch.save(state.to("cpu"), file)
    file.seek(0)
    chosen = torch.load(file, weights_only=True).to(DEVICE).select(rows)
    logits, _ = model.advance(ids[rows, 4:], chosen.reset(rows == 0))
    want = model(ids)[rows, 4:]
    want[2] = model(ids[:1, 4:])[0]
    assert relative_error(logits, want) < 1e-4
    assert all(x.is_meta for x in pytree.tree_leaves(state.to("meta")))
    assert {len(x) for x in pytree.tree_leaves(state.select([]))} == {0}


def test_detach_stops_gradients_and_keeps_the_past(model):
    ids = random_ids()
    _, state = model.advance(ids[:, :4], model.init_state(2, 9))
    reached = []
    for start in (state.clone(), state.detach()):
        logits, _ = model.advance(ids[:, 4:], start)
        assert relative_error(logits, model(ids)[:, 4:]) < 1e-4
        (grad,) = torch.autograd.grad(logits.sum(), model.backbone.positions.table.weight)
        reached.append(bool(grad[:4].any()))
    assert reached == [True, False]


def test_a_checkpointed_block_recomputes_from_the_same_state():
    model, ids = small_model(["h3"]), random_ids()

    def gradient():
        _, state = model.advance(ids[:, :4], model.init_state(2))
        loss = model.advance(ids[:, 4:], state)[0].square().sum()
        return torch.autograd.grad(loss, model.backbone.embedding.weight)[0]

    want, block = gradient(), model.backbone.blocks[0]
    plain = block.forward
    block.forward = lambda x, **options: checkpoint(plain, x, use_reentrant=False, **options)
    assert relative_error(gradient(), want) < 1e-5


@pytest.mark.parametrize(("name", "kind"), [("delay", "Delay"), ("average", "MovingAverage")])
def test_a_state_that_has_no_rows_is_refused_by_name(name, kind):
    state = small_model(["h3", name], mixers=MIXERS | OWN).init_state(2)
    for method, argument in {"select": [0], "reset": [True, False]}.items():
        with pytest.raises(TypeError, match=rf"blocks\.1\.mixer \({kind}\) cannot {method}"):
            getattr(state, method)(argument)


def test_a_users_state_may_select_for_itself(monkeypatch):
    def select(state, rows):
        return released.Average(state.value[rows])

    monkeypatch.setattr(released.Average, "select", select, raising=False)
    model, ids = small_model(["average"], mixers=OWN), random_ids()
    _, state = model.advance(ids[:, :4], model.init_state(2))
    logits, _ = model.advance(ids[1:, 4:], state.select([1]))
    assert relative_error(logits, model(ids)[1:, 4:]) < 1e-5


def test_bad_rows_are_named():
    state = build("h3").init_state(2)
    with pytest.raises(ValueError, match=r"rows must be a list of indices, got torch\.bool"):
        state.select([True, False])
    for mask in ([1, 0], [True]):
        with pytest.raises(ValueError, match=r"mask must be boolean, of shape \(batch=2,\)"):
            state.reset(mask)


def test_a_filter_that_gets_no_context_does_not_stream_in_silence():
    layer = own.Forgetful(8).to(DEVICE)
    with pytest.raises(ValueError, match=r"filter\.history unused; it must hand context"):
        layer.advance(inputs(1, 3), layer.init_state(1))


def test_a_subclass_streams_through_its_forward_if_that_passes_options_on():
    class Doubled(layers.HyenaSE):
        def forward(self, x, **options):
            return 2 * super().forward(x, **options)

    class Closed(layers.HyenaSE):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubled(8, device=DEVICE), inputs(1, 5)
    assert relative_error(layer.advance(x, layer.init_state(1))[0], layer(x)) < 1e-5
    layer = Closed(8, device=DEVICE)
    with pytest.warns(UserWarning, match=r"advance leaves out Closed\.forward"):
        layer.advance(x, layer.init_state(1))
    model, ids = small_model(["closed"], mixers={"closed": Closed}), random_ids()
    assert relative_error(model.embed(ids, chunk=2), model.backbone(ids)) < 1e-5


@pytest.mark.slow
def test_a_models_step_compiles_once():
    torch.compiler.reset()
    model, ids, counter = small_model(["se", "attention"]), random_ids(2, 3), CompileCounter()
    step, state = torch.compile(model.advance, fullgraph=True, backend=counter), model.init_state(2)
    with torch.no_grad():
        for token in ids.split(1, 1):
            logits, state = step(token.contiguous(), state)
    assert relative_error(logits, model(ids)[:, -1:]) < 1e-4
    assert counter.frame_count == 1
