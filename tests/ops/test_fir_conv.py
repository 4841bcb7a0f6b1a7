"""What `fir_conv` alone has: its numbers of taps, its bias and its history."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyenakit.ops.fir_conv.tunings import division
from tests.ops.convolutions import (
    BATCH,
    CHANNELS,
    Backend,
    check,
    every_dtype,
    exact_output,
    first_dtype,
    last_dtype,
    leaves,
    make,
    on_gpu,
    randn,
    run,
    triton_only,
)
from tests.support import TOLERANCE, relative_error, slow_on_a_cpu

OP = "fir_conv"


@first_dtype
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 16, 17, 64, 65, 128, 129, 256])
def test_each_side_of_every_filter_size(backend, taps):
    check(OP, backend, make(OP, backend.dtype, length=592, taps=taps))


@last_dtype
@pytest.mark.parametrize(
    ("taps", "length"), [(16, 63), (16, 65), (16, 4097), (64, 197), (128, 67), (256, 197)]
)
def test_ragged_lengths_shorter_and_longer_than_the_filter(backend, taps, length):
    check(OP, backend, make(OP, backend.dtype, 3, length=length, taps=taps))


@first_dtype
@pytest.mark.parametrize("taps", [7, 128, 256])
@pytest.mark.parametrize(("batch", "length"), [(401, 400), (3, 50_000), on_gpu(1, 2**22)])
@slow_on_a_cpu
def test_rows_split_over_several_programs(backend, batch, length, taps):
    check(OP, backend, make(OP, backend.dtype, batch, 2, length, taps=taps))


@first_dtype
@pytest.mark.parametrize("length", [5200, 8192])
def test_a_batch_that_does_not_divide_a_tile(backend, length):
    check(OP, backend, make(OP, backend.dtype, 7, 2, length, taps=7))


def test_no_length_leaves_a_program_nearly_idle():
    for chunks in range(1, 257):
        programs, steps = division((7, 1024, 64 * chunks), 64, torch.device("cpu"))
        assert programs * 64 >= 7 * math.ceil(chunks / steps)
        assert programs * steps <= math.ceil(7 * chunks / 64) + 1


@first_dtype
def test_only_the_bias_needs_a_gradient(backend):
    inputs = make(OP, backend.dtype)
    check(OP, backend, {name: x.requires_grad_(name == "bias") for name, x in inputs.items()})


def with_history(dtype, length, taps, history_dtype=None):
    history = randn(BATCH, CHANNELS, taps - 1, dtype=history_dtype or dtype)
    return make(OP, dtype, length=length, taps=taps) | leaves({"history": history})


@first_dtype
@pytest.mark.parametrize(("taps", "length"), [(1, 144), (3, 144), (16, 16), (128, 48), (7, 0)])
def test_history(backend, taps, length):
    check(OP, backend, with_history(backend.dtype, length, taps))


@last_dtype
def test_one_step_after_a_float32_history(backend):
    check(OP, backend, with_history(backend.dtype, 1, 7, torch.float32))


@every_dtype
def test_a_filter_beyond_the_range_of_float16(backend):
    inputs = make(OP, backend.dtype)
    inputs |= leaves({"k": inputs["k"] * 1e5, "u": inputs["u"] * 1e-3})
    check(OP, backend, inputs, [torch.randn_like(inputs["u"]) * 3e-3])


@triton_only
@pytest.mark.parametrize("taps", [64, 128, 256])
@pytest.mark.usefixtures("small_card")
def test_plans_for_small_cards(backend, taps):
    check(OP, backend, make(OP, backend.dtype, length=8208, taps=taps))


@triton_only
def test_only_the_reference_takes_more_than_256_taps(backend):
    inputs = make(OP, backend.dtype, length=592, taps=257)
    with pytest.raises(ValueError, match="triton: refuses: takes at most 256 taps; fft_conv"):
        run(OP, backend, inputs)
    check(OP, Backend("reference", backend.dtype), inputs)


@given(length=st.integers(1, 70), taps=st.integers(1, 40))
def test_the_reference_at_any_sizes(length, taps):
    check(OP, Backend("reference", torch.float32), with_history(torch.float32, length, taps))


@triton_only
def test_a_long_input_after_a_history_is_not_copied(backend):
    inputs = make(OP, backend.dtype, 1, 1, 2100, taps=130) | {"history": randn(1, 1, 129)}
    with torch.no_grad():
        [y] = run(OP, backend, inputs)
    assert y.storage_offset() == 0
    assert relative_error(y, exact_output(OP, inputs)) < TOLERANCE[y.dtype]
