"""What the tests of `swiglu` and `linear` share: backends, inputs and float64 maths.

On a GPU, each combination of dtype, biases, layout and alignment is compiled apart. Tests stay
quick by keeping to the defaults here in every respect but the one that they test.
"""

from typing import NamedTuple

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.usage import record_backends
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
