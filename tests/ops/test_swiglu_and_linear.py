"""Every backend of `swiglu` and `linear`, held to float64 maths.

On a GPU, each combination of dtype, biases, layout and alignment is compiled apart. Tests stay
quick by keeping to the defaults here in every respect but the one that they test.
"""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from benchmarks import swiglu as benchmark
from hyenakit import ops
from hyenakit.ops import launch, triton_support
from hyenakit.ops.dispatch import record_backends
from tests.ops.test_conv_compile import OperatorCalls
from tests.support import DEVICE, TOLERANCE, relative_error

GPU = DEVICE == "cuda"
NAMES = {"swiglu": ["x", "w12", "w3", "b12", "b3"], "linear": ["x", "weight", "bias"]}


class Case(NamedTuple):
    op: str
    backend: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.op}-{self.backend}-{str(self.dtype).removeprefix('torch.')}"


def cases(rows):
    return pytest.mark.parametrize("case", rows, ids=str)


def only(op, rows):
    return [case for case in rows if case.op == op]


# A new backend joins every test by a row here.
_KERNELS = [("swiglu", "triton"), ("swiglu", "cublas"), ("linear", "triton")]
KERNELS = [Case(*row, torch.float16) for row in _KERNELS if triton_support.INSTALLED]
FUSED = [case for case in KERNELS if case.backend == "triton"]
REFERENCES = [Case(op, "reference", torch.float32) for op in NAMES]
ALL = REFERENCES + KERNELS
# "cublas" shares its operators and its epilogue with "triton", and the interpreter is slow.
DISTINCT = ALL if GPU else REFERENCES + FUSED
IN_BFLOAT16 = [case._replace(dtype=torch.bfloat16) for case in (ALL if GPU else REFERENCES)]


def each_argument(rows):
    pairs = [(case, name) for case in rows for name in NAMES[case.op]]
    return pytest.mark.parametrize(("case", "name"), pairs, ids=str)


def randn(*shape, dtype, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


def make(case, rows=(43,), width=32, hidden=48, features=16):
    shapes = {
        "swiglu": [(2 * hidden, width), (features, hidden), (2 * hidden,), (features,)],
        "linear": [(features, width), (features,)],
    }[case.op]
    scales = [max(shape[1], 1) ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
    tensors = [randn(*rows, width, dtype=case.dtype)]
    tensors += [randn(*s, dtype=case.dtype, scale=c) for s, c in zip(shapes, scales, strict=True)]
    return {name: x.requires_grad_() for name, x in zip(NAMES[case.op], tensors, strict=True)}


def exact_linear(x, weight, bias=None):
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def exact_swiglu(x, w12, w3, b12=None, b3=None):
    both, hidden = exact_linear(x, w12, b12), w3.shape[1]
    gate, value = both[..., :hidden], both[..., hidden:]
    return exact_linear(value * gate * (1 + torch.tanh(gate / 2)) / 2, w3, b3)


def exact(inputs):
    return (exact_swiglu if "w12" in inputs else exact_linear)(**inputs)


def run(case, inputs):
    with record_backends() as used:
        y = getattr(ops, case.op)(**inputs, backend=case.backend)
    assert used == {case.op: {case.backend}}
    return y


def gradients(y, inputs, grad, **options):
    trained = {name: x for name, x in inputs.items() if x.requires_grad}
    grads = torch.autograd.grad(y, list(trained.values()), grad.to(y.dtype), **options)
    return dict(zip(trained, grads, strict=True))


def assert_matches(y, inputs, grad=None, grads=None):
    want, tolerance = exact(inputs), TOLERANCE[y.dtype]
    assert relative_error(y, want) <= tolerance
    grad = randn(*y.shape, dtype=y.dtype) if grad is None else grad
    grads = grads or gradients(y, inputs, grad)
    for name, want_grad in gradients(want, inputs, grad).items():
        assert relative_error(grads[name], want_grad) <= 2 * tolerance, name
    return grads


def check(case, inputs, grad=None):
    y = run(case, inputs)
    assert y.dtype == case.dtype
    return assert_matches(y, inputs, grad)


@pytest.fixture
def many_processors(monkeypatch):
    """Make the interpreter deal out work as a GPU does."""
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(processors=6))


# Values


@cases(ALL)
@pytest.mark.parametrize("rows", [(), (0, 5), (2, 3, 4)], ids=str)
def test_leading_dimensions(case, rows):
    check(case, make(case, rows))


@cases(ALL)
@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 5, 3), (111, 37, 10)], ids=str)
def test_widths_that_are_not_multiples_of_8(case, widths):
    check(case, make(case, (43,), *widths))


@cases(KERNELS)
@pytest.mark.usefixtures("many_processors")
def test_several_tiles_in_every_direction(case):
    sizes = (272, 272, 144) if case.backend == "triton" else (32, 272, 272)
    check(case, make(case, (129 if case.backend == "triton" else 65,), *sizes))


