import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.profiler import ProfilerActivity, profile

from hyenakit.layers.projection import project_in, project_out
from tests.support import DEVICE, relative_error

BATCH, LENGTH, WIDTH = 2, 7, 4


@pytest.fixture
def x():
    return torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("bias", [False, True])
def test_streams_are_channel_major(x, bias):
    linear = nn.Linear(WIDTH, 3 * WIDTH, bias, device=DEVICE)
    streams = project_in(linear, x, 3)
    assert [stream.stride() for stream in streams] == [(LENGTH, BATCH * LENGTH, 1)] * 3
    assert relative_error(torch.cat(streams, dim=1).mT, linear.double()(x.double())) < 1e-5


def test_no_activation_is_copied_forward_or_backward(x):
    first, second = (nn.Linear(WIDTH, n, bias=False, device=DEVICE) for n in (2 * WIDTH, WIDTH))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        a, b = project_in(first, x, 2)
        torch.autograd.grad(project_out(second, a * b), x, x.detach())
    called = {event.name for event in trace.events()}
    assert "aten::mm" in called
    assert not called & {"aten::clone", "aten::cat"}


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingWeight(torch.Tensor):
    """Like a quantised weight, it has its own meaning of `linear`."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is nn.functional.linear else result


def set_weight(linear):
    weight = linear.weight.detach().as_subclass(DoublingWeight)
    del linear.weight
    linear.weight = weight


# Each doubles the gradient of the projection's input.
CHANGES = {
    "subclass": lambda m: setattr(m, "__class__", Doubling),
    "forward": lambda m: setattr(m, "forward", lambda x: 2 * nn.Linear.forward(m, x)),
    "weight": set_weight,
    "hook": lambda m: m.register_forward_hook(lambda m, x, y: 2 * y),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda m, x: 2 * x[0]),
    "backward hook": lambda m: m.register_full_backward_hook(lambda m, x, y: (2 * x[0],)),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda m, y: (2 * y[0],)),
    "global hook": lambda m: register_module_forward_hook(lambda m, x, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("side", ["in", "out"])
def test_a_changed_projection_is_called(request, x, change, side):
    linear = nn.Linear(WIDTH, WIDTH, device=DEVICE)
    want = 2 * linear.weight.double().sum(0).expand_as(x)
    if handle := CHANGES[change](linear):
        request.addfinalizer(handle.remove)
    y = project_in(linear, x, 1)[0] if side == "in" else project_out(linear, x.mT)
    y.sum().backward()
    assert relative_error(x.grad, want) < 1e-5
