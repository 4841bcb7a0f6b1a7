"""What `modal_conv` alone has: its modes, its state, and its chunks and tiles."""

import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyenakit.ops.runtime.cards import Card
from tests.ops.convolutions import (
    CHANNELS,
    SIGNALS,
    Backend,
    assert_matches,
    backends,
    check,
    every_dtype,
    first_dtype,
    last_dtype,
    leaves,
    make,
    on_gpu,
    run,
    triton_only,
)
from tests.support import DEVICE

OP = "modal_conv"


@first_dtype
@pytest.mark.parametrize("modes", [1, 3, 32, 33, 64])
def test_complex_modes(backend, modes):
    (_, state), _ = check(OP, backend, make(OP, backend.dtype, modes=modes))
    assert state.dtype == torch.complex64


@first_dtype
@pytest.mark.parametrize("modes", [1, 3, 64, 65, 128])
def test_real_modes(backend, modes):
    (_, state), _ = check(OP, backend, make(OP, backend.dtype, modes=modes, real=True))
    assert state.dtype == torch.float32


@last_dtype
@pytest.mark.parametrize(("modes", "real"), [(64, False), (15, True)])
def test_other_modes_along_one_sample(backend, modes, real):
    check(OP, backend, make(OP, backend.dtype, 1, length=4241, modes=modes, real=real))


@first_dtype
@pytest.mark.parametrize("name", ["log_poles", "residues", "state"])
def test_one_real_argument_among_complex_ones(backend, name):
    inputs = make(OP, backend.dtype)
    check(OP, backend, inputs | leaves({name: inputs[name].real}))


@first_dtype
def test_lazily_conjugated_arguments(backend):
    inputs = make(OP, backend.dtype)
    inputs |= leaves({name: x.conj() for name, x in inputs.items()})
    y, state = run(OP, backend, inputs)
    assert_matches(OP, inputs, (y, state), [torch.randn_like(y), torch.randn_like(state).conj()])


# A chunk has 64 positions. A tile has 512 from each of 8 samples, or 4096 from one.
@first_dtype
@pytest.mark.parametrize(
    ("batch", "length"),
    [(2, 64), (8, 512), (9, 1024), (7, 576), (1, 64), (1, 4096), (2, 8192), on_gpu(1, 2**20)],
)
def test_whole_chunks_and_tiles(backend, batch, length):
    check(OP, backend, make(OP, backend.dtype, batch, length=length, channels=3))


@last_dtype
@pytest.mark.parametrize(
    ("batch", "length"), [(3, 63), (3, 65), (7, 511), (7, 513), (1, 4095), (1, 4097)]
)
def test_each_side_of_a_chunk_or_tile(backend, batch, length):
    check(OP, backend, make(OP, backend.dtype, batch, length=length, channels=3))


