"""Rebuilding a model from its files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from hyenakit.errors import InputError
from hyenakit.models import importers
from hyenakit.models.backbone import Backbone, Factory
from hyenakit.models.classifier import SequenceClassifier
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.saving import (
    CONFIG,
    CUSTOM,
    LAYERS,
    TOKENIZER,
    WEIGHTS,
    read_config,
    read_json,
)
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer


def _classifier(
    outputs: int, pool: str, classes: list[str] | None, **backbone: Any
) -> SequenceClassifier:
    model = SequenceClassifier(Backbone(**backbone), outputs, pool=pool)
    model.classes = classes
    return model


MODELS = {"LanguageModel": LanguageModel, "SequenceClassifier": _classifier}
TOKENIZERS = {
    "bytes": lambda folder: ByteTokenizer(),
    "json": lambda folder: JsonTokenizer.from_file(_required(folder, TOKENIZER)),
}
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def load(
    path: str | PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    mixers: Mapping[str, Factory] | None = None,
    ffn: Factory | None = None,
    heads: int | None = None,
    tokenizer: Tokenizer | str | PathLike[str] | None = None,
) -> LanguageModel | SequenceClassifier:
    """Load a model in eval mode, by default on the CPU.

    `path` is a folder that `save` wrote, a Hugging Face HyenaDNA or Llama folder, or an original
    H3 model.pt. Ours default to the dtype they were saved in, and the others to float32.

    A file cannot name code to run. If the model has layers of your own, pass their factories
    again: `mixers` by the names they were saved under, and `ffn`. An H3 file records neither the
    `heads` of its attention nor its `tokenizer`, which may be the path of a tokenizer.json.
    """
    path = Path(path).expanduser()
    importers.check_not_original_hyenadna(path)
    model: LanguageModel | SequenceClassifier
    if path.is_file():
        if path.name in (CONFIG, WEIGHTS, TOKENIZER):
            raise InputError(f"{path} is one file of a model; pass its folder, {path.parent}")
        _check_unused("an H3 file", mixers=mixers, ffn=ffn)
        with _explained(path):
            model = importers.load_h3(path, heads, tokenizer, dtype or torch.float32)
    elif "model_type" in (config := read_json(_required(path, CONFIG))):
        _check_unused(
            "a Hugging Face folder", mixers=mixers, ffn=ffn, heads=heads, tokenizer=tokenizer
        )
        with _explained(path):
            model = _importer(config["model_type"])(path, config, dtype or torch.float32)
    else:
        _check_unused("a hyenakit folder", heads=heads, tokenizer=tokenizer)
        # The file holds every tensor of our layers. Other layers are built whole, and the initial
        # weights that they draw must not move the caller's random stream.
        building = torch.random.fork_rng(devices=[]) if mixers or ffn else torch.device("meta")
        with _explained(path), building:
            model = _build(path, read_config(path), mixers or {}, ffn)
        _load_weights(model, _required(path, WEIGHTS))
    return model.to(device=device, dtype=dtype).eval()


def _required(folder: Path, name: str) -> Path:
    if not folder.exists():
        raise FileNotFoundError(f"no model at {folder}: it does not exist")
    if not (folder / name).is_file():
        inner = [path for path in (folder / "model", folder / "model.pt") if path.exists()]
        hint = f"; did you mean {inner[0]}?" if inner else ""
        raise FileNotFoundError(f"no model at {folder}: {name} is missing{hint}")
    return folder / name


def _check_unused(source: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= does not apply to {source}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Report what a checkpoint's settings and shapes break as a fault of that checkpoint."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"cannot load {path}: it lacks the key {error}") from error
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load {path}: {error}") from error


def _importer(model_type: str) -> Callable[..., LanguageModel]:
    if model_type not in importers.MODEL_TYPES:
        known = " and ".join(importers.MODEL_TYPES)
        raise ValueError(f"its model_type is {model_type!r}, and hyenakit imports only {known}")
    return importers.MODEL_TYPES[model_type]


def _build(
    folder: Path, config: dict[str, Any], own_mixers: Mapping[str, Factory], own_ffn: Factory | None
) -> LanguageModel | SequenceClassifier:
    keywords = {key: value for key, value in config.items() if not key.startswith("format")}
    build = _look_up(MODELS, keywords.pop("kind"))
    dtype = _look_up(DTYPES, keywords.pop("dtype"))
    tokenizer = keywords.pop("tokenizer")
    saved_mixers = dict(keywords.pop("mixers"))
    mixers = {
        name: own_mixers.get(name) or _factory(layer, f"mixers={{{name!r}: factory}}")
        for name, layer in saved_mixers.items()
    }
    saved_ffn = keywords.pop("ffn")
    model = build(**keywords, mixers=mixers, ffn=own_ffn or _factory(saved_ffn, "ffn=factory"))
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
    """Each tensor takes the dtype that it was saved in."""
    try:
        with safe_open(path, "pt") as file:
            # Without a copy they would map the file, which may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            ties = {name: to for name, to in (file.metadata() or {}).items() if to in tensors}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or is not a safetensors file: {error}") from error
    try:
        model.load_state_dict(tensors | {name: tensors[ties[name]] for name in ties}, assign=True)
    except RuntimeError as error:
        raise InputError(f"{path} does not match its {CONFIG}. {error}") from error
    loaded = model.state_dict(keep_vars=True)
    for name, original in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, loaded[original])
