"""`swiglu` and `linear` under autograd and `torch.compile`."""

import math
from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from benchmarks import swiglu as benchmark
from hyenakit import ops
from tests.ops.products.cases import (
    DISTINCT,
    FUSED,
    GPU,
    IN_BFLOAT16,
    KERNELS,
    NAMES,
    assert_matches,
    cases,
    check,
    each_argument,
    exact,
    gradients,
    make,
    only,
    run,
)
from tests.ops.test_conv_compile import OperatorCalls
from tests.support import DEVICE, TOLERANCE, relative_error


@each_argument(DISTINCT)
def test_one_input_needs_a_gradient(case, name):
    check(case, {key: x.requires_grad_(key == name) for key, x in make(case).items()})


@cases(DISTINCT)
def test_backward_twice_gives_the_same_bits(case):
    inputs = make(case, (20_000 if GPU else 43,))
    before = [x.clone() for x in inputs.values()]
    y = run(case, inputs)
    grad = torch.randn_like(y)
    first, second = (gradients(y, inputs, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first.values(), second.values()))
    assert all(map(torch.equal, inputs.values(), before))


@cases(FUSED)
def test_a_second_derivative_is_refused(case):
    inputs = make(case)
    y = run(case, inputs)
    grads = gradients(y, inputs, torch.ones_like(y), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        sum(grad.sum() for grad in grads.values()).backward()


@cases([*FUSED, *IN_BFLOAT16])
@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_with_mixed_dtypes(case, recompute):
    inputs = make(case)
    inputs |= {name: inputs[name].float() for name in NAMES[case.op][recompute::2]}
    with torch.autocast(DEVICE, case.dtype):
        y = checkpoint(run, case, inputs, use_reentrant=False) if recompute else run(case, inputs)
    assert y.dtype == case.dtype
    assert_matches(y, inputs)


@cases(DISTINCT)
def test_inference_mode_then_training(case):
    inputs = make(case)
    with torch.inference_mode():
        assert relative_error(run(case, inputs), exact(inputs)) <= TOLERANCE[case.dtype]
    check(case, inputs)


@cases(only("swiglu", KERNELS))
def test_swiglu_saves_half_of_what_eager_does(case):
    inputs = make(case)
    eager = case._replace(backend="reference")
    ours, theirs = (
        benchmark.saved_bytes(lambda case=case: run(case, inputs), inputs.values())
        for case in (case, eager)
    )
    assert ours == theirs // 2 == 2 * 43 * 48 * case.dtype.itemsize


@cases(only("swiglu", KERNELS))
def test_inference_keeps_no_projections(case):
    with torch.no_grad(), OperatorCalls() as calls:
        run(case, make(case))
    ((operator, arguments),) = calls.arguments.items()
    assert operator(*arguments)[1].numel() == 0


@cases(KERNELS)
def test_backward_has_no_separate_sum_or_concatenation(case):
    inputs = make(case)
    y = run(case, inputs)
    grad = torch.randn_like(y)
    with torch.autograd.profiler.profile() as profile:
        gradients(y, inputs, grad)
    calls = Counter(event.name for event in profile.function_events)
    assert calls["aten::sum"] == calls["aten::cat"] == calls["aten::zeros"] == 0
    products = {("swiglu", "triton"): 3, ("swiglu", "cublas"): 4, ("linear", "triton"): 1}
    assert calls["aten::mm"] == products[case.op, case.backend]


@cases(DISTINCT)
def test_new_row_counts_reuse_one_graph(case):
    torch.compiler.reset()
    kernels = case.backend != "reference"
    counter = CompileCounterWithBackend("inductor" if GPU and kernels else "aot_eager")
    compiled = torch.compile(getattr(ops, case.op), fullgraph=True, backend=counter)
    for rows in (43, 50):
        inputs = make(case, (rows,))
        torch._dynamo.mark_dynamic(inputs["x"], 0)
        assert_matches(compiled(**inputs, backend=case.backend), inputs)
    assert counter.frame_count == 1
    assert {f"ops.hyenakit.{case.op}" in graph.code for graph in counter.graphs} == {kernels}


@pytest.mark.gpu
@cases(FUSED)
def test_auto_compiles_to_the_backend_that_it_explains(case):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(ops, case.op), fullgraph=True, backend=counter)
    for rows in (4100, 4200, 4300):
        inputs = make(case, (rows,), hidden=512)
        assert_matches(compiled(**inputs), inputs)
    kernels = ops.explain(case.op, **inputs).chosen != "reference"
    assert counter.frame_count <= 2  # One for the first row count, and one for any.
    assert {f"ops.hyenakit.{case.op}" in graph.code for graph in counter.graphs} == {kernels}


@cases(FUSED)
def test_operators_pass_opcheck(case):
    with OperatorCalls() as calls:
        check(case, make(case))
    (forward, inputs), (backward, saved) = calls.arguments.items()
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), inputs)
    saved = tree_map_only(torch.Tensor, torch.Tensor.detach, saved)
    for operator, arguments in [(forward, inputs), (backward, saved)]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("rows", "place", "copies"), [((48,), 0, 0), ((3, 16), 0, 0), ((3, 15), 1, 1)]
)
@cases(only("linear", KERNELS))
def test_a_transposed_gradient_is_copied_only_if_it_is_no_matrix(case, rows, place, copies):
    inputs = make(case, rows)
    y = run(case, inputs)
    grad = torch.randn_like(y).movedim(-1, place).contiguous().movedim(place, -1)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        got = gradients(y, inputs, grad)
    copied = [event.input_shapes[0] for event in profiler.events() if event.name == "aten::copy_"]
    assert sum(math.prod(shape) == grad.numel() for shape in copied) == copies
    assert_matches(y, inputs, grad, got)
