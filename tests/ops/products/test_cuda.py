"""What only a GPU can show of `swiglu` and `linear`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops.products.cases import (
    KERNELS,
    assert_matches,
    cases,
    check,
    gradients,
    make,
    randn,
    run,
)
from tests.support import DEVICE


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
def test_fifty_row_counts_need_a_handful_of_compiles(case, variants):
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
