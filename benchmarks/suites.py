"""What is measured. Each suite yields the rows of one table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import peers
from benchmarks.measure import Call, Peer, gpu_ms, peak_mib, wall_ms
from benchmarks.peers import OURS, Problem, Shape
from hyenakit import layers

Row = dict[str, Any]

ON_CHIP_SHAPES = [(64, 768, length) for length in (256, 1024, 2048, 4096, 8192)]
LONG_SHAPES = [(64, 768, 16384), (16, 768, 32768), (4, 768, 131072), (1, 256, 1048576)]
MODAL_SHAPES = [(64, 768, 4096), (64, 768, 16384), (1, 768, 131072), (1, 256, 1048576)]
FIR_SHAPE, FIR_TAPS = (16, 768, 8192), (3, 7, 64, 128)
LAYER_WIDTH, LAYER_TOKENS = 768, 65536
LAYER_LENGTHS = (2048, 4096, 8192, 16384, 32768, 65536)
PACKED_LENGTH, DOCUMENTS = 8192, (2048, 512, 64)


def _figures(problem: Problem, **copies: tuple[Call, Call]) -> dict[str, Row]:
    """Each peer's figures; and the times of `copies`, which stand for forward and for training."""
    grad = torch.randn_like(problem.signals[0])
    forward: dict[str, Call] = {name: peer.forward for name, peer in problem.peers.items()}
    training = {name: peer.with_backward(grad) for name, peer in problem.peers.items()}
    forward_ms = gpu_ms(forward | {name: calls[0] for name, calls in copies.items()})
    training_ms = gpu_ms(training | {name: calls[1] for name, calls in copies.items()})
    figures = {
        name: {"forward ms": forward_ms[name], "+ backward ms": training_ms[name]}
        for name in forward_ms
    }
    for name, call in training.items():
        figures[name] |= {"peak MiB": peak_mib(call), "error": problem.error(name)}
    return figures


def _against_torch_fft(make: Callable[[Shape], Problem], shapes: list[Shape]) -> Iterator[Row]:
    for shape in shapes:
        figures = _figures(make(shape))
        baseline, ours = figures["torch.fft"], figures[OURS]
        speedups = (baseline[key] / ours[key] for key in ("forward ms", "+ backward ms"))
        ours["speed-up"] = "**{:.1f}x / {:.1f}x**".format(*speedups)
        ours["memory"] = f"{ours['peak MiB'] / baseline['peak MiB']:.0%}"
        for name, row in figures.items():
            yield {"batch, channels, length": ", ".join(map(str, shape)), "peer": name} | row


def _copy(tensors: int, like: torch.Tensor) -> Call:
    """Copies that move as many bytes as `tensors` tensors hold, half read and half written.

    They go in pieces, because a single copy of a gigabyte runs a third slower.
    """
    source = torch.randn(tensors * like.numel() // 2, device=like.device, dtype=like.dtype)
    pairs = [(torch.empty_like(piece), piece) for piece in source.split(2 * like.numel())]
    return lambda: [target.copy_(piece) for target, piece in pairs]


def fir() -> Iterator[Row]:
    for taps in FIR_TAPS:
        problem = peers.fir_problem(FIR_SHAPE, taps)
        u = problem.signals[0]
        figures = _figures(problem, copy=(_copy(4, u), _copy(11, u)))
        ratios = (figures[OURS][key] / figures["copy"][key] for key in figures["copy"])
        figures[OURS]["over the copy"] = "**{:.2f}x / {:.2f}x**".format(*ratios)
        for name, row in figures.items():
            yield {"taps": taps, "peer": name} | row


def mixers(length: int) -> dict[str, nn.Module]:
    """Attention goes without rotary positions, whose cost would flatter the others."""
    return {
        "Attention": layers.Attention(LAYER_WIDTH, heads=12, rotary=False, backend="sdpa"),
        "H3": layers.H3(LAYER_WIDTH, backend="triton"),
        "Hyena": layers.Hyena(LAYER_WIDTH, max_length=length, backend="triton"),
    }


def whole_layers() -> Iterator[Row]:
    for length in LAYER_LENGTHS:
        shape = LAYER_TOKENS // length, length, LAYER_WIDTH
        x, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        calls = {}
        for name, mixer in mixers(length).items():
            mixer.to(x)
            trained = [x.requires_grad_(), *mixer.parameters()]
            calls[name] = Peer(partial(mixer, x), trained).with_backward(grad)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            times = gpu_ms(calls)
            for name, call in calls.items():
                row = {"length": length, "layer": name, "+ backward ms": times[name]}
                row |= {"eager ms": wall_ms(call), "peak MiB": peak_mib(call)}
                if name != "Attention":
                    row["speed-up"] = f"**{times['Attention'] / times[name]:.2f}x**"
                yield row


def documents(batch: int, length: int, mean: int) -> torch.Tensor:
    """Segments whose lengths are geometric: many short documents, and a few very long ones."""
    return (torch.rand(batch, length) < 1 / mean).cumsum(1)


def packed_layers() -> Iterator[Row]:
    """Finding the documents is timed, and so is masking the layer's input and output."""
    batch, length = LAYER_TOKENS // PACKED_LENGTH, PACKED_LENGTH
    shape = batch, length, LAYER_WIDTH
    x, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    for name, mixer in mixers(length).items():
        if name == "Attention":
            continue
        trained = [x.requires_grad_(), *mixer.to(x).parameters()]
        rows = {"none": None} | {f"{n:,}": documents(batch, length, n).cuda() for n in DOCUMENTS}
        calls = {
            mean: Peer(partial(mixer, x, segments=segments), trained).with_backward(grad)
            for mean, segments in rows.items()
        }
        times = gpu_ms(calls)
        for mean, call in calls.items():
            row = {"layer": name, "documents' mean length": mean, "+ backward ms": times[mean]}
            row |= {"eager ms": wall_ms(call), "peak MiB": peak_mib(call)}
            yield row | {"over unpacked": f"**{times[mean] / times['none']:.2f}x**"}


SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "fft_conv": partial(_against_torch_fft, peers.fft_problem, ON_CHIP_SHAPES),
    "long_fft_conv": partial(_against_torch_fft, peers.fft_problem, LONG_SHAPES),
    "modal_conv": partial(_against_torch_fft, peers.modal_problem, MODAL_SHAPES),
    "fir_conv": fir,
    "layers": whole_layers,
    "packed": packed_layers,
}
