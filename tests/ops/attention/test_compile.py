"""Attention under `torch.compile`, and the operators that it sees."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

from hyenakit import ops
from tests.ops.attention.cases import (
    GPU,
    TRITON,
    assert_matches,
    cases,
    documents,
    integers,
    randn,
    triton_only,
)
from tests.ops.attention.oracle import exact
from tests.ops.test_conv_compile import OperatorCalls


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_mask(length):
    masks = {"bias": randn(length, length), "segments": documents(length)}
    return masks | {"causal": True, "window": 5, "key_lengths": integers([length, length - 2])}


@cases("masked", [False, True], triton=[])
def test_compiles_without_a_graph_break(backend, masked):
    inputs = backend.make(backend.long if masked else 43, kv_heads=1)
    options = every_mask(backend.long) if masked else {"causal": True}
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    got = compiled(*inputs, **options, backend=backend.name)
    assert_matches(got, exact(*inputs, **options), [*inputs, options.get("bias")])


@triton_only
def test_new_lengths_reuse_one_graph():
    counter = CompileCounterWithBackend("inductor" if GPU else "aot_eager")
    compiled = torch.compile(ops.attention, fullgraph=True, backend=counter)
    for length in (19, 25, 35):
        inputs, options = TRITON.make(length, heads=1), every_mask(length)
        got = compiled(*inputs, **options, backend="triton")
        assert_matches(got, exact(*inputs, **options), [*inputs, options["bias"]])
    assert counter.frame_count <= 2  # One for the first length, and one for any.
    assert all("ops.hyenakit.attention" in graph.code for graph in counter.graphs)


@pytest.mark.gpu
@triton_only
def test_auto_compiles_once_on_each_side_of_its_rule():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ops.attention, fullgraph=True, backend=counter)
    for length in (40, 48, 56, 4096, 4104):
        inputs = TRITON.make(length, batch=1, dim=128)
        assert_matches(compiled(*inputs), exact(*inputs), inputs)
    assert counter.frame_count <= 3


@triton_only
def test_operators_pass_opcheck():
    with OperatorCalls() as calls:
        TRITON.run(*TRITON.make(9, heads=1), **every_mask(9), dropout=0.1).sum().backward()
    assert len(calls.arguments) == 3
    for operator, arguments in calls.arguments.items():
        if operator is not torch.ops.hyenakit.attention.default:
            arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
