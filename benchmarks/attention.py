"""Attention beside SDPA's fused kernels and FlexAttention, in float16, forward + backward."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.measure import Call, Peer, gpu_ms
from benchmarks.peers import OURS
from hyenakit import ops

Row = dict[str, Any]
Shape = tuple[int, int, int, int]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# The shapes of xformers' backward benchmark.
SHAPES: list[Shape] = [
    *product([384, 1024], [197], [1], [64, 80, 88]),
    (512, 197, 1, 80),
    (256, 197, 1, 88),
    *product([32], [197], [16], [64, 80, 128]),
    *product([16], [197], [16], [64, 88, 128]),
    *product([1, 2], [4096, 8192], [160], [128]),
    (1024, 82, 8, 64),
    (150, 256, 16, 64),
    (64, 256, 12, 64),
    *product([1], [4096, 16384], [16], [40]),
    (256, 4096, 16, 64),
    *product([16, 64], [128, 512, 1024], [16], [16, 32, 64, 128]),
]
WIDEST_SHAPE: Shape = (256, 1024, 1, 256)
CASES = [(shape, causal) for causal in (False, True) for shape in [*SHAPES, WIDEST_SHAPE]]
MASKED_SHAPE: Shape = (4, 8192, 16, 64)
WINDOW, DOCUMENT_LENGTH = 1024, 512
SDPA_BACKENDS = {
    "cutlass": SDPBackend.EFFICIENT_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}

_SHAPE_COLUMN = "batch, length, heads, head_dim"
_AUTO_COLUMN = "auto over the best SDPA"
_CHECKED = slice(MASKED_SHAPE[0]), slice(None), slice(1)


class Problem:
    """Random inputs of one shape, which every peer reads in the same layout."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        *qkv, self.grad = (torch.randn(shape, device=device, dtype=torch.half) for _ in range(4))
        self.qkv = [x.requires_grad_() for x in qkv]
        self.label = {_SHAPE_COLUMN: ", ".join(map(str, shape))}

    def training(self, attend: Attend) -> Call:
        return Peer(partial(attend, *self.qkv), self.qkv).with_backward(self.grad)

    def milliseconds(self, peers: Mapping[str, Attend]) -> dict[str, float]:
        return gpu_ms({name: self.training(attend) for name, attend in peers.items()})

    def error(self, attend: Attend, **masking: Any) -> float:
        """The output's relative error against float64, on the first head of a few samples."""
        exact = [x.detach()[_CHECKED].double() for x in self.qkv]
        want = ops.attention(*exact, **masking, backend="reference")
        return float((attend(*self.qkv).detach()[_CHECKED] - want).norm() / want.norm())

    def sdpa_peers(self, causal: bool) -> dict[str, Attend]:
        """Those of SDPA's fused kernels that take this problem."""
        peers: dict[str, Attend] = {}
        for name, backend in SDPA_BACKENDS.items():
            with suppress(RuntimeError):
                self.training(attend := partial(_sdpa, backend, causal))()
                peers[name] = attend
        return peers


def _sdpa(backend: SDPBackend, causal: bool, *qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


class Case:
    """A problem, and SDPA's kernels, ours and "auto" as ways to compute it."""

    def __init__(self, shape: Shape, causal: bool) -> None:
        self.problem, self.causal = Problem(shape), causal
        self.sdpa = self.problem.sdpa_peers(causal)
        self.ours: dict[str, Attend] = {
            backend: partial(ops.attention, causal=causal, backend=backend)
            for backend in ("triton", "auto")
        }

    def row(self) -> Row:
        problem, triton = self.problem, self.ours["triton"]
        times = problem.milliseconds(self.sdpa | {"triton": triton})
        # These two take turns alone: at its power limit, a card's clock depends on the last call.
        best = self.sdpa[min(self.sdpa, key=times.__getitem__)]
        pair = problem.milliseconds({"best": best, "auto": self.ours["auto"]})
        return {
            **problem.label,
            "causal": "yes" if self.causal else "",
            **{f"{name} ms": times.get(name, "") for name in [*SDPA_BACKENDS, "triton"]},
            "error": problem.error(triton, causal=self.causal),
            "auto picks": ops.explain("attention", *problem.qkv, causal=self.causal).chosen,
            _AUTO_COLUMN: pair["auto"] / pair["best"],
        }


def summary(rows: list[Row]) -> Row:
    """Triton's mean speed-ups on the 48 shapes, not causal, and the worst that "auto" does."""
    row = {}
    for name in SDPA_BACKENDS:
        timed = [r for r in rows[: len(SHAPES)] if r[f"{name} ms"]]
        mean = statistics.geometric_mean(r[f"{name} ms"] / r["triton ms"] for r in timed)
        row[f"over {name}"] = f"**{mean:.2f}x** on {len(timed)}"
    return row | {f"{_AUTO_COLUMN}, at worst": f"**{max(r[_AUTO_COLUMN] for r in rows):.3f}**"}


def against_sdpa() -> Iterator[Row]:
    rows = []
    for shape, causal in CASES:
        rows.append(Case(shape, causal).row())
        yield rows[-1]
    yield summary(rows)


def masks(shape: Shape, device: str = "cuda") -> dict[str, tuple[dict[str, Any], Any]]:
    """Each causal mask as our options, and as FlexAttention's function of (b, h, query, key)."""
    batch, length, _, _ = shape
    sizes = torch.randint(DOCUMENT_LENGTH // 2, DOCUMENT_LENGTH * 3 // 2, (batch, length))
    positions = torch.arange(length).repeat(batch, 1)
    segments = torch.searchsorted(sizes.cumsum(1), positions, right=True).to(device)
    return {
        f"window of {WINDOW}": (
            {"causal": True, "window": WINDOW},
            lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
        ),
        f"documents of about {DOCUMENT_LENGTH}": (
            {"causal": True, "segments": segments},
            lambda b, h, i, j: (j <= i) & (segments[b, i] == segments[b, j]),
        ),
    }


def _flex(flex: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
    return flex(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def against_flex() -> Iterator[Row]:
    """FlexAttention's block mask is built beforehand. Finding our documents' bounds is timed."""
    problem, (batch, length, _, _) = Problem(MASKED_SHAPE), MASKED_SHAPE
    compiled = torch.compile(flex_attention, dynamic=False)
    for mask, (options, visible) in masks(MASKED_SHAPE).items():
        block_mask = create_block_mask(visible, batch, None, length, length, device="cuda")
        peers: dict[str, Attend] = {
            "FlexAttention": partial(_flex, partial(compiled, block_mask=block_mask)),
            OURS: partial(ops.attention, **options, backend="triton"),
        }
        times = problem.milliseconds(peers)
        for name, attend in peers.items():
            row: Row = {"mask": mask, "peer": name, "+ backward ms": times[name]}
            row["error"] = problem.error(attend, **options)
            if name == OURS:
                row["speed-up"] = f"**{times['FlexAttention'] / times[OURS]:.2f}x**"
            yield row


SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "attention": against_sdpa,
    "attention_masks": against_flex,
}
