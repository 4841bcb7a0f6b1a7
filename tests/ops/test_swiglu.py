import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hyenakit import ops
from hyenakit.ops.dispatch import record_backends
from tests.support import DEVICE, TOLERANCE, relative_error

NAMES = ["x", "w12", "w3", "b12", "b3"]


@pytest.fixture(params=["reference"])
def backend(request):
    return request.param


def make(rows=(2, 43), width=24, hidden=40, features=24, dtype=torch.float32):
    tensors = {
        "x": torch.randn(*rows, width),
        "w12": torch.randn(2 * hidden, width) / width**0.5,
        "w3": torch.randn(features, hidden) / hidden**0.5,
        "b12": torch.randn(2 * hidden),
        "b3": torch.randn(features),
    }
    return {name: x.to(DEVICE, dtype).requires_grad_() for name, x in tensors.items()}


def exact(x, w12, w3, b12=None, b3=None):
    hidden = w3.shape[1]
    both = x.double() @ w12.double().T + (0 if b12 is None else b12.double())
    gate, value = both[..., :hidden], both[..., hidden:]
    return (value * gate / (1 + torch.exp(-gate))) @ w3.double().T + (
        0 if b3 is None else b3.double()
    )


def run(backend, inputs):
    with record_backends() as used:
        y = ops.swiglu(**inputs, backend=backend)
    assert used == {"swiglu": {backend}}
    return y


def assert_matches(got, inputs, grad=None):
    want, tolerance = exact(**inputs), TOLERANCE[got.dtype]
    assert relative_error(got, want) <= tolerance
    trained = [x for x in inputs.values() if x.requires_grad]
    grad = torch.randn_like(got) if grad is None else grad
    got_grads = torch.autograd.grad(got, trained, grad)
    want_grads = torch.autograd.grad(want, trained, grad.double())
    for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
        assert relative_error(got_grad, want_grad) <= 2 * tolerance


@pytest.mark.parametrize("rows", [(), (1,), (2,), (0, 5), (1, 197), (14_113,), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("widths", [(3, 5, 3), (111, 37, 10)], ids=str)
def test_shapes(backend, rows, widths):
    inputs = make(rows, *widths)
    assert_matches(run(backend, inputs), inputs)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("absent", [(), ("b12",), ("b3",), ("b12", "b3")], ids=str)
def test_dtypes_and_biases(backend, dtype, absent):
    inputs = {name: x for name, x in make(dtype=dtype).items() if name not in absent}
    y = run(backend, inputs)
    assert y.dtype == dtype
    assert_matches(y, inputs)


LAYOUTS = {
    "column-major": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.stack((x, x), dim=-1)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
    "odd offset": lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*NAMES, "grad"])
def test_layouts(backend, layout, name):
    inputs = make(rows=(43,)) | {"grad": torch.randn(43, 24, device=DEVICE)}
    inputs[name] = LAYOUTS[layout](inputs[name])
    grad = inputs.pop("grad")
    assert_matches(run(backend, inputs), inputs, grad)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "w12", "w3"])
def test_large_column_major_operands(backend, name):
    inputs = make((9456,), 1536, 2736, 1536, torch.float16)
    inputs[name] = LAYOUTS["column-major"](inputs[name])
    assert_matches(run(backend, inputs), inputs)


@pytest.mark.parametrize("trained", NAMES)
def test_one_input_needs_a_gradient(backend, trained):
    inputs = {name: x.requires_grad_(name == trained) for name, x in make().items()}
    assert_matches(run(backend, inputs), inputs)


def test_backward_twice(backend):
    inputs = make()
    tensors = list(inputs.values())
    before = [x.clone() for x in tensors]
    loss = run(backend, inputs).square().sum()
    first, second = (torch.autograd.grad(loss, tensors, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("widened", [("x", "b3"), ("w12", "w3", "b12")], ids=str)
def test_autocast_with_mixed_dtypes(backend, recompute, widened):
    inputs = make(dtype=torch.bfloat16)
    inputs |= {name: inputs[name].float() for name in widened}
    with torch.autocast(DEVICE, torch.bfloat16):
        y = (
            checkpoint(run, backend, inputs, use_reentrant=False)
            if recompute
            else run(backend, inputs)
        )
    assert y.dtype == torch.bfloat16
    assert_matches(y, inputs)


def test_inference_mode_then_training(backend):
    inputs = make()
    with torch.inference_mode():
        assert relative_error(run(backend, inputs), exact(**inputs)) < 1e-5
    assert_matches(run(backend, inputs), inputs)


def test_compiles_without_a_graph_break(backend):
    inputs = make()
    compiled = torch.compile(ops.swiglu, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(**inputs, backend=backend), inputs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(())),
        ("x", torch.zeros(5, 24, dtype=torch.int64)),
        ("w12", torch.zeros(80, 23)),
        ("w12", torch.zeros(81, 24)),
        ("w12", torch.zeros(80, 24, device="meta")),
        ("w3", torch.zeros(24, 80)),
        ("b12", torch.zeros(40)),
        ("b3", torch.zeros(1, 24)),
    ],
)
def test_errors_name_the_argument(name, value):
    inputs = {name: x.cpu() for name, x in make().items()} | {name: value}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ops.swiglu(**inputs)
