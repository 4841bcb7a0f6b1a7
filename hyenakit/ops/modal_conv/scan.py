"""The recurrence state = decay * state + added over the 64 chunks of a tile.

The chunks form 8 stretches of 8. Column 8 * i + s of a tile is the chunk of stretch s whose index
is i with its three bits reversed. So the two halves of the columns are the even and the odd
chunks, again and again, and a thread finds both in its own registers: `fold` and `unfold` move
nothing between threads. Stretches are samples of their own, or follow each other along one
sample, and only then does `chain` cross threads.

What a run of chunks adds is a pair of tiles. Among packed documents it has a third part, an
integer with a bit for each column: whether the state that enters that run comes out of it too.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.arithmetic import has_bit
from hyenakit.ops.modal_conv import tunings
from hyenakit.ops.modal_conv.modes import select, summed, times_plus

STRETCHES, ROWS = tl.constexpr(tunings.STRETCHES), tl.constexpr(tunings.ROWS)
STRETCH = tl.constexpr(tunings.ROWS // tunings.STRETCHES)  # Chunks in one.


@triton.jit
def chunk_in_stretch() -> tl.tensor:
    i = tl.arange(0, ROWS) // STRETCHES
    return (i & 1) * 4 + (i & 2) + i // 4


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _joined(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def where_linked(links: tl.tensor, state: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """`state` in the columns whose bit is set, and zero in the others."""
    columns = tl.arange(0, COLUMNS)[None, :]
    known = columns % 32 // STRETCHES * STRETCHES  # To the compiler, for each register.
    return select(has_bit((links >> (columns ^ known)).to(tl.int32), known), state, (0.0, 0.0))


@triton.jit
def _across(run: tl.tuple, state: tl.tuple, decay: tl.tuple, COMPLEX: tl.constexpr) -> tl.tuple:
    """The state after a run of chunks, from the one before it."""
    if len(run) == 3:
        state = where_linked(run[2], state, run[0].shape[1])
    return times_plus(decay, state, run, COMPLEX)


@triton.jit
def fold(
    added: tl.tuple, decays: tl.tuple, REVERSE: tl.constexpr, COMPLEX: tl.constexpr
) -> tl.tuple:
    """What each stretch adds to the state, and the partial sums that `unfold` needs."""
    partial = ()
    for level in tl.static_range(3):
        a, b = _halves(added[0]), _halves(added[1])
        first, second = (a[REVERSE], b[REVERSE]), (a[1 - REVERSE], b[1 - REVERSE])
        if len(added) == 3:
            links = added[2].to(tl.int32), (added[2] >> a[0].shape[1]).to(tl.int32)
            first += (links[REVERSE],)
            second += (links[1 - REVERSE],)
        partial += (first,)
        added = _across(second, (first[0], first[1]), decays[level], COMPLEX)
        if len(first) == 3:
            added += (first[2] & second[2],)
    return added, partial


@triton.jit
def chain(
    added: tl.tuple, carry: tl.tuple, decays: tl.tuple, REVERSE: tl.constexpr, COMPLEX: tl.constexpr
) -> tl.tuple:
    """The state that enters each stretch, and the carry for the next tile."""
    if carry[0].shape[1] == STRETCHES:
        return carry, _across(added, carry, decays[3], COMPLEX)
    else:
        entering = added
        for step in tl.static_range(STRETCHES):
            index = STRETCHES - 1 - step if REVERSE else step
            here = tl.arange(0, STRETCHES)[None, :] == index
            entering = select(here, carry, entering)
            stretch = summed(select(here, added, (0.0, 0.0)))
            if len(added) == 3:
                stretch += (added[2] >> index,)
            carry = _across(stretch, carry, decays[3], COMPLEX)
        return entering, carry


@triton.jit
def unfold(
    states: tl.tuple,
    partial: tl.tuple,
    decays: tl.tuple,
    REVERSE: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> tl.tuple:
    """The state that enters each chunk, from the one that enters each stretch."""
    for level in tl.static_range(2, -1, -1):
        later = _across(partial[level], states, decays[level], COMPLEX)
        if REVERSE:
            states = _joined(later[0], states[0]), _joined(later[1], states[1])
        else:
            states = _joined(states[0], later[0]), _joined(states[1], later[1])
    return states
