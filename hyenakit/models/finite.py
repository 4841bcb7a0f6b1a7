"""Refusing a model that has diverged. `load` opens one, so that it can be looked into."""

from torch import nn

from hyenakit.errors import InputError


def check_finite(model: nn.Module, source: object) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(
                f"{source} cannot be used: its {name} holds NaN or infinity. "
                "The run that made it diverged, or the file is damaged"
            )
