"""Optimizer groups that spare filters, norms and biases from weight decay."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from hyenakit.layers.checks import check_number


def param_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Split the trainable parameters of `module` into two optimizer groups: decayed, then not.

    Spared are scalars and vectors, the parameters of norms, and those that any submodule names in
    a method `no_weight_decay()`, as filters do. A tied parameter appears once, and is spared if
    any of its owners spares it.
    """
    check_number("weight_decay", weight_decay, minimum=0)
    spared = {parameter for owner in module.modules() for parameter in _spared_by(owner)}
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if p not in spared], "weight_decay": weight_decay},
        {"params": [p for p in trainable if p in spared], "weight_decay": 0.0},
    ]


def _spared_by(owner: nn.Module) -> Iterator[nn.Parameter]:
    for name, parameter in owner.named_parameters(recurse=False):
        if parameter.ndim < 2 or name == "bias" or isinstance(owner, nn.LayerNorm | nn.RMSNorm):
            yield parameter
    if callable(no_weight_decay := getattr(owner, "no_weight_decay", None)):
        names = set(no_weight_decay())
        yield from (
            p for name, p in owner.named_parameters(remove_duplicate=False) if name in names
        )