@cases(DISTINCT)
@pytest.mark.usefixtures("many_processors")
def test_many_rows(case):
    """They span two bands of tiles, and `linear` splits them among programs."""
    check(case, make(case, (14_113 if GPU else 1_100 if case.op == "swiglu" else 2_100,)))


@cases(FUSED)
@pytest.mark.usefixtures("small_card")
def test_a_card_without_tensor_descriptors(case):
    inputs = make(case, (131,), 40, 72, 136)
    check(case, inputs | {"x": LAYOUTS["column-major"](inputs["x"])})


@cases([*IN_BFLOAT16, *(case._replace(dtype=torch.float16) for case in REFERENCES)])
def test_other_dtypes(case):
    check(case, make(case))


@cases(DISTINCT)
def test_every_choice_of_biases(case):
    for absent in [("b12",), ("b3",), ("b12", "b3")] if case.op == "swiglu" else [("bias",)]:
        check(case, {name: x for name, x in make(case).items() if name not in absent})


@cases(only("swiglu", DISTINCT))
def test_saturated_gates(case):
    inputs = make(case)
    with torch.no_grad():
        inputs["b12"][:48] = torch.linspace(-200, 200, 48)
    check(case, inputs)


@cases(KERNELS)
def test_a_nan_stays_in_its_row(case):
    inputs = make(case)
    with torch.no_grad():
        want = exact(inputs)
        inputs["x"][0, 0] = torch.nan
        y = run(case, inputs)
    assert y[0].isnan().all()
    assert relative_error(y[1:], want[1:]) <= TOLERANCE[case.dtype]


# Layouts

LAYOUTS = {
    "column-major": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.stack((x, x), dim=-1)[..., 0],
    "narrowed": lambda x: F.pad(x, (0, 16), value=torch.nan)[..., :-16],
    "expanded": lambda x: x[:1].expand_as(x),
    "odd offset": lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view_as(x),
}


@cases(ALL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(case, layout):
    inputs = {name: LAYOUTS[layout](x) for name, x in make(case).items()}
    check(case, inputs, LAYOUTS[layout](randn(43, 16, dtype=case.dtype)))


def check_one_column_major(case, name, rows, *widths):
    inputs = make(case, (rows,), *widths) | {"grad": randn(rows, widths[-1], dtype=case.dtype)}
    inputs[name] = LAYOUTS["column-major"](inputs[name])
    grad = inputs.pop("grad")
    return inputs, check(case, inputs, grad)


@cases(only("linear", KERNELS))
@pytest.mark.parametrize("name", ["x", "weight", "grad"])
def test_the_bias_gradient_sums_the_right_operand(case, name):
    """All is square, so that the wrong operand or axis would fit too."""
    inputs, grads = check_one_column_major(case, name, 48, 48, 48, 48)
    assert {name: grad.stride() for name, grad in grads.items()} == {
        name: x.stride() for name, x in inputs.items()
    }


@pytest.mark.gpu
@cases(KERNELS)
def test_large_column_major_operands(case):
    for name in [*(name for name in NAMES[case.op] if not name.startswith("b")), "grad"]:
        check_one_column_major(case, name, 9456, 1536, 2736, 2736)


@pytest.mark.gpu
@cases(only("linear", KERNELS))
def test_a_tall_column_major_input(case):
    check_one_column_major(case, "x", 65_536, 768, 768, 768)


# Autograd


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
    with pytest.raises(RuntimeError, match="no autograd formula"):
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


# Compiling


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


# Choosing a backend


@pytest.mark.skipif(not KERNELS, reason="needs Triton")
@pytest.mark.parametrize(
    ("op", "major", "rows", "width", "dtype", "chosen"),
    [
        ("swiglu", 9, 9456, 1536, torch.float16, "triton"),
        ("swiglu", 9, 8192, 4096, torch.float16, "cublas"),
        ("swiglu", 8, 9456, 1536, torch.float16, "cublas"),
        ("swiglu", 9, 64, 1536, torch.float16, "reference"),
        ("swiglu", 9, 9456, 1536, torch.float32, "reference"),
        ("linear", 9, 65536, 768, torch.float16, "triton"),
        ("linear", 9, 64, 768, torch.float16, "reference"),
        ("linear", 8, 65536, 768, torch.float16, "reference"),
    ],
    ids=str,
)
def test_auto_on_a_gpu(monkeypatch, op, major, rows, width, dtype, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(triton_support, "CAN_BUILD", True)
    shapes = [(8192, width), (width, 4096)] if op == "swiglu" else [(width, width), (width,)]
    with FakeTensorMode():
        options = {"device": "cuda", "dtype": dtype, "requires_grad": True}
        tensors = [torch.empty(shape, **options) for shape in [(rows, width), *shapes]]
        assert ops.explain(op, *tensors).chosen == chosen


@cases(KERNELS)
def test_auto_never_takes_the_interpreter(case):
    inputs = {name: x.cpu() for name, x in make(case, (50_000,)).items()}
    assert ops.explain(case.op, **inputs).chosen == "reference"


@cases(KERNELS)
def test_kernels_refuse_float32_and_empty_weights(case):
    with pytest.raises(ValueError, match="needs bfloat16 or float16 input"):
        run(case, make(case._replace(dtype=torch.float32)))
    with pytest.raises(ValueError, match="not empty"):
        run(case, make(case, width=0))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        *((op, "x", torch.zeros(())) for op in NAMES),
        *((op, "x", torch.zeros(5, 32, dtype=torch.int64)) for op in NAMES),
        ("swiglu", "w12", torch.zeros(96, 31)),
        ("swiglu", "w12", torch.zeros(97, 32)),
        ("swiglu", "w12", torch.zeros(96, 32, device="meta")),
        ("swiglu", "w3", torch.zeros(16, 96)),
        ("swiglu", "b12", torch.zeros(48)),
        ("swiglu", "b3", torch.zeros(1, 16)),
        ("linear", "weight", None),
        ("linear", "weight", torch.zeros(32, 16)),
        ("linear", "bias", torch.zeros(32)),
        ("linear", "bias", torch.zeros(16, device="meta")),
    ],
)
def test_errors_name_the_argument(op, name, value):
    inputs = {name: x.cpu() for name, x in make(Case(op, "auto", torch.float32)).items()}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        getattr(ops, op)(**inputs | {name: value})