@first_dtype
@pytest.mark.parametrize(("batch", "length"), [(65, 2048), on_gpu(3, 16 * 4096)])
def test_a_batch_split_over_several_programs(backend, batch, length):
    check(OP, backend, make(OP, backend.dtype, batch, CHANNELS // 2, length))


@first_dtype
@pytest.mark.parametrize("length", [48, 144, 512])
@pytest.mark.parametrize("used", ["output", "state"])
def test_the_gradient_through_one_result_alone(backend, used, length):
    inputs = make(OP, backend.dtype, length=length)
    y, state = run(OP, backend, inputs)
    cotangents = (
        [torch.randn_like(y), None] if used == "output" else [None, torch.randn_like(state)]
    )
    assert_matches(OP, inputs, (y, state), cotangents)


@first_dtype
@pytest.mark.parametrize("trained", ["state", "residues"])
def test_only_the_state_or_residues_need_a_gradient(backend, trained):
    inputs = make(OP, backend.dtype)
    check(OP, backend, {name: x.requires_grad_(name == trained) for name, x in inputs.items()})


def in_pieces(backend, inputs, lengths):
    """The outputs of one call per piece, each continuing from the state of the one before."""
    ys, state = [], inputs["state"]
    for piece in zip(*(inputs[name].split(lengths, -1) for name in SIGNALS), strict=True):
        piece = {name: x.contiguous() for name, x in zip(SIGNALS, piece, strict=True)}
        y, state = run(OP, backend, inputs | piece | {"state": state})
        ys.append(y)
    return torch.cat(ys, -1), state


@last_dtype
@pytest.mark.parametrize("lengths", [[64, 128], [67, 0, 3, 131]], ids=str)
def test_a_sequence_in_pieces_equals_the_whole(backend, lengths):
    inputs = make(OP, backend.dtype, length=sum(lengths))
    assert_matches(OP, inputs, in_pieces(backend, inputs, lengths))


@given(
    lengths=st.lists(st.integers(0, 400), min_size=1, max_size=4).filter(sum), real=st.booleans()
)
def test_the_reference_in_any_pieces(lengths, real):
    inputs = make(OP, torch.float32, length=sum(lengths), real=real)
    assert_matches(OP, inputs, in_pieces(Backend("reference", torch.float32), inputs, lengths))


@every_dtype
def test_a_state_beyond_the_range_of_float16(backend):
    inputs = make(OP, backend.dtype)
    inputs |= leaves({"state": inputs["state"] * 1e5, "residues": inputs["residues"] * 1e-5})
    check(OP, backend, inputs)


EXTREME_POLES = {
    "on the unit circle": [0, 0.001j, 0.3j, 3.1j],
    "near zero": [-4 + 1j, -20, -1e5 + 2j, -1e30],
}


def with_poles(inputs, log_poles):
    log_poles = torch.tensor(log_poles, dtype=torch.complex64, device=DEVICE)
    return inputs | leaves({"log_poles": log_poles.repeat(len(inputs["log_poles"]), 1)})


@backends(names=["reference"])
@pytest.mark.parametrize("poles", EXTREME_POLES)
def test_extreme_poles_in_float32(backend, poles):
    inputs = with_poles(make(OP, backend.dtype, 1, 2, 100_000), EXTREME_POLES[poles])
    assert_matches(OP, inputs, run(OP, backend, inputs), tolerance=1e-4)


@backends(names=["reference"])
@pytest.mark.parametrize("length", [1, 63])
@pytest.mark.parametrize("poles", ["real", "complex", *EXTREME_POLES])
def test_less_than_a_chunk_with_no_state(backend, poles, length):
    inputs = make(OP, backend.dtype, length=length, rows=CHANNELS // 2, real=poles == "real")
    del inputs["state"]
    check(
        OP, backend, with_poles(inputs, EXTREME_POLES[poles]) if poles in EXTREME_POLES else inputs
    )


@triton_only
@pytest.mark.parametrize("poles", EXTREME_POLES)
@pytest.mark.parametrize("length", [8192, on_gpu(100_000)])
def test_extreme_poles_in_half_precision(backend, poles, length):
    check(OP, backend, with_poles(make(OP, backend.dtype, 1, length=length), EXTREME_POLES[poles]))


@triton_only
@pytest.mark.parametrize("modes", [32, 64])
@pytest.mark.usefixtures("small_card")
def test_plans_for_small_cards(backend, modes):
    check(OP, backend, make(OP, backend.dtype, 8, length=1024, modes=modes))


@triton_only
@pytest.mark.parametrize(("modes", "real"), [(65, False), (129, True)])
def test_only_the_reference_takes_a_larger_state(backend, modes, real):
    inputs = make(OP, backend.dtype, modes=modes, real=real)
    with pytest.raises(ValueError, match="triton: refuses: takes at most 128 real or 64 complex"):
        run(OP, backend, inputs)
    check(OP, Backend("reference", backend.dtype), inputs)


@triton_only
def test_a_card_with_99_kb_leaves_wide_states_to_the_reference(backend, monkeypatch):
    kernels = importlib.import_module("hyenakit.ops.modal_conv.triton_backend")
    monkeypatch.setattr(kernels, "card", lambda device: Card(89, 99 * 1024, processors=1))
    check(OP, backend, make(OP, backend.dtype, modes=32))
    with pytest.raises(ValueError, match="at most 64 real or 32 complex modes"):
        run(OP, backend, make(OP, backend.dtype, modes=33))
