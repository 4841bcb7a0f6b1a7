"""`swiglu` and `linear` beside what people run without them."""

import importlib.util
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Call, Peer, gpu_ms, peak_mib
from benchmarks.peers import OURS, Shape
from hyenakit import ops

Row = dict[str, Any]

# Rows, width and hidden units. The first four are those of xformers' benchmark.
SWIGLU_SHAPES = [
    (9456, 1536, 4096),
    (4440, 1536, 4096),
    (4728, 1536, 4096),
    (4728, 1536, 1024),
    (32768, 768, 2048),
    (8192, 4096, 11008),
]
AVERAGED_SHAPES = SWIGLU_SHAPES[:5]
# Rows, width and features, and the operand that is column-major.
LINEAR_CASES = [
    *(((9456, 1536, 2736), operand) for operand in ("none", "x", "weight", "gradient")),
    ((9456, 2736, 1536), "none"),
    ((65536, 768, 768), "none"),
    ((65536, 768, 768), "x"),
]
TIMES = ("forward ms", "+ backward ms")

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Problem:
    """Peers that compute one result, its first rows in float64, and a gradient for it."""

    peers: dict[str, Peer]
    want: Tensor
    grad: Tensor

    def error(self, name: str) -> float:
        got = self.peers[name].forward().detach()[: len(self.want)]
        return float((got - self.want).norm() / self.want.norm())


def eager(
    x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, b1: Tensor, b2: Tensor, b3: Tensor
) -> Tensor:
    return F.linear(F.silu(F.linear(x, w1, b1)) * F.linear(x, w2, b2), w3, b3)


def liger(
    x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, b1: Tensor, b2: Tensor, b3: Tensor
) -> Tensor:
    product = importlib.import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply
    return F.linear(product(F.linear(x, w1, b1), F.linear(x, w2, b2)), w3, b3)


def _ours(backend: str, x: Tensor, w12: Tensor, w3: Tensor, b12: Tensor, b3: Tensor) -> Tensor:
    return ops.swiglu(x, w12, w3, b12=b12, b3=b3, backend=backend)


def _random(shape: Sequence[int], device: str, dtype: torch.dtype, fan_in: int = 1) -> Tensor:
    return (torch.randn(shape, device=device) * fan_in**-0.5).to(dtype)


def swiglu_problem(
    shape: Shape,
    autocast: bool,
    device: str = "cuda",
    backends: Sequence[str] = ("triton", "cublas", "auto"),
) -> Problem:
    """In float16 with biases; or, under `autocast` to bfloat16, with every tensor in float32."""
    rows, width, hidden = shape
    draw = partial(_random, device=device, dtype=torch.float32 if autocast else torch.float16)
    x, b12, b3 = draw((rows, width)), draw((2 * hidden,)), draw((width,))
    w12, w3 = draw((2 * hidden, width), fan_in=width), draw((width, hidden), fan_in=hidden)
    packed, apart = [x, w12, w3, b12, b3], [x, *w12.chunk(2), w3, *b12.chunk(2), b3]

    def peer(fn: Callable[..., Tensor], tensors: list[Tensor]) -> Peer:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        cast = torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False)
        return Peer(cast(lambda: fn(*leaves)), leaves)

    peers = {"eager": peer(eager, apart)}
    peers["torch.compile"] = peer(torch.compile(eager, dynamic=False), apart)
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        peers["Liger"] = peer(liger, apart)
    peers |= {f"{OURS} {backend}": peer(partial(_ours, backend), packed) for backend in backends}
    want = eager(x[:_CHECKED_ROWS].double(), *(tensor.double() for tensor in apart[1:]))
    grad = draw((rows, width)).to(torch.bfloat16 if autocast else torch.float16)
    return Problem(peers, want, grad)


