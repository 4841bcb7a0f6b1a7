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

from benchmarks.measure import Call, Peer, gpu_ms, wall_ms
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
MASKED_SHAPE: Shape = (4, 8192, 16, 64)
WINDOW, DOCUMENT_LENGTH = 1024, 512
SDPA_BACKENDS = {
    "cutlass": SDPBackend.EFFICIENT_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}

_SHAPE_COLUMN = "batch, length, heads, head_dim"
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


def kernels() -> Iterator[Row]:
    """The Triton backend on each shape, and last the geometric mean of its speed-ups."""
    speedups: dict[str, list[float]] = {name: [] for name in SDPA_BACKENDS}
    for shape in SHAPES:
        problem, ours = Problem(shape), partial(ops.attention, backend="triton")
        peers = problem.sdpa_peers(causal=False)
        times = problem.milliseconds(peers | {OURS: ours})
        for name in peers:
            speedups[name].append(times[name] / times[OURS])
        row: Row = problem.label | {f"{name} ms": ms for name, ms in times.items()}
        yield row | {"eager ms": wall_ms(problem.training(ours)), "error": problem.error(ours)}
    means = {
        f"{name} ms": f"**{statistics.geometric_mean(ratios):.2f}x** on {len(ratios)}"
        for name, ratios in speedups.items()
        if ratios
    }
    yield {_SHAPE_COLUMN: "our mean speed-up"} | means


def auto() -> Iterator[Row]:
    """What "auto" picks, against the best of SDPA. Triton's own time shows if the rule is right."""
    for shape, causal in product([*SHAPES, WIDEST_SHAPE], [False, True]):
        problem, ours = Problem(shape), partial(ops.attention, causal=causal)
        peers = problem.sdpa_peers(causal)
        times = problem.milliseconds(peers | {"auto": ours})
        # Apart, as five graphs of the largest shape would not fit in memory.
        times |= problem.milliseconds({"triton": partial(ours, backend="triton")})
        best = min(peers, key=times.__getitem__)
        yield problem.label | {
            "causal": causal,
            "best SDPA": best,
            "its ms": times[best],
            "triton ms": times["triton"],
            "auto picks": ops.explain("attention", *problem.qkv, causal=causal).chosen,
            "auto ms": times["auto"],
            "auto over the best": times["auto"] / times[best],
        }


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
            row["eager ms"] = wall_ms(problem.training(attend))
            row["error"] = problem.error(attend, **options)
            if name == OURS:
                row["speed-up"] = f"**{times['FlexAttention'] / times[OURS]:.2f}x**"
            yield row


SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "attention": kernels,
    "attention_auto": auto,
    "attention_masks": against_flex,
}
