"""The Triton backend of `ssm_modes`, as PyTorch operators with their derivative."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator


def refuses(*parameters: Tensor) -> str | None:
    if any(x.dtype != torch.float32 for x in parameters):
        return "needs float32 weights"
    return triton_support.unavailable(parameters[0].device) or triton_support.transformed()


def slower(*_: Any) -> bool:
    return torch.compiler.is_compiling()  # The compiler makes one kernel of the reference.


def ssm_modes(*parameters: Tensor) -> tuple[Tensor, Tensor]:
    return _forward([x.contiguous() for x in parameters])


@operator("ssm_modes")
def _forward(parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
    from hyenakit.ops.ssm_modes.kernels import Parameters, modes_forward

    outputs = _empty_outputs(parameters)
    _launch(modes_forward, Parameters(*parameters), *outputs)
    return outputs


@_forward.register_fake
def _empty_outputs(parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.empty_like(parameters[3]), torch.empty_like(parameters[3])


@operator("ssm_modes_backward")
def _backward(by_log_poles: Tensor, by_residues: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    from hyenakit.ops.ssm_modes.kernels import Parameters, modes_backward

    grads = _empty_grads(by_log_poles, by_residues, parameters)
    given = by_log_poles.contiguous(), by_residues.contiguous()
    _launch(modes_backward, Parameters(*parameters), *given, Parameters(*grads))
    return grads


@_backward.register_fake
def _empty_grads(by_log_poles: Any, by_residues: Any, parameters: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(x) for x in parameters]


def _launch(kernel: Any, ssm: Any, *others: Any) -> None:
    rows, modes = ssm.frequency.shape
    width = 1 << (modes - 1).bit_length()
    launch(kernel, rows, ssm.weight.device, ssm, *others, modes, width, num_warps=1)


def _save(ctx: Any, inputs: tuple[list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[list[Tensor]]:
    return (_backward(*grads, list(ctx.saved_tensors)),)


_forward.register_autograd(_differentiate, setup_context=_save)
