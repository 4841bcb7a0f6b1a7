"""The saved form of a model: a folder with config.json and model.safetensors."""

import json
import os
import shutil
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyenakit import layers
from hyenakit.errors import InputError
from hyenakit.models.backbone import Backbone
from hyenakit.models.tokenizer import ByteTokenizer

CONFIG, WEIGHTS = "config.json", "model.safetensors"
FORMAT, FORMAT_VERSION = "hyenakit", 1

# The only classes that a saved file can name.
LAYERS: dict[str, Any] = {
    "Attention": layers.Attention,
    "H3": layers.H3,
    "Hyena": layers.Hyena,
    "HyenaLI": layers.HyenaLI,
    "HyenaMR": layers.HyenaMR,
    "HyenaSE": layers.HyenaSE,
    "MLP": layers.MLP,
    "S4D": layers.S4D,
    "SwiGLU": layers.SwiGLU,
}
CUSTOM = "custom"


def describe(kind: str, backbone: Backbone, tokenizer: ByteTokenizer | None) -> dict[str, Any]:
    """The contents of config.json."""
    if not isinstance(tokenizer, ByteTokenizer | None):
        raise TypeError(f"only a ByteTokenizer can be saved, got a {type(tokenizer).__name__}")
    mixers: dict[str, list[Any]] = {name: [] for name in backbone.pattern}
    for name, block in zip(cycle(backbone.pattern), backbone.blocks):
        mixers[name].append(block.mixer)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "dtype": str(backbone.embedding.weight.dtype).removeprefix("torch."),
        "tokenizer": None if tokenizer is None else {"kind": "bytes"},
        "vocab_size": backbone.vocab_size,
        "d_model": backbone.d_model,
        "depth": backbone.depth,
        "pattern": list(backbone.pattern),
        "mixers": {name: _describe_alike(name, alike) for name, alike in mixers.items()},
        "ffn": _describe_alike("ffn", [block.ffn for block in backbone.blocks]),
    }


def _describe_alike(name: str, alike: list[Any]) -> dict[str, Any]:
    first, *rest = map(_describe_layer, alike)
    if any(other != first for other in rest):
        raise ValueError(f"cannot save a model whose {name!r} layers differ in kind or settings")
    return first


def blank(layer: Any, d_model: int) -> nn.Module:
    """The layer as `load` would build it; one that is not ours stands for itself."""
    saved = _describe_layer(layer)
    return layer if saved["kind"] == CUSTOM else LAYERS[saved["kind"]](d_model, **saved["settings"])


def check_loadable(model: nn.Module, rebuilt: nn.Module) -> None:
    ours, theirs = ({(k, v.shape) for k, v in named_tensors(m).items()} for m in (model, rebuilt))
    if ours != theirs:
        name, _ = min(ours - theirs or theirs - ours)
        raise ValueError(
            f"cannot save a model that load could not rebuild: {name} does not fit its settings. "
            "Merge any adapters and undo other surgery first, or save the state_dict yourself"
        )


def _describe_layer(layer: Any) -> dict[str, Any]:
    layer = getattr(layer, "_orig_mod", layer)  # torch.compile's wrapper.
    for kind, cls in LAYERS.items():
        if type(layer) is cls:  # A subclass may compute something else.
            return {"kind": kind, "settings": layer.settings()}
    return {"kind": CUSTOM}


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's config.json, if it is ours and in a format that this version reads."""
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise InputError(f"{path} is not the config of a hyenakit model")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "hyenakit reads; upgrade hyenakit"
        )
    return config


def write(folder: Path, config: dict[str, Any], model: nn.Module) -> None:
    """Save into `folder`. A model already there is replaced only once the new one is on disk."""
    if (folder / CONFIG).exists():
        try:
            read_config(folder)
        except InputError as error:
            raise FileExistsError(f"will not save over another file: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".saving-") as temporary:
        staging = Path(temporary)
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        _write_weights(model, staging / WEIGHTS)
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors ignores the umask.
        for name in (CONFIG, WEIGHTS):
            with (staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        _move_into_place(staging, folder)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with the names it would have if nothing in it were compiled."""
    tensors = model.state_dict(keep_vars=True)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def _write_weights(model: nn.Module, path: Path) -> None:
    """A tied tensor is stored once, and the metadata maps its other names to that one."""
    tensors, ties, names = {}, {}, dict[int, str]()
    for name, tensor in named_tensors(model).items():
        if names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        else:
            ties[name] = names[id(tensor)]
    save_file(tensors, path, metadata=ties or None)


def _move_into_place(staging: Path, folder: Path) -> None:
    previous = staging / "previous.json"
    if (folder / CONFIG).exists():
        shutil.copy(folder / CONFIG, previous)
    try:
        (staging / CONFIG).replace(folder / CONFIG)
        (staging / WEIGHTS).replace(folder / WEIGHTS)
    finally:
        if (staging / WEIGHTS).exists() and previous.exists():
            previous.replace(folder / CONFIG)  # The old weights are still there, and need it.
