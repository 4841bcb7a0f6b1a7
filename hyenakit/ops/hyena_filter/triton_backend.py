"""The Triton backend of `hyena_filter`, as PyTorch operators with their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import ceil_div, steps_per_program
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator

MAX_WIDTH = 64
_FEWEST_STEPS = 8
_OPTIONS = {"WIDTH": MAX_WIDTH, "num_warps": 4, "num_stages": 2}


def refuses(
    features: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    frequency: Tensor,
    readout: Tensor,
    decay: Tensor,
    gain: Tensor,
    shift: float,
) -> str | None:
    if features.dtype != torch.float32:
        return "needs float32 weights"
    if max(weights[0].shape) > MAX_WIDTH:
        return "takes at most 64 features and a width of 64"
    if features.requires_grad or decay.requires_grad or gain.requires_grad:
        return "has no gradient for features, decay or gain"
    return triton_support.unavailable(features.device) or triton_support.transformed()


def slower(*_: Any) -> bool:
    """Its weights are float32 in any model, and a float32 program needs no operator of ours."""
    return torch.compiler.is_exporting()


def hyena_filter(
    features: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    frequency: Tensor,
    readout: Tensor,
    decay: Tensor,
    gain: Tensor,
    shift: float,
) -> Tensor:
    # In the order that the backward pass reaches them.
    layers = [x for layer in zip(weights[::-1], biases[::-1], strict=True) for x in layer]
    return _forward(features, readout, [*layers, frequency], decay, gain, float(shift))[0]


def _network(
    features: Tensor,
    readout: Tensor,
    parameters: list[Tensor],
    decay: Tensor,
    gain: Tensor,
    shift: float,
) -> Any:
    from hyenakit.ops.hyena_filter.kernels import Network

    *layers, frequency = (x.contiguous() for x in parameters)
    weights, biases = tuple(layers[-2::-2]), tuple(layers[::-2])
    (rows, width), inputs = readout.shape, features.shape[1]
    tensors = features.contiguous(), weights, biases, frequency, readout.contiguous()
    return Network(*tensors, decay.contiguous(), gain.contiguous(), shift, inputs, width, rows)


@operator("hyena_filter")
def _forward(
    features: Tensor,
    readout: Tensor,
    parameters: list[Tensor],
    decay: Tensor,
    gain: Tensor,
    shift: float,
) -> tuple[Tensor, Tensor]:
    """The taps, and for the backward pass each layer's sums and then the network's output."""
    from hyenakit.ops.hyena_filter import kernels

    k, kept = _empty_outputs(features, readout, parameters)
    network = _network(features, readout, parameters, decay, gain, shift)
    length = len(features)
    blocks = ceil_div(length, kernels.BLOCK.value)
    launch(kernels.filter_forward, blocks, k.device, network, k, kept, length, **_OPTIONS)
    return k, kept


@_forward.register_fake
def _empty_outputs(
    features: Tensor, readout: Tensor, parameters: list[Tensor], *_: Any
) -> tuple[Tensor, Tensor]:
    (rows, width), length = readout.shape, features.shape[0]
    planes = len(parameters) // 2 + 1
    return readout.new_empty(rows, length), readout.new_empty(planes, width, length)


@operator("hyena_filter_backward")
def _backward(
    features: Tensor,
    readout: Tensor,
    parameters: list[Tensor],
    decay: Tensor,
    gain: Tensor,
    shift: float,
    kept: Tensor,
    grad_k: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradient of the readout, and those of the parameters end to end."""
    from hyenakit.ops.device.gemm.partial_sums import summed
    from hyenakit.ops.hyena_filter import kernels

    network = _network(features, readout, parameters, decay, gain, shift)
    grad_k, device = grad_k.contiguous(), kept.device
    length, block = len(features), kernels.BLOCK.value
    blocks, row_blocks = ceil_div(length, block), ceil_div(len(readout), block)

    steps = steps_per_program(blocks, row_blocks, _FEWEST_STEPS, device)
    readouts = readout.new_empty(ceil_div(blocks, steps), *readout.shape)
    operands: tuple[Any, ...] = network, grad_k, kept[-1], readouts, length, steps * block
    launch(kernels.readout_grad, len(readouts) * row_blocks, device, *operands, **_OPTIONS)

    grads = readout.new_empty(blocks, sum(x.numel() for x in parameters))
    operands = network, grad_k, kept, grads, length, grads.shape[1]
    launch(kernels.network_grad, blocks, device, *operands, **_OPTIONS)
    return summed(readouts), summed(grads)


@_backward.register_fake
def _empty_grads(
    features: Tensor, readout: Tensor, parameters: list[Tensor], *_: Any
) -> tuple[Tensor, Tensor]:
    return readout.new_empty(readout.shape), readout.new_empty(sum(x.numel() for x in parameters))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    features, readout, parameters, decay, gain, ctx.shift = inputs
    ctx.save_for_backward(features, readout, decay, gain, output[1], *parameters)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_k: Tensor, _: None) -> tuple[Any, ...]:
    features, readout, decay, gain, kept, *parameters = ctx.saved_tensors
    grad_readout, flat = _backward(
        features, readout, parameters, decay, gain, ctx.shift, kept, grad_k
    )
    pieces = flat.split([x.numel() for x in parameters])
    grads = [piece.view_as(x) for piece, x in zip(pieces, parameters, strict=True)]
    return None, grad_readout, grads, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
