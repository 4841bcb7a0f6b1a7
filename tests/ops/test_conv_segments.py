"""Packed or padded, each document gets the outputs and gradients that it would get alone."""

from itertools import groupby

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.convolutions import (
    SIGNALS,
    Backend,
    assert_matches,
    check,
    first_dtype,
    gradients,
    leaves,
    make,
    randn,
    random_cotangents,
    run,
)
from tests.support import DEVICE

CARRIED = ("state", "history")


def pack(*rows):
    """Segments from each row's (value, length) runs."""
    return torch.tensor([[v for v, n in row for _ in range(n)] for row in rows], device=DEVICE)


SEGMENTS = pack(
    [(-1, 3), (5, 17), (0, 1), (5, 16), (-1, 2), (5, 33), (-1, 8)],
    [(-1, 10), (0, 65), (-1, 5)],
    [(-1, 80)],
    [(2, 80)],
)


def each_alone(exact):
    """The oracle on one document after another."""

    def packed(segments, **inputs):
        rows, states = [], []
        for b, row in enumerate(segments.tolist()):
            own = {k: x[b : b + 1] for k, x in inputs.items() if k in (*CARRIED, "dropout_mask")}
            y, start = 0 * inputs["u"][b : b + 1], 0
            state = own.get("state")
            for value, run_of in groupby(row):
                end = start + len(list(run_of))
                if value != -1:
                    here = {k: inputs[k][b : b + 1, :, start:end] for k in SIGNALS if k in inputs}
                    shared = {k: x for k, x in inputs.items() if k not in CARRIED}
                    out, *final = exact(**shared | own | here)
                    y = y + F.pad(out, (start, len(row) - end))
                    state = final[0] if final else None
                    own = {k: x for k, x in own.items() if k not in CARRIED}
                start = end
            rows.append(y)
            states.append(state)
        return (torch.cat(rows), torch.cat(states)) if "state" in inputs else (torch.cat(rows),)

    return packed


@pytest.fixture
def packed_oracle(op):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, op, each_alone(getattr(oracle, op)))
        yield


def every_option(op, dtype, segments):
    batch, length = segments.shape
    inputs = make(op, dtype, batch, 2, length) | {"segments": segments}
    if op == "fft_conv":
        options = {"activation": "silu", "dropout_mask": 1 + randn(batch, 2) / 4}
        return inputs | options | leaves({"k_future": randn(2, 9) / 3})
    return inputs | (leaves({"history": randn(batch, 2, 6)}) if op == "fir_conv" else {})


@first_dtype
@pytest.mark.usefixtures("packed_oracle")
def test_documents_equal_each_alone(op, backend):
    (y, *_), _ = check(op, backend, every_option(op, backend.dtype, SEGMENTS))
    assert not y.mT[SEGMENTS == -1].any()


@settings(max_examples=10)
@given(runs=st.lists(st.tuples(st.integers(-1, 1), st.integers(1, 40)), min_size=1, max_size=5))
def test_any_documents(op, runs):
    segments = pack([*runs, (1, 1)], [(0, 1 + sum(n for _, n in runs))])
    inputs = every_option(op, torch.float32, segments)
    outputs = run(op, Backend("reference", torch.float32), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, op, each_alone(getattr(oracle, op)))
        assert_matches(op, inputs, outputs)


@first_dtype
def test_other_documents_and_padding_change_no_bit(op, backend):
    inputs = every_option(op, backend.dtype, SEGMENTS[:2])
    spoiled = (SEGMENTS[:2] == -1)[:, None].clone()
    spoiled[0, 0, 20:37] = True
    changed = inputs | leaves({k: inputs[k].masked_fill(spoiled, torch.nan) for k in SIGNALS})
    first, second = (run(op, backend, x)[:1] for x in (inputs, changed))
    cotangents, kept = random_cotangents(first), ~spoiled.expand_as(first[0])
    assert torch.equal(first[0][kept], second[0][kept])
    grads = gradients(inputs, first, cotangents), gradients(changed, second, cotangents)
    assert all(torch.equal(grads[0][k][kept], grads[1][k][kept]) for k in SIGNALS)


@first_dtype
def test_nothing_but_padding(op, backend):
    inputs = every_option(op, backend.dtype, SEGMENTS[2:3])
    y, *state = run(op, backend, inputs)
    assert y.shape == inputs["u"].shape
    assert not y.any()
    assert all(torch.equal(x, inputs["state"]) for x in state)
    assert not any(g.any() for g in gradients(inputs, [y], random_cotangents([y])).values())


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        (SEGMENTS[:, 1:], r"segments must have shape \(batch=4, length=80\)"),
        (SEGMENTS >= 0, "segments must be integer, got torch.bool"),
        (SEGMENTS.float(), "segments must be integer"),
    ],
    ids=["shape", "boolean", "float"],
)
def test_bad_segments_are_named(op, segments, message):
    inputs = make(op, torch.float32, 4, 2, 80) | {"segments": segments}
    with pytest.raises((TypeError, ValueError), match=message):
        run(op, Backend("reference", torch.float32), inputs)
