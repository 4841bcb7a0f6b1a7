"""The specification of `modal_conv`, in PyTorch for any device.

Within a chunk the filter is a Toeplitz matrix, and between chunks a state carries the past.
Time and memory are linear in length, and no output depends on a later input, even by rounding.

The states between chunks are held in `_planes`: torch.compile has no kernels for complex numbers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.runtime.convolution import CHUNK, gated, per_channel, plus_skip, toeplitz

UNDERFLOW = -1e4  # Its exponential is zero, as that of -inf is, but its product with 0 is not NaN.


def modal_conv(
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x = gated(u, pre_gate)
    batch, channels, length = x.shape
    poles = Poles(log_poles, residues)
    powers = per_channel(poles.powers().flatten(1), channels).unflatten(1, (CHUNK + 1, -1))
    if state is None and 0 < length < CHUNK:  # There is no past to carry, and no need to pad.
        k = per_channel(poles.taps(residues, length), channels)
        y = plus_skip(torch.einsum("bci,cij->bcj", x, toeplitz(k)), x, skip)
        return gated(y, post_gate).to(u.dtype), absorb(x, powers)

    residues = per_channel(residues, channels)
    if state is None:
        state = residues.new_zeros(batch, *residues.shape)

    whole = length // CHUNK
    chunks = F.pad(x, (0, -length % CHUNK)).unflatten(-1, (-1, CHUNK))
    added = torch.einsum("bcki,cin->bckn", chunks[:, :, :whole], _planes(powers)[:, :-1].flip(1))
    states = _scan(_planes(state), added, poles, CHUNK)
    responses = residues[:, None] * powers
    emitted = _planes(responses, conjugate=True)[:, 1:]
    y = torch.einsum("bcki,cij->bckj", chunks, toeplitz(responses.real[:, :-1].sum(-1)))
    y = y + torch.einsum("bckn,cjn->bckj", states[:, :, : chunks.shape[2]], emitted)
    y = plus_skip(y.flatten(2)[..., :length], x, skip)
    rest = x[..., whole * CHUNK :]
    state = _times(powers.narrow(1, rest.shape[-1], 1), states[:, :, -1:])[:, :, 0]
    return gated(y, post_gate).to(u.dtype), _like(residues, state) + absorb(rest, powers)


class Poles:
    """Powers of the poles: formed in float64, and returned like the residues."""

    def __init__(self, log_poles: Tensor, residues: Tensor) -> None:
        self.like = residues
        if log_poles.device.type == "mps":  # Apple's GPUs have no float64.
            log_poles = log_poles.cpu()
        log_poles = log_poles.to(torch.promote_types(log_poles.dtype, torch.float64))
        self.logs = log_poles.masked_fill(log_poles.real < UNDERFLOW, UNDERFLOW)

    def power(self, exponent: int | Tensor) -> Tensor:
        """(rows, modes), broadcast against a tensor of exponents."""
        return self._exp(self.logs * exponent)

    def powers(self) -> Tensor:
        """(rows, CHUNK + 1, modes), for exponents from 0, as products of a few exponentials."""
        steps = torch.arange(9, device=self.logs.device)[:, None] * self.logs[:, None]
        table = self._exp(8 * steps)[:, :, None] * self._exp(steps[:, :8])[:, None]
        return table.flatten(1, 2)[:, : CHUNK + 1]

    def taps(self, residues: Tensor, length: int) -> Tensor:
        """The filter's first (rows, length) values, in real arithmetic, which compilers fuse."""
        lags, logs = torch.arange(length, device=self.logs.device)[:, None], self.logs[:, None]
        weights = residues.real[:, None]
        if logs.is_complex():
            turns = logs.imag / math.tau * lags
            angles = math.tau * turns.frac().to(weights)
            weights = weights * angles.cos() - residues.imag[:, None] * angles.sin()
        return (weights * (logs.real * lags).to(weights).exp()).sum(-1)

    def _exp(self, logs: Tensor) -> Tensor:
        return logs.exp().to(self.like.dtype).to(self.like.device)


def decay_over(log_poles: Tensor, residues: Tensor, steps: Tensor, channels: int) -> Tensor:
    """What each sample's number of `steps` multiplies its state by: (batch, channels, modes)."""
    poles = Poles(per_channel(log_poles, channels), residues)
    return poles.power(steps.to(poles.logs.device)[:, None, None])


def absorb(x: Tensor, powers: Tensor) -> Tensor:
    """The (batch, channels, modes) state that at most a chunk of inputs leaves."""
    falling = _planes(powers)[:, : x.shape[-1]].flip(1)
    return _like(powers, torch.einsum("bci,cin->bcn", x, falling))


def _planes(z: Tensor, conjugate: bool = False) -> Tensor:
    """Real modes as they are; complex ones as their real parts, and then their imaginary parts."""
    return torch.cat([z.real, -z.imag if conjugate else z.imag], -1) if z.is_complex() else z


def _like(modes: Tensor, planes: Tensor) -> Tensor:
    """Undo `_planes`."""
    if not modes.is_complex():
        return planes
    return torch.view_as_complex(torch.stack(planes.chunk(2, -1), -1))


def _times(decay: Tensor, planes: Tensor) -> Tensor:
    if not decay.is_complex():
        return decay * planes
    real, imaginary = planes.chunk(2, -1)
    turned = torch.cat([-imaginary * decay.imag, real * decay.imag], -1)
    return torch.addcmul(turned, planes, torch.cat([decay.real, decay.real], -1))


def _scan(first: Tensor, added: Tensor, poles: Poles, span: int) -> Tensor:
    """All of s[0] = first, s[k + 1] = poles**span * s[k] + added[k], by halving the problem."""
    steps = added.shape[2]
    if steps == 0:
        return first[:, :, None]
    decay = per_channel(poles.power(span), first.shape[1])[:, None]
    pairs = _times(decay, added[:, :, : steps - 1 : 2]) + added[:, :, 1::2]
    even = _scan(first, pairs, poles, 2 * span)
    odd = _times(decay, even) + F.pad(added, (0, 0, 0, 1))[:, :, ::2]
    return torch.stack([even, odd], 3).flatten(2, 3)[:, :, : steps + 1]
