"""What only a GPU can show of the convolutions: graphs, streams, devices and huge tensors."""

import subprocess
import sys

import pytest
import torch

from tests.ops.convolutions import (
    BACKENDS,
    OPS,
    SIGNALS,
    Backend,
    assert_matches,
    backends,
    check,
    first_dtype,
    gradients,
    leaves,
    make,
    random_cotangents,
    run,
    triton_only,
)
from tests.support import ROOT

pytestmark = pytest.mark.gpu


def overwrite(inputs, values):
    with torch.no_grad():
        for name, x in inputs.items():
            x.copy_(values[name])


def assert_graph_replays(op, backend, **sizes):
    """Capture a forward and a backward pass, and replay them on new values."""
    inputs, graph = make(op, backend.dtype, **sizes), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run(op, backend, inputs)
        cotangents = random_cotangents(outputs)
        grads = gradients(inputs, outputs, cotangents)
    for _ in range(2):
        overwrite(inputs, make(op, backend.dtype, **sizes))
        graph.replay()
        assert_matches(op, inputs, outputs, cotangents, grads)


@first_dtype
def test_cuda_graph(op, backend):
    check(op, backend, make(op, backend.dtype))  # cuBLAS and cuFFT cannot start in a capture.
    assert_graph_replays(op, backend)


def capture_first_call(op):
    backend = Backend("triton", BACKENDS["triton"][0])
    assert_graph_replays(op, backend, length=128)
    check(op, backend, make(op, backend.dtype, length=128))


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
def test_the_first_call_of_a_process_can_be_captured(op):
    script = (
        f"import torch, {__name__} as test; torch.manual_seed(0); test.capture_first_call({op!r})"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@first_dtype
def test_a_side_stream(op, backend):
    inputs, values = make(op, backend.dtype), make(op, backend.dtype)
    check(op, backend, values)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A launch on any other stream would read the old values.
        overwrite(inputs, values)
        check(op, backend, inputs)
    stream.synchronize()


@first_dtype
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(op, backend):
    inputs = leaves({name: x.to("cuda:1") for name, x in make(op, backend.dtype).items()})
    outputs, _ = check(op, backend, inputs)
    assert (outputs[0].device.index, torch.cuda.current_device()) == (1, 0)


@backends(slice(-1, None), ["triton"])
def test_fifty_lengths_need_a_handful_of_compiles(op, backend, variants):
    for length in range(170, 220):
        inputs = make(op, backend.dtype, 3, 3, length)
        outputs = run(op, backend, inputs)
        gradients(inputs, outputs, random_cotangents(outputs))
    # One for each alignment of the rows. A plan also readies the pass that leaves out the state.
    assert 1 <= max(map(len, variants.values())) <= 4 * len(outputs)


@triton_only
@pytest.mark.parametrize(("batch", "channels"), [(2, 66_002), (66_002, 2)])
def test_more_rows_than_a_grid_dimension_holds(op, backend, batch, channels):
    inputs = make(op, backend.dtype, batch, channels, 16)
    check(op, backend, inputs)


def assert_outer_channels_match(op, backend, batch, channels, length, channel_major):
    inputs = make(op, backend.dtype, batch, channels, length, bare=True)
    if channel_major:
        inputs |= leaves({"u": inputs["u"].view(channels, batch, length).transpose(0, 1)})
    outputs = run(op, backend, inputs)
    cotangents = random_cotangents(outputs)
    grads = gradients(inputs, outputs, cotangents)

    def ends(x, name="u"):
        return x.detach()[:, [0, -1]] if name in SIGNALS else x.detach()[[0, -1]]

    assert_matches(
        op,
        leaves({name: ends(x, name) for name, x in inputs.items()}),
        [ends(y) for y in outputs],
        [ends(g) for g in cotangents],
        {name: ends(grad, name) for name, grad in grads.items()},
    )


@triton_only
def test_more_than_2_to_the_31_elements(backend):
    """All in one test, so that no two workers hold its 22 GB at once."""
    if torch.cuda.mem_get_info()[0] < 25 * 2**30:
        pytest.skip("needs 25 GB of free GPU memory")
    for op, batch, length in [*((op, 2064, 256) for op in OPS), ("fft_conv", 33, 16_384)]:
        for channel_major in (False, True):
            assert_outer_channels_match(op, backend, batch, 4100, length, channel_major)
            torch.cuda.empty_cache()
