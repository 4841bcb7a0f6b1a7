"""Noticing that a user's unregistered layer has been rebuilt with other keywords.

The file cannot say how to build such a layer, so it says what the layer was like when new: its
plain attributes, and the sums of the tensors that its state dict leaves out. Later on, a layer may
also hold counters and caches.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hyenakit.layers.base import OpCaller
from hyenakit.layers.registry import CUSTOM, describe
from hyenakit.layers.streaming import dotted

_IGNORED = {*vars(nn.Module()), "_arguments", "_as_built", "device"}
_MOST_ITEMS = 64  # Of a list or a dict.


def remembered(layer: nn.Module) -> nn.Module:
    """A new layer, which keeps its fingerprint if it needs one."""
    if describe(layer)["kind"] == CUSTOM:
        vars(layer).setdefault("_as_built", _attributes(layer))
    return layer


def fingerprint(layer: nn.Module) -> dict[str, Any]:
    """The attributes that it was built with. One that is named like a keyword counts as it is."""
    layer = getattr(layer, "_orig_mod", layer)  # torch.compile's wrapper.
    now, keywords = _attributes(layer), inspect.signature(type(layer).__init__).parameters
    plain = {name for name in keywords if not isinstance(getattr(layer, name, None), Tensor)}
    return vars(layer).get("_as_built", {}) | {name: now[name] for name in now if name in plain}


def check_same(layer: nn.Module, saved: dict[str, Any], argument: str) -> None:
    for name, value in fingerprint(layer).items():
        if name in saved and not _same(value, saved[name]):
            raise ValueError(
                f"{argument} makes a layer whose {name} is {value!r}, but it was {saved[name]!r} "
                "when saved; pass a factory with the same keywords, or remove the entry from "
                "config.json if it does not matter"
            )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
    return a == b


def _attributes(layer: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, module in layer.named_modules():
        if path and type(module).__module__.startswith("torch.nn."):
            found[path] = type(module).__name__
        loose = {name: getattr(module, name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | loose).items():
            if name not in _IGNORED and not (name == "backends" and isinstance(module, OpCaller)):
                found.update(_plain(dotted(path, name), value))
    return found


def _plain(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """What JSON can hold of an attribute."""
    if isinstance(value, bool | int | float | str | None):
        yield name, value
    elif isinstance(value, Tensor):
        if not (value.is_meta or value.is_complex()):
            yield name, value.detach().cpu().double().abs().sum().item()
    elif inspect.isroutine(value):
        yield name, getattr(value, "__name__", "")
    elif depth and isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _plain(f"{name}[{key}]", inner, depth - 1)
