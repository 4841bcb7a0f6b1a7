"""The backends of attention, random inputs for them, and the comparison with the oracle."""

from dataclasses import dataclass

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.attention.blocks import BLOCK
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.usage import record_backends
from tests.ops.attention.oracle import exact
from tests.support import DEVICE, TOLERANCE, relative_error

GPU = DEVICE == "cuda"


@dataclass(frozen=True)
class Backend:
    name: str
    dtypes: tuple[torch.dtype, ...]  # Tests that need only one take the first.
    long: int  # A ragged length of more than one block of queries.

    def make(
        self, queries, keys=None, *, batch=2, heads=2, kv_heads=0, dim=16, value_dim=0, dtype=None
    ):
        keys, kv_heads = queries if keys is None else keys, kv_heads or heads
        shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
        return [randn(batch, *shape, dtype=dtype or self.dtypes[0]) for shape in shapes]

    def run(self, *args, **options):
        with record_backends() as used:
            out = ops.attention(*args, **options, backend=self.name)
        assert used == {"attention": {self.name}}
        return out

    def check(self, q, k, v, grad=None, **options):
        got = self.run(q, k, v, **options)
        assert got.dtype == q.dtype
        assert_matches(got, exact(q, k, v, **options), [q, k, v, options.get("bias")], grad)
        return got


HALF = (torch.bfloat16, torch.float16)
TRITON = Backend("triton", HALF if GPU else (torch.float16,), long=300 if GPU else 70)
SDPA = Backend("sdpa", (torch.float32, *HALF), long=BLOCK + 44)
REFERENCE = Backend("reference", (torch.float32, *HALF), long=BLOCK + 44)

_NO_TRITON = triton_support.unavailable(torch.device(DEVICE))
triton_only = pytest.mark.skipif(_NO_TRITON is not None, reason=str(_NO_TRITON))


def cases(names="", rows=((),), *, triton=None, dtypes=False):
    """Parametrise a test by `backend`, by `names`, and by each `dtype` if `dtypes`.

    The interpreter is slow and so is compiling, so `triton` may list the rows for that backend.
    """
    names, rows = names.split(), list(rows)
    params = []
    for backend in (TRITON, SDPA, REFERENCE):
        marks = [triton_only] if backend is TRITON else []
        for row in triton if backend is TRITON and triton is not None else rows:
            for dtype in [[dtype] for dtype in backend.dtypes] if dtypes else [[]]:
                values = [*([row] if len(names) == 1 else row), *dtype]
                label = "-".join(map(str, [backend.name, *values]))
                params.append(pytest.param(backend, *values, id=label, marks=marks))
    return pytest.mark.parametrize(("backend", *names, *["dtype"] * dtypes), params)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def integers(values):
    return torch.tensor(values, device=DEVICE)


def documents(length):
    """Two rows with padding at either end, and a value that comes back as a new document."""
    rows = integers([[-1, 0, 0, 1, 0, 0], [7, 7, 7, 3, -1, -1]])
    return rows[:, torch.arange(length) * 6 // length]


def assert_matches(got, want, inputs, grad=None):
    """Compare the outputs, then the gradients of those inputs that need one."""
    tolerance = TOLERANCE[got.dtype]
    assert relative_error(got, want) <= tolerance
    inputs = [x for x in inputs if x is not None and x.requires_grad]
    grad = torch.randn_like(got) if grad is None else grad
    got_grads = torch.autograd.grad(got, inputs, grad)
    want_grads = torch.autograd.grad(want, inputs, grad.double())
    for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
        if want_grad.double().norm() < 1e-9:  # A softmax over one key is constant.
            assert got_grad.norm() <= tolerance * grad.norm()
        else:
            assert relative_error(got_grad, want_grad) <= 2 * tolerance