def saved_bytes(forward: Call, inputs: Iterable[Tensor]) -> int:
    """The memory that `forward` keeps for the backward pass, its `inputs` aside."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in given)


def _figures(problem: Problem, autocast: bool) -> dict[str, Row]:
    training = {name: peer.with_backward(problem.grad) for name, peer in problem.peers.items()}
    forward_ms = gpu_ms({name: peer.forward for name, peer in problem.peers.items()})
    training_ms, figures = gpu_ms(training), {}
    for name, peer in problem.peers.items():
        row: Row = dict(zip(TIMES, (forward_ms[name], training_ms[name]), strict=True))
        row["peak MiB"] = peak_mib(training[name])
        if not autocast:  # There, the casts of the input and the weights would count too.
            row["saved MiB"] = saved_bytes(peer.forward, peer.trained) / 2**20
        figures[name] = row | {"error": problem.error(name)}
    return figures


def _speed_ups(ours: list[Row], baseline: list[Row]) -> str:
    """Forward, and with backward: the geometric means over pairs of rows."""
    pairs = list(zip(baseline, ours, strict=True))
    means = (statistics.geometric_mean(a[key] / b[key] for a, b in pairs) for key in TIMES)
    return "**{:.2f}x / {:.2f}x**".format(*means)


def _comparisons(name: str, shapes: list[dict[str, Row]]) -> Row:
    """How one of our backends compares, over the figures of these shapes."""
    ours = [figures[name] for figures in shapes]
    best = [
        {key: min(row[key] for peer, row in figures.items() if OURS not in peer) for key in TIMES}
        for figures in shapes
    ]
    baselines = {peer: [figures[peer] for figures in shapes] for peer in ("eager", "torch.compile")}
    baselines["the best peer"] = best
    return {f"over {peer}": _speed_ups(ours, rows) for peer, rows in baselines.items()}


def swiglu(autocast: bool) -> Iterator[Row]:
    heading, measured = "rows, width, hidden", {}
    for shape in SWIGLU_SHAPES:
        torch.compiler.reset()  # Past its limit of recompiles, torch.compile would run eagerly.
        measured[shape] = figures = _figures(swiglu_problem(shape, autocast), autocast)
        for name, row in figures.items():
            comparisons = _comparisons(name, [figures]) if OURS in name else {}
            yield {heading: ", ".join(map(str, shape)), "peer": name} | row | comparisons
    for name in (name for name in figures if OURS in name):
        comparisons = _comparisons(name, [measured[shape] for shape in AVERAGED_SHAPES])
        yield {heading: "first five, geometric mean", "peer": name} | comparisons


def linear() -> Iterator[Row]:
    """The time of the parameters' gradients is that of a step with x frozen, less the forward."""
    functions: dict[str, Callable[..., Tensor]] = {
        "cuBLAS and a sum": F.linear,
        OURS: partial(ops.linear, backend="triton"),
    }
    for (rows, width, features), column_major in LINEAR_CASES:
        shapes = {"x": (rows, width), "weight": (features, width), "gradient": (rows, features)}
        tensors = {name: _random(shape, "cuda", torch.float16) for name, shape in shapes.items()}
        if column_major in tensors:
            tensors[column_major] = tensors[column_major].T.contiguous().T
        x, weight, grad = tensors.values()
        bias = _random((features,), "cuda", torch.float16)
        calls: dict[str, Call] = {}
        for name, fn in functions.items():
            leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
            whole = Peer(partial(fn, *leaves), leaves)
            calls[f"{name} forward"] = whole.forward
            calls[f"{name} whole"] = whole.with_backward(grad)
            parameters = Peer(partial(fn, x, *leaves[1:]), leaves[1:])
            calls[f"{name} parameters"] = parameters.with_backward(grad)
        times, figures = gpu_ms(calls), {}
        for name in functions:
            figures[name] = {
                "parameters' gradients ms": times[f"{name} parameters"] - times[f"{name} forward"],
                "forward + backward ms": times[f"{name} whole"],
            }
        baseline, ours = figures.values()
        ratios = (baseline[key] / ours[key] for key in ours)
        speed_up = {OURS: {"speed-up": "**{:.2f}x / {:.2f}x**".format(*ratios)}}
        case = {
            "rows, width, features": f"{rows}, {width}, {features}",
            "column-major": column_major,
        }
        for name, row in figures.items():
            yield case | {"peer": name} | row | speed_up.get(name, {})


SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "swiglu": partial(swiglu, autocast=False),
    "swiglu_autocast": partial(swiglu, autocast=True),
    "linear": linear,
}
