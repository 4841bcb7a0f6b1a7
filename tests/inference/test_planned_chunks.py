"""A prompt as `generate` reads it on a GPU: on a schedule, and so by one plan for each block."""

import pytest
import torch

from hyenakit import layers
from hyenakit.layers.schedule import scheduled
from hyenakit.models import Stack
from hyenakit.models.block import Block
from tests.layers.mixers import MIXERS, exact
from tests.layers.test_kernels import LIMIT, mixers, on_triton
from tests.support import DEVICE, relative_error


@pytest.mark.parametrize("masked", [False, True])
@mixers(MIXERS, interpreted=["s4d", "hyena", "attention"])
def test_one_plan_continues_any_state(name, masked, monkeypatch):
    width = 16 if DEVICE == "cuda" or name == "attention" else 2
    stack = Stack(width, 1, mixers=MIXERS, pattern=[name]).to(DEVICE).half()
    layers.set_backend(stack, "triton")
    x = torch.randn(2, 15, width, device=DEVICE).half()
    mask = torch.ones(2, 15, dtype=torch.bool, device=DEVICE)
    mask[1, :2] = not masked
    state, outputs = stack.init_state(2, 16), []
    with on_triton(), scheduled(True):
        for part, real in zip(x.split(5, 1), mask.split(5, 1), strict=True):
            if len(outputs) == 2:  # A state's strides are settled after one chunk.
                monkeypatch.setattr(Block, "_branches", None)
            y, state = stack.advance(part.clone(), state, mask=real.clone() if masked else None)
            outputs.append(y)
    monkeypatch.undo()
    for row, real, y in zip(x, mask, torch.cat(outputs, 1), strict=True):
        assert relative_error(y[real], exact(stack, row[real][None])[0]) < LIMIT