# The benchmarks


@pytest.mark.parametrize("autocast", [False, True])
def test_the_swiglu_benchmark_compares_like_with_like(autocast):
    with torch.compiler.set_stance("force_eager"):
        problem = benchmark.swiglu_problem((43, 32, 48), autocast, "cpu", backends=["auto"])
        assert set(problem.peers) == {"eager", "torch.compile", "hyenakit auto"}
        for name, peer in problem.peers.items():
            assert 0 < problem.error(name) < 2 * TOLERANCE[problem.grad.dtype]
            assert all(grad.abs().sum() > 0 for grad in peer.with_backward(problem.grad)())


# What only a GPU can show


@pytest.mark.gpu
@cases(KERNELS)
def test_a_cuda_graph_on_a_side_stream(case):
    inputs, graph = make(case), torch.cuda.CUDAGraph()
    grad = randn(43, 16, dtype=case.dtype)
    check(case, make(case))  # cuBLAS cannot start in a capture.
    with torch.cuda.graph(graph):
        y = run(case, inputs)
        grads = gradients(y, inputs, grad)
    for _ in range(2):
        for name, x in make(case).items():
            inputs[name].detach().copy_(x.detach())
        graph.replay()
        assert_matches(y, inputs, grad, grads)


@pytest.mark.gpu
@cases(KERNELS)
def test_a_new_thread(case):
    """It has no CUDA context until something asks for one."""
    inputs = make(case)
    check(case, inputs)
    with ThreadPoolExecutor(1) as pool:
        assert_matches(pool.submit(run, case, inputs).result(), inputs)


@pytest.mark.gpu
@cases(KERNELS)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(case):
    inputs = {name: x.to("cuda:1") for name, x in make(case).items()}
    check(case, inputs, randn(43, 16, dtype=case.dtype).to("cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@cases(KERNELS)
def test_fifty_row_counts_need_a_handful_of_compiles(case, monkeypatch):
    from triton.runtime.jit import JITFunction

    start, variants = JITFunction.run, defaultdict(set)

    def spy(kernel, *args, **kwargs):
        compiled = start(kernel, *args, **kwargs)
        variants[compiled.name].add(compiled.hash)
        return compiled

    monkeypatch.setattr(JITFunction, "run", spy)
    for rows in range(170, 220):
        run(case, make(case, (rows,))).sum().backward()
    assert 1 <= max(map(len, variants.values())) <= 2


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    """Only the last rows have a gradient. All in one test, so that one worker holds its 22 GB."""
    if not KERNELS or torch.cuda.mem_get_info()[0] < 25 * 2**30:
        pytest.skip("needs Triton and 25 GB of free GPU memory")
    rows, last = 2**19 + 128, slice(-43, None)
    for case in KERNELS:
        inputs = make(case, hidden=4096, features=16 if case.op == "swiglu" else 4096)
        x = torch.randn(rows, 32, device=DEVICE, dtype=case.dtype, requires_grad=True)
        y = run(case, inputs | {"x": x})
        grad = torch.zeros_like(y)
        grad[last].normal_()
        grads = gradients(y, inputs | {"x": x}, grad)
        grads["x"] = grads["x"][last]
        assert_matches(y[last], inputs | {"x": x[last]}, grad[last], grads)
        del y, grad, grads
        torch.cuda.empty_cache()
