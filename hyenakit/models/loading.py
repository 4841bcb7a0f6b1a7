"""Rebuilding a model from its folder."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model
from torch import nn

from hyenakit.errors import InputError
from hyenakit.models.backbone import Factory
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.saving import CONFIG, CUSTOM, LAYERS, TOKENIZER, WEIGHTS, read_config
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer

MODELS = {"LanguageModel": LanguageModel}
TOKENIZERS = {
    "bytes": lambda folder: ByteTokenizer(),
    "json": lambda folder: JsonTokenizer.from_file(folder / TOKENIZER),
}
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def load(
    path: str | PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    mixers: Mapping[str, Factory] | None = None,
    ffn: Factory | None = None,
) -> LanguageModel:
    """Load a saved model in eval mode: by default on the CPU, in the dtype it was saved in.

    A file cannot name code to run. If the model has layers of your own, pass their factories
    again: `mixers` by the names they were saved under, and `ffn`.
    """
    folder = Path(path).expanduser()
    _check_folder(folder)
    config = read_config(folder)
    try:
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random stream alone.
            model = _build(folder, config, mixers or {}, ffn)
    except KeyError as error:
        raise InputError(f"cannot load {folder}: {CONFIG} lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot load {folder}: {error}") from error
    _load_weights(model, folder / WEIGHTS)
    return model.to(device=device, dtype=dtype).eval()


def _check_folder(folder: Path) -> None:
    if not folder.exists():
        raise FileNotFoundError(f"no model at {folder}: it does not exist")
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a model is a folder with {CONFIG} and {WEIGHTS}")
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            inner = folder / "model"
            hint = f"; did you mean {inner}?" if (inner / CONFIG).is_file() else ""
            raise FileNotFoundError(f"no model at {folder}: {name} is missing{hint}")


def _build(
    folder: Path, config: dict[str, Any], own_mixers: Mapping[str, Factory], own_ffn: Factory | None
) -> LanguageModel:
    keywords = {key: value for key, value in config.items() if not key.startswith("format")}
    cls = _look_up(MODELS, keywords.pop("kind"))
    dtype = _look_up(DTYPES, keywords.pop("dtype"))
    tokenizer = keywords.pop("tokenizer")
    saved_mixers = dict(keywords.pop("mixers"))
    mixers = {
        name: own_mixers.get(name) or _factory(layer, f"mixers={{{name!r}: factory}}")
        for name, layer in saved_mixers.items()
    }
    saved_ffn = keywords.pop("ffn")
    model = cls(**keywords, mixers=mixers, ffn=own_ffn or _factory(saved_ffn, "ffn=factory"))
    model.tokenizer = None if tokenizer is None else _look_up(TOKENIZERS, tokenizer["kind"])(folder)
    return model.to(dtype)


def _factory(layer: dict[str, Any], argument: str) -> Factory:
    if layer["kind"] == CUSTOM:
        raise ValueError(f"it has a layer that is not part of hyenakit; pass {argument}")
    return partial(_look_up(LAYERS, layer["kind"]), **layer["settings"])


def _look_up(table: Mapping[str, Any], kind: str) -> Any:
    if kind not in table:
        raise ValueError(
            f"{CONFIG} names {kind!r}, which may need a newer hyenakit; "
            f"this one knows {', '.join(table)}"
        )
    return table[kind]


def _load_weights(model: nn.Module, path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            dtypes = {name: file.get_tensor(name).dtype for name in file.keys()}  # noqa: SIM118
            ties = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or is not a safetensors file: {error}") from error
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        # Copying would round a tensor that was saved more precisely than the rest.
        tensor.data = tensor.data.to(dtypes.get(name, tensor.dtype))
        if ties.get(name) in tensors:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensors[ties[name]])
    try:
        load_model(model, path)
    except RuntimeError as error:
        raise InputError(f"{path} does not match its {CONFIG}. {error}") from error
