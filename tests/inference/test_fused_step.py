"""Blocks that take one position in a few kernels equal one plain pass in float64."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

from hyenakit import layers
from hyenakit.layers.filters import history
from hyenakit.layers.state import overwrite
from hyenakit.models import Stack
from hyenakit.ops.runtime.dispatch import OPS, Backend
from hyenakit.ops.runtime.usage import record_backends
from hyenakit.ops.steps import tunings
from tests.layers.mixers import MIXERS, ROOM, exact
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

GPU = DEVICE == "cuda"
STEP_OPS = ("linear_step", "mixer_step", "attention_step", "filter_step")
WIDTH, STEPS = (200, 170) if GPU else (6, 5)
ALL = MIXERS | {
    "h3-heads": partial(layers.H3, d_state=8, head_dim=2),
    "attention": partial(layers.Attention, heads=10 if GPU else 3, kv_heads=5 if GPU else 1),
    "attention-local": partial(layers.Attention, heads=1, window=3, bias=True, rotary=False),
    "attention-scaled": partial(layers.Attention, heads=1, rotary_stored=True, rotary_scale=3),
}
# Each mixer has the next of these, so that every feed-forward layer and norm has its turn.
OTHER_PARTS = [
    {},
    {"ffn": layers.MLP, "norm": "layer"},
    {"ffn": partial(layers.GLU, hidden=37, bias=True), "norm": "rms_outside", "norm_eps": 0.1},
    {"ffn": partial(layers.GLU, activation="identity")},
]
DTYPES = {torch.float32: 1e-5} | ({torch.float16: 3e-3, torch.bfloat16: 2e-2} if GPU else {})


def build(name, depth=2 if GPU else 1):
    parts = OTHER_PARTS[list(ALL).index(name) % len(OTHER_PARTS)]
    stack = Stack(WIDTH, depth, mixers=ALL, pattern=[name], **parts).to(DEVICE)
    for key, parameter in stack.named_parameters():
        if key.endswith(("bias", "norm.weight")):
            parameter.data += 0.3 * torch.randn_like(parameter)
    layers.set_backend(stack, dict.fromkeys(STEP_OPS, "triton"))
    return stack.requires_grad_(False)


@contextmanager
def fused():
    with record_backends() as used:
        yield used
    assert "linear_step" in used
    assert all(used[op] == {"triton"} for op in STEP_OPS if op in used)


def stepped(stack, x, state):
    outputs = []
    for position in x.split(1, dim=1):
        y, state = stack.advance(position, state)
        outputs.append(y)
    return torch.cat(outputs, 1), state


@pytest.fixture(autouse=True)
def _short_epochs_and_tiles(monkeypatch):
    if not GPU:
        monkeypatch.setattr(history, "_STEPS_PER_ROOT", 0.07)
        monkeypatch.setattr(tunings, "EPOCH_TILE", 2)
        monkeypatch.setattr(tunings, "attention", lambda *_: (2, 2))
        monkeypatch.setattr(tunings, "_most_splits", lambda *_: 3)
        monkeypatch.setattr(tunings, "_MERGED_TILE", 16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ALL)
def test_steps_after_prompts_of_different_lengths(name, dtype):
    stack, x = build(name).to(dtype), torch.randn(2, 4 + STEPS, WIDTH, device=DEVICE).to(dtype)
    mask = torch.arange(4, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)
    _, state = stack.advance(x[:, :4], stack.init_state(2, 4 + STEPS), mask=mask)
    with fused() as used:
        y, state = stepped(stack, x[:, 4:-2], state)
    assert not {"fir_conv", "modal_conv", "attention", "swiglu"} & {*used}
    y = torch.cat([y, stack.advance(x[:, -2:], state)[0]], 1)
    assert relative_error(y[:1], exact(stack, x[:1])[:, 4:]) < DTYPES[dtype]
    assert relative_error(y[1:], exact(stack, x[1:, 3:])[:, 1:]) < DTYPES[dtype]


@pytest.mark.parametrize("name", ALL if GPU else ["hyena", "attention-local"])
def test_steps_after_select_and_reset(name):
    stack, x = build(name), torch.randn(2, STEPS + 1, WIDTH, device=DEVICE)
    with fused():
        _, state = stepped(stack, x[:, :2], stack.init_state(2, ROOM))
        x, state = x[[1, 1]], state.select([1, 1]).reset([False, True])
        y, _ = stepped(stack, x[:, 2:], state)
    assert relative_error(y[:1], exact(stack, x[:1])[:, 2:]) < 1e-5
    assert relative_error(y[1:], exact(stack, x[1:, 2:])) < 1e-5


@pytest.mark.parametrize("name", ["h3", "s4d", "hyena", "attention", "attention-local"])
def test_the_references_take_the_same_steps(name, monkeypatch):
    for op in STEP_OPS:
        monkeypatch.setitem(OPS[op].backends, "triton", Backend(OPS[op].backends["reference"].run))
    stack, x = build(name), torch.randn(2, STEPS, WIDTH, device=DEVICE)
    with fused():
        y, _ = stepped(stack, x, stack.init_state(2, ROOM))
    assert relative_error(y, exact(stack, x)) < 1e-5


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": lambda block: block.mixer.out_proj.register_forward_hook(lambda *call: 2 * call[2]),
    "hook on the block": lambda block: block.register_forward_hook(lambda *call: 2 * call[2]),
    "wrapped": lambda block: setattr(block.ffn.out_proj, "__class__", Doubled),
    "trained": lambda block: block.ffn_norm.requires_grad_(),
    "backend": lambda block: block.mixer.ssm.backends.update(modal_conv="reference"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_takes_the_ordinary_path(change):
    stack, x = build("h3", depth=1), torch.randn(1, 2, WIDTH, device=DEVICE)
    CHANGES[change](stack.blocks[0])
    with record_backends() as used:
        y, _ = stepped(stack, x, stack.init_state(1))
    assert not {"linear_step", "mixer_step"} & {*used}
    assert relative_error(y, exact(stack, x)) < 1e-5


@pytest.mark.parametrize("name", ["hyena", "attention"])
def test_a_full_state_refuses_a_step(name):
    stack, x = build(name), torch.randn(1, 1, WIDTH, device=DEVICE)
    with fused():
        _, state = stack.advance(x, stack.init_state(1, 1))
    with pytest.raises(ValueError, match="has no room for 1 more"):
        stack.advance(x, state)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("name", ALL)
def test_a_step_that_the_user_captures_stays_exact_across_epochs(name, batch):
    stack, x = build(name), torch.randn(batch, ROOM, WIDTH, device=DEVICE)
    _, state = stepped(stack, x[:, :3], stack.init_state(batch, ROOM))
    graph, slot, outputs = torch.cuda.CUDAGraph(), x[:, :1].clone(), []
    with torch.cuda.graph(graph):
        y, new = stack.advance(slot, state)
        overwrite(state, new)
    for position in x[:, 3:-2].split(1, dim=1):
        slot.copy_(position)
        graph.replay()
        outputs.append(y.clone())
    outputs.append(stepped(stack, x[:, -2:], state)[0])
    assert relative_error(torch.cat(outputs, 1), exact(stack, x)[:, 3:]) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("prompt", [1023, 2047, 9000])
def test_attention_steps_over_more_tiles_than_programs(prompt, heads):
    stack = Stack(128, 1, mixers={"a": partial(layers.Attention, heads=heads)}, pattern=["a"])
    stack, x = (
        stack.to(DEVICE).requires_grad_(False),
        torch.randn(1, prompt + 3, 128, device=DEVICE),
    )
    stack.blocks[0].mixer.in_proj.weight.mul_(3)  # Or every key would have a like, tiny share.
    _, state = stack.advance(x[:, :prompt], stack.init_state(1, prompt + 3))
    with fused() as used:
        y, _ = stepped(stack, x[:, prompt:], state)
    assert "attention_step" in used
    assert relative_error(y, exact(stack, x)[:, prompt:]) < 1e-5
