import pytest
import torch

from hyenakit.models.norms import OutsideRMSNorm
from tests.support import DEVICE, relative_error


@pytest.mark.parametrize("size", [1e-8, 1e-6, 1, 1e4])
def test_the_epsilon_is_outside_the_root(size):
    norm = OutsideRMSNorm(8, eps=1e-6, device=DEVICE)
    torch.nn.init.normal_(norm.weight)
    x = (size * torch.randn(3, 8, device=DEVICE)).requires_grad_()
    want = norm.weight * x.double() / (x.double().square().mean(1, keepdim=True).sqrt() + 1e-6)
    assert relative_error(got := norm(x), want) < 1e-6
    assert relative_error(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, want))) < 1e-5


def test_a_row_of_zeros_has_a_finite_gradient():
    x = torch.zeros(1, 8, device=DEVICE, requires_grad=True)
    OutsideRMSNorm(8, eps=1e-6, device=DEVICE)(x).sum().backward()
    assert relative_error(x.grad, torch.full_like(x, 1e6)) < 1e-6
