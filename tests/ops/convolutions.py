"""What the convolutions' tests share: backends, random inputs and comparison with the oracle.

On a GPU, each combination of dtype, optional arguments, tile and alignment is compiled apart.
Tests stay quick by keeping to the defaults here in every respect but the one that they test.
"""

import importlib.util
import math
from typing import NamedTuple

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.runtime.usage import record_backends
from tests.ops import oracle
from tests.support import DEVICE, TOLERANCE, relative_error

GPU = DEVICE == "cuda"
OPS = ["fft_conv", "modal_conv", "fir_conv"]
SIGNALS = ["u", "pre_gate", "post_gate"]
BATCH, CHANNELS, LENGTH = 2, 12 if GPU else 2, 144

# Each backend, and the dtypes that it is tested in. A new one joins every suite by a row here.
BACKENDS = {"reference": [torch.float32]}
if importlib.util.find_spec("triton") is not None:
    BACKENDS["triton"] = [torch.bfloat16, torch.float16] if GPU else [torch.float16]


class Backend(NamedTuple):
    name: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}"


def backends(dtypes=slice(None), names=BACKENDS):
    rows = [Backend(name, dtype) for name in names for dtype in BACKENDS.get(name, [])[dtypes]]
    return pytest.mark.parametrize("backend", rows, ids=str)


every_dtype = backends()
# Tests that need kernels of their own take one dtype: the last if their rows are ragged.
first_dtype, last_dtype = backends(slice(1)), backends(slice(-1, None))
triton_only = backends(slice(1), ["triton"])


def on_gpu(*values):
    """Parameters that would take too long in the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def make(op, dtype, batch=BATCH, channels=CHANNELS, length=LENGTH, *, bare=False, **filter_sizes):
    """Arguments that all need gradients: with skip, gates and state or bias, unless `bare`."""
    inputs = {"u": randn(batch, channels, length, dtype=dtype)}
    required, optional = _FILTERS[op](batch, channels, length, **filter_sizes)
    inputs |= required
    if not bare:
        inputs |= {gate: torch.randn_like(inputs["u"]) for gate in SIGNALS[1:]}
        inputs |= {"skip": randn(channels) / 2, **optional}
    return leaves(inputs)


def _long_filter(batch, channels, length, rows=None, taps=None):
    taps = taps or max(length, 1)
    return {"k": randn(rows or channels, taps) / math.sqrt(min(taps, max(length, 1)))}, {}


def _short_filter(batch, channels, length, rows=None, taps=7):
    return {"k": randn(rows or channels, taps) / math.sqrt(taps)}, {"bias": randn(channels) / 2}


def _modes(batch, channels, length, rows=None, modes=4, real=False):
    """Modes of equal energy whose memories run from the whole input down to a few positions."""
    shape, dtype = (rows or channels, modes), torch.float32 if real else torch.complex64
    rates = torch.logspace(-math.log10(max(length, 4)), -0.5, modes, device=DEVICE)
    log_poles = -rates * (1 + torch.rand(shape, device=DEVICE))
    if not real:
        log_poles = torch.complex(log_poles, randn(*shape))
    residues = randn(*shape, dtype=dtype) * (4 * rates / modes).sqrt()
    state = randn(batch, channels, modes, dtype=dtype) / (4 * rates).sqrt()
    return {"log_poles": log_poles, "residues": residues}, {"state": state}


_FILTERS = {"fft_conv": _long_filter, "modal_conv": _modes, "fir_conv": _short_filter}


def leaves(inputs):
    return {name: x.detach().requires_grad_() for name, x in inputs.items()}


def trained(inputs):
    return {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}


def channel_major(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def run(op, backend, inputs):
    """The op's outputs as a tuple, from the backend that was asked for."""
    with record_backends() as used:
        outputs = getattr(ops, op)(**inputs, backend=backend.name)
    assert used == {op: {backend.name}}
    return as_tuple(outputs)


def gradients(inputs, outputs, cotangents, **options):
    """The gradient of each input that needs one. An output whose cotangent is None goes unused."""
    pairs = zip(outputs, cotangents, strict=True)
    used = [(y, g.to(y.dtype)) for y, g in pairs if g is not None and y.requires_grad]
    outputs, cotangents = zip(*used, strict=True)
    wanted = trained(inputs)
    grads = torch.autograd.grad(
        outputs, list(wanted.values()), cotangents, materialize_grads=True, **options
    )
    return dict(zip(wanted, grads, strict=True))


def random_cotangents(outputs):
    return [torch.randn_like(y) for y in outputs]


def check(op, backend, inputs, cotangents=None):
    """Run the op forward and backward, hold both to the oracle, and return outputs and grads."""
    outputs = run(op, backend, inputs)
    return outputs, assert_matches(op, inputs, outputs, cotangents)


def assert_matches(op, inputs, outputs, cotangents=None, grads=None, tolerance=None):
    """Hold outputs to the oracle, and gradients: `grads`, or else those of a backward pass."""
    tolerance = tolerance or TOLERANCE[outputs[0].dtype]
    wide = {name: _widened(x) for name, x in inputs.items()}
    exact = getattr(oracle, op)(**wide)
    assert len(outputs) == len(exact)
    for name, got, want in zip(["y", "state"], outputs, exact, strict=False):
        error = relative_error(got, want)
        assert error <= tolerance, f"{name} is off by {error:.2e}"
    if not trained(inputs):
        return {}

    cotangents = cotangents or random_cotangents(outputs)
    grads = grads or gradients(inputs, outputs, cotangents)
    wanted = gradients(wide, exact, cotangents, retain_graph=True)
    floors = _typical_norms(wide, exact, cotangents)
    for name, want in wanted.items():
        assert grads[name].shape == want.shape
        scale = max(want.norm().item(), floors.get(name, 0), 1e-300)
        error = (grads[name] - want).norm().item() / scale
        assert error <= 2 * tolerance, f"the gradient of {name} is off by {error:.2e}"
    return grads


def exact_output(op, inputs):
    return getattr(oracle, op)(**{name: _widened(x) for name, x in inputs.items()})[0].detach()


def _widened(x):
    if not torch.is_tensor(x) or x.dtype == torch.int64:
        return x
    wide = x.detach().to(torch.complex128 if x.is_complex() else torch.float64)
    return wide.requires_grad_(x.requires_grad)


def _typical_norms(inputs, outputs, cotangents, draws=4):
    """The norm of each small gradient, as a root mean square over the cotangents' signs.

    A few sums of random terms can all be small by chance, and their rounding errors cannot.
    """
    small = {name: x for name, x in trained(inputs).items() if x.numel() <= 64}
    squares = dict.fromkeys(small, 0.0)
    for _ in range(draws if small else 0):
        flipped = [g if g is None else g * torch.randn_like(g.real).sign() for g in cotangents]
        for name, grad in gradients(small, outputs, flipped, retain_graph=True).items():
            squares[name] += grad.norm().item() ** 2 / draws
    return {name: math.sqrt(square) for name, square in squares.items()}
