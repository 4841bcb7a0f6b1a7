"""Each mixer against its equation, in float64 and from nothing but its `state_dict`.

Nothing here uses hyenakit's ops: a convolution is a matrix, and a sum of modes is a recurrence.
Signals are (batch, length, channels), and `p` holds the weights by name.
"""

import math
from functools import partial

import pytest
import torch

from hyenakit.layers import H3, S4D, Attention, Hyena, HyenaLI, HyenaMR, HyenaSE
from tests.support import DEVICE, relative_error

WIDTH, LENGTH = 12, 140  # Longer than the 128 taps of HyenaMR.
T = torch.arange(LENGTH)
LAG = T[:, None] - T  # Of each input (column) behind each output (row).


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)


def convolve(x, taps, lag=LAG):
    """y[t] = sum_s taps[lag[t, s]] * x[s]. Each row of taps serves a run of channels."""
    taps = taps.repeat_interleave(x.shape[2] // len(taps), dim=0)
    matrix = taps[:, lag.clamp(0, taps.shape[1] - 1)] * ((lag >= 0) & (lag < taps.shape[1]))
    return torch.einsum("cts,bsc->btc", matrix, x)


def explicit(p, name, x):
    return convolve(x, p[f"{name}.taps"]) + p.get(f"{name}.skip", 0) * x + p.get(f"{name}.bias", 0)


def recurrence(x, poles, residues, skip):
    """h[t] = poles * h[t - 1] + x[t], and y[t] = Re(residues . h[t]) + skip * x[t]."""
    h, y = 0, []
    for now in x.unbind(1):
        h = poles * h + now[..., None]
        y.append((residues * h).sum(-1).real + skip * now)
    return torch.stack(y, dim=1)


def ssm(p, x):
    step = p["ssm.log_step"].exp()[:, None]
    a = torch.complex(-p["ssm.log_decay"].exp(), p["ssm.frequency"])
    c = torch.complex(*p["ssm.weight"].unbind(-1))
    return recurrence(x, torch.exp(step * a), step * c, p["ssm.skip"])


def s4d(p, x, d_state=64):
    assert p["ssm.frequency"].shape == (WIDTH, d_state // 2)
    y = ssm(p, x)
    value, gate = linear(p, "out_proj", y * (1 + torch.erf(y / math.sqrt(2))) / 2).chunk(2, -1)
    return value * gate.sigmoid()


def h3(p, x, d_state=64, head_dim=1):
    """y[j] = sum_i q[i] * ssm(shift(k)[i] * v[j]), for i and j within each head."""
    assert p["shift.taps"].shape == (WIDTH, d_state)
    q, k, v = linear(p, "in_proj", x).chunk(3, -1)
    q, k, v = (z.unflatten(2, (-1, head_dim)) for z in (q, explicit(p, "shift", k), v))
    memory = ssm(p, torch.einsum("bthi,bthj->btijh", k, v))
    return linear(p, "out_proj", torch.einsum("bthi,btijh->bthj", q, memory).flatten(2))


def gated(p, x, filters):
    """q * filter(k * v), with one k for each filter, and every stream through 3 taps."""
    streams = linear(p, "in_proj", x).chunk(len(filters) + 2, -1)
    assert p["short_filters.0.taps"].shape == (WIDTH, 3)
    q, *ks, v = (explicit(p, f"short_filters.{i}", z) for i, z in enumerate(streams))
    for k, apply in zip(ks, filters, strict=True):
        v = apply(k * v)
    return linear(p, "out_proj", q * v)


def hyena(
    p, x, max_length, order=2, causal=True, filter_features=5, filter_width=64, window_shift=0
):
    assert p["filter.features"].shape == (max_length, filter_features)
    assert p["filter.frequency"].shape == (filter_width,)
    hidden = p["filter.features"][:LENGTH]
    for n in range(3):
        hidden = hidden @ p[f"filter.weights.{n}"].T + p[f"filter.biases.{n}"]
        hidden = torch.sin(p["filter.frequency"] * hidden)
    envelope = torch.exp(-p["filter.decay"] * T) + window_shift
    taps = p["filter.gain"] * envelope * (p["filter.readout"] @ hidden.T)

    def long_filter(stage, u):
        future = 0 if causal else convolve(u, taps[stage, 1], lag=-LAG - 1)
        return convolve(u, taps[stage, 0]) + future + p["filter.skip"][stage] * u

    return gated(p, x, [partial(long_filter, stage) for stage in range(order - 1)])


def hyena_explicit(taps, p, x, groups=WIDTH):
    assert p["filter.taps"].shape == (groups, taps)
    return gated(p, x, [partial(explicit, p, "filter")])


def hyena_li(p, x):
    rate = p["filter.log_decay"].exp()
    assert rate.shape == (WIDTH, 16)
    modes = torch.exp(-rate), rate * p["filter.weight"], p["filter.skip"]
    return gated(p, x, [lambda u: recurrence(u, *modes)])


def attention(p, x, heads, kv_heads=None, causal=True, window=LENGTH, rotary=True, **options):
    assert ("in_proj.bias" in p) == (bias := options.get("bias", False))
    assert ("out_proj.bias" in p) == options.get("out_bias", bias)
    size, kv_heads = WIDTH // heads, kv_heads or heads
    streams = linear(p, "in_proj", x).unflatten(2, (-1, size))
    q, k, v = streams.split([heads, kv_heads, kv_heads], dim=2)
    if rotary:  # Channels i and i + size / 2 are one complex number, which turns with the position.
        speeds = options.get("rotary_base", 10_000) ** (-2 * T[: size // 2].double() / size)
        turn = torch.exp(1j * T[:, None, None] * speeds / options.get("rotary_scale", 1))
        q, k = (torch.complex(*z.chunk(2, -1)) * turn for z in (q, k))
    group = torch.arange(heads) * kv_heads // heads
    scores = torch.einsum("bthd,bshd->bhts", q, k[:, :, group].conj()).real / math.sqrt(size)
    visible = (LAG.abs() < window) & ((LAG >= 0) | (not causal))
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    y = torch.einsum("bhts,bshd->bthd", weights, v[:, :, group])
    return linear(p, "out_proj", y.flatten(2))


EQUATIONS = {
    S4D: s4d,
    H3: h3,
    Hyena: hyena,
    HyenaSE: partial(hyena_explicit, 7),
    HyenaMR: partial(hyena_explicit, 128),
    HyenaLI: hyena_li,
    Attention: attention,
}
CASES = [
    (S4D, {}),
    (S4D, {"d_state": 2}),
    (H3, {}),
    (H3, {"d_state": 6, "head_dim": 3}),
    (H3, {"d_state": 4, "head_dim": WIDTH}),
    (Hyena, {"max_length": LENGTH}),
    (Hyena, {"max_length": 500, "order": 4, "filter_features": 3, "window_shift": 0.05}),
    (Hyena, {"max_length": 200, "order": 3, "filter_width": 8, "causal": False}),
    (HyenaSE, {}),
    (HyenaSE, {"groups": 3}),
    (HyenaMR, {}),
    (HyenaMR, {"groups": 2}),
    (HyenaLI, {}),
    (Attention, {"heads": 2}),
    (Attention, {"heads": 2, "rotary_scale": 2.5, "rotary_stored": True, "out_bias": True}),
    (Attention, {"heads": 6, "kv_heads": 2, "window": 7}),
    (Attention, {"heads": 3, "kv_heads": 1, "rotary_base": 50.0, "causal": False}),
    (Attention, {"heads": 4, "rotary": False, "bias": True, "causal": False, "window": 7}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_outputs_and_gradients_follow_the_equation(kind, options):
    layer = kind(WIDTH, **options, device=DEVICE)
    for parameter in layer.parameters():  # Some start at zero, or alike in every channel.
        parameter.data += 0.02 * torch.randn_like(parameter)
    p = {name: w.cpu().double().requires_grad_() for name, w in layer.state_dict().items()}
    x = torch.randn(2, LENGTH, WIDTH, dtype=torch.float64, requires_grad=True)
    got, want = layer(x.to(DEVICE, torch.float32)), EQUATIONS[kind](p, x, **options)
    assert relative_error(got, want) < 1e-5

    got = layer.double()(x.to(DEVICE))  # In float32, a step size's gradient cancels.
    names, parameters = zip(*layer.named_parameters(), strict=True)
    direction = torch.randn_like(want)
    ours = torch.autograd.grad(got, [x, *parameters], direction.to(got))
    exact = torch.autograd.grad(want, [x, *(p[name] for name in names)], direction)
    for name, *pair in zip(["x", *names], ours, exact, strict=True):
        assert relative_error(*pair) < 1e-7, name  # Stored frequencies are float32.
