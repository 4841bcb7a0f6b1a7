"""Hyena- and H3-style sequence layers on fused Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hyenakit import errors  # noqa: F401

if TYPE_CHECKING:
    from hyenakit import genomics, inference, layers, models, ops, testing
    from hyenakit.layers import param_groups, set_backend
    from hyenakit.layers.registry import register_layer
    from hyenakit.layers.state import State
    from hyenakit.models import load

__version__ = "0.2.0"
__all__ = [
    "State",
    "genomics",
    "inference",
    "layers",
    "load",
    "models",
    "ops",
    "param_groups",
    "register_layer",
    "set_backend",
    "testing",
]

_HOMES = {
    "State": "layers.state",
    "load": "models",
    "param_groups": "layers",
    "register_layer": "layers.registry",
    "set_backend": "layers",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that a command can handle Ctrl-C while torch is imported."""
    if name not in __all__:
        raise AttributeError(f"module 'hyenakit' has no attribute {name!r}")
    module = import_module(f"hyenakit.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
