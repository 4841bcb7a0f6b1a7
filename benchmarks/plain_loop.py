"""Wall time with no CUDA graph and no compiler, beside PyTorch's own functions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.measure import Call, Peer, walls_ms
from benchmarks.peers import OURS
from benchmarks.suites import Row
from hyenakit import layers, ops
from hyenakit.layers.registry import Factory
from hyenakit.models import LanguageModel

PLAIN, HEAD_DIM, VOCABULARY = "plain", 64, 256
# The last of each is a neighbour of the first, with no round size but its width.
CONVOLUTION_SHAPES = [(8, 256, 1024), (8, 768, 2048), (1, 256, 32768), (7, 256, 1001)]
ATTENTION_SHAPES = [(16, 128, 16, 64), (32, 197, 16, 64), (8, 1024, 12, 64), (15, 125, 16, 64)]
SWIGLU_SHAPES = [(4728, 1536, 1024), (8192, 768, 2048), (4727, 1536, 1024)]
STEP_SHAPES = [(8, 1024, 256, 8), (8, 2048, 768, 12), (2, 8192, 768, 12)]
STEP_SHAPES += [(7, 1001, 256, 8), (8, 2045, 768, 12), (2, 8191, 768, 12)]

Pair = dict[str, Peer]


def _draw(device: str, *shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, device=device)).bfloat16().requires_grad_()


def _pair(ours: Callable[..., Tensor], plain: Callable[..., Tensor], *tensors: Tensor) -> Pair:
    return {
        OURS: Peer(partial(ours, *tensors), tensors),
        PLAIN: Peer(partial(plain, *tensors), tensors),
    }


def _long_conv(make: Callable[..., peers.Problem], shape: peers.Shape, device: str) -> Pair:
    found = make(shape, device, backend="auto").peers
    return {OURS: found[OURS], PLAIN: found["torch.fft"]}


def _fir_conv(shape: peers.Shape, device: str) -> Pair:
    """Three taps. `conv1d` takes them in the opposite order, and is spared turning them."""
    u, k = _draw(device, *shape), _draw(device, shape[1], 3)
    turned = k.detach().flip(1).requires_grad_()

    def plain() -> Tensor:
        return F.conv1d(u, turned[:, None], padding=2, groups=shape[1])[..., :-2]

    return {OURS: Peer(partial(ops.fir_conv, u, k), [u, k]), PLAIN: Peer(plain, [u, turned])}


def _attention(shape: tuple[int, ...], device: str) -> Pair:
    def plain(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    return _pair(
        partial(ops.attention, causal=True), plain, *(_draw(device, *shape) for _ in "qkv")
    )


def _swiglu(shape: tuple[int, ...], device: str) -> Pair:
    rows, width, hidden = shape
    x, w3 = _draw(device, rows, width), _draw(device, width, hidden, scale=0.03)
    w12 = _draw(device, 2 * hidden, width, scale=0.03)
    w1, w2 = (w.detach().clone().requires_grad_() for w in w12.chunk(2))
    plain = Peer(lambda: F.linear(F.silu(F.linear(x, w1)) * F.linear(x, w2), w3), [x, w1, w2, w3])
    return {OURS: Peer(partial(ops.swiglu, x, w12, w3), [x, w12, w3]), PLAIN: plain}


OPS: dict[str, tuple[Callable[..., Pair], Sequence[tuple[int, ...]]]] = {
    "fft_conv": (partial(_long_conv, peers.fft_problem), CONVOLUTION_SHAPES),
    "modal_conv": (partial(_long_conv, peers.modal_problem), CONVOLUTION_SHAPES),
    "fir_conv": (_fir_conv, CONVOLUTION_SHAPES),
    "attention": (_attention, ATTENTION_SHAPES),
    "swiglu": (_swiglu, SWIGLU_SHAPES),
}


def plain_ops() -> Iterator[Row]:
    for op, (make, shapes) in OPS.items():
        for shape in shapes:
            pair = make(shape, "cuda")
            grad = torch.randn_like(pair[OURS].forward())
            ms = walls_ms({name: peer.with_backward(grad) for name, peer in pair.items()}, calls=20)
            row = {"op": f"`{op}`", "shape": ", ".join(map(str, shape)), "plain ms": ms[PLAIN]}
            yield row | {"ours ms": ms[OURS], "speed-up": f"**{ms[PLAIN] / ms[OURS]:.2f}x**"}


class PlainAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class PlainSwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = -(-width // 6) * 16
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PlainBlock(nn.Module):
    """So that the baseline pays for none of the checks in our own block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mixer = nn.Sequential(nn.RMSNorm(width, eps=1e-5), PlainAttention(width))
        self.ffn = nn.Sequential(nn.RMSNorm(width, eps=1e-5), PlainSwiGLU(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(x)
        return x + self.ffn(x)


def models(length: int, width: int, depth: int) -> dict[str, nn.Module]:
    mixers: dict[str, Factory] = {
        "h3": layers.H3,
        "hyena": partial(layers.Hyena, max_length=length),
        "transformer": partial(layers.Attention, heads=width // HEAD_DIM, rotary=False),
    }
    blocks, head = [PlainBlock(width) for _ in range(depth)], nn.Linear(width, VOCABULARY, False)
    plain = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.RMSNorm(width), head)
    ours = {n: LanguageModel(VOCABULARY, width, depth, mixers=mixers, pattern=[n]) for n in mixers}
    return {PLAIN: plain, **ours}


def training_step(model: nn.Module, ids: Tensor) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain_steps() -> Iterator[Row]:
    for shape in STEP_SHAPES:
        with torch.device("cuda"):
            ids, built = torch.randint(VOCABULARY, shape[:2]), models(*shape[1:])
        ms = walls_ms({name: training_step(model, ids) for name, model in built.items()}, calls=4)
        row: Row = {"batch, length, width, depth": ", ".join(map(str, shape))}
        row["plain ms"] = plain = ms.pop(PLAIN)
        yield row | {name: f"{time:.1f} ms, **{plain / time:.2f}x**" for name, time in ms.items()}


SUITES = {"plain_steps": plain_steps, "plain_ops": plain_ops}
