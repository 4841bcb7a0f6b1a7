"""Attention's memory is linear in length."""

import pytest
import torch

from hyenakit.ops.attention.blocks import BLOCK
from tests.ops.attention.cases import TRITON, cases, documents, randn, triton_only
from tests.support import PeakMemory

# The sizes and options of a call of length n.
MEMORY_CASES = {
    "causal": lambda n: ({}, {"causal": True}),
    "fewer queries": lambda n: ({"queries": n - 1}, {"causal": True}),
    "grouped": lambda n: ({"heads": 2, "kv_heads": 1}, {}),
    "value width": lambda n: ({"value_dim": 5}, {}),
    "strided": lambda n: ({"dim": 32}, {}),
    "dropout": lambda n: ({}, {"dropout": 0.1, "causal": True}),
    "bias": lambda n: ({}, {"bias": randn(n)}),
    "segments": lambda n: ({}, {"segments": documents(n)[:1]}),
}


@cases("case", MEMORY_CASES, triton=[])
def test_memory_is_linear_in_length(backend, case):
    def peak(length):
        sizes, options = MEMORY_CASES[case](length)
        sizes = {"queries": length, "keys": length, "batch": 1, "heads": 1, "dim": 8} | sizes
        inputs = [x[..., :: 4 if case == "strided" else 1] for x in backend.make(**sizes)]
        with PeakMemory() as memory:
            backend.run(*inputs, **options).sum().backward()
        return memory.peak

    assert peak(6 * BLOCK) < 4 * peak(2 * BLOCK)  # Linear growth gives 3, and quadratic 9.


@pytest.mark.gpu
@triton_only
def test_the_kernels_hold_no_scores():
    """Dispatch does not see what an operator allocates, so this asks the allocator."""
    inputs = TRITON.make(32_768, batch=1, heads=2)
    options = {"bias": randn(32_768), "segments": documents(32_768)[:1], "dropout": 0.1}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    TRITON.run(*inputs, **options).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * inputs[0].nbytes
