"""The oracle judges every backend, so it is itself held to the definitions, step by step."""

import numpy as np
import pytest
import torch

from tests.ops import oracle
from tests.support import relative_error


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("convolve", [oracle.by_sums, oracle.by_transform])
@pytest.mark.parametrize("taps", [1, 12, 13, 30])
def test_both_methods_equal_numpy(convolve, taps):
    x, k = randn(1, 1, 21), randn(1, taps)
    want = np.convolve(x.flatten().numpy(), k.flatten().numpy())[:21]
    assert relative_error(convolve(x, k).flatten(), torch.from_numpy(want)) < 1e-12


def test_a_future_tap_weighs_a_later_position():
    x, k_future = torch.tensor([[[1.0, 2.0, 3.0]]]), torch.tensor([[10.0, 100.0, 1000.0]])
    [y] = oracle.fft_conv(x, torch.ones(1, 1), k_future=k_future)
    assert y.tolist() == [[[321, 32, 3]]]


def test_history_is_oldest_first():
    x, history = torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[1.0, 2.0]]])
    [y] = oracle.fir_conv(x, torch.tensor([[1.0, 10.0, 100.0]]), history=history)
    assert y.tolist() == [[[123, 234]]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_modes_follow_their_recurrence(dtype):
    x, state = randn(2, 3, 9), randn(2, 3, 4, dtype=dtype)
    log_poles, residues = randn(2, 3, 4, dtype=dtype) / 4
    y, last = oracle.modal_conv(x, log_poles, residues, state=state)
    for t in range(9):
        state = log_poles.exp() * state + x[..., t, None]
        assert relative_error(y[..., t], (residues * state).sum(-1).real) < 1e-12
    assert relative_error(last, state) < 1e-12
