"""`torch.export` of each preset: whole at a fixed length, and as one step with its state."""

import io
from unittest.mock import patch

import pytest
import torch
from torch import nn

from hyenakit.ops.runtime.dispatch import Op
from hyenakit.training import compose
from hyenakit.training.config.assembly import language_model
from tests.models.builders import random_ids, small_model
from tests.support import DEVICE, relative_error

PRESETS = [
    "hybrid",  # It has the mixers of the next three.
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("h3", "hyena", "transformer", "striped")
    ),
]


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, state, mask=None):
        return self.model.advance(ids, state, mask=mask)


def preset(name):
    spec = compose([f"model={name}", "model.d_model=16", "data.length=32"]).model
    spec.depth = len(set(spec.pattern))
    return language_model(spec, 256).to(DEVICE).eval()


def candidates_on_a_gpu(op, backend, _):
    return op.built_in if backend == "auto" else (backend,)


def exported(module, *arguments):
    """Saved and loaded again. In float32 it names no operator of ours."""
    file = io.BytesIO()
    with patch.object(Op, "_candidates", candidates_on_a_gpu):
        torch.export.save(torch.export.export(module, arguments), file)
    file.seek(0)
    program = torch.export.load(file)
    assert "hyenakit" not in program.graph_module.code
    return program.module()


@pytest.mark.parametrize("name", PRESETS)
@torch.no_grad()
def test_an_exported_step_decodes_what_generate_does(name):
    model, text = preset(name), random_ids(length=4)
    step = exported(Step(model), text[:, :1], model.init_state(2, 12))
    want, state, logits = model.generate(text, 8, temperature=0), model.init_state(2, 12), []
    for position in range(11):
        new, state = step(text[:, position, None], state)
        logits.append(new)
        if position >= 3:
            text = torch.cat([text, new.argmax(-1)], 1)
    assert torch.equal(text, want)
    assert relative_error(torch.cat(logits, 1), model(want[:, :-1])) < 1e-5


@pytest.mark.parametrize("name", PRESETS)
def test_an_exported_model_gives_the_same_logits(name):
    model, ids = preset(name), random_ids(length=20)
    assert relative_error(exported(model, random_ids(length=20))(ids), model(ids)) < 1e-5


@torch.no_grad()
def test_a_mask_is_exported_with_advance_as_the_refusal_advises():
    model, ids = small_model(["se"]), random_ids()
    mask = torch.arange(9, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)
    with pytest.raises(NotImplementedError, match="export advance, which takes a mask"):
        torch.export.export(model, (ids,), {"mask": mask})
    step = exported(Step(model), ids, model.init_state(2), torch.ones_like(mask))
    assert relative_error(step(ids, model.init_state(2), mask)[0], model(ids, mask=mask)) < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion would end the CUDA context")
@torch.no_grad()
def test_an_exported_step_refuses_to_outgrow_its_state():
    model, ids = preset("transformer"), random_ids(length=1)
    step = exported(Step(model), ids, model.init_state(2, 1))
    _, full = step(ids, model.init_state(2, 1))
    with pytest.raises(RuntimeError, match="outgrown the max_length"):
        step(ids, full)
