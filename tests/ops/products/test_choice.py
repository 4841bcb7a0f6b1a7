"""Which backend of `swiglu` and `linear` runs, and what each refuses."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from hyenakit import ops
from hyenakit.ops.runtime import triton_support
from tests.ops.products.cases import (
    KERNELS,
    NAMES,
    Case,
    cases,
    make,
    run,
)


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
