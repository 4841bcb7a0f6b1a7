"""Rebuilding a model from its files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hyenakit.errors import InputError
from hyenakit.layers.base import Device
from hyenakit.layers.registry import Factory
from hyenakit.models.classifier import SequenceClassifier
from hyenakit.models.io import hub, importers
from hyenakit.models.io.building import Ffn, build, has_only_our_layers
from hyenakit.models.io.files import CONFIG, TOKENIZER, WEIGHTS, read_json
from hyenakit.models.io.saving import (
    FORMAT,
    RUN_CHECKPOINT,
    is_from_transformers,
    read_config,
    settings_in,
)
from hyenakit.models.io.tensors import read_names, read_tensors, tie, weight_files
from hyenakit.models.io.tokenizer_files import read_tokenizer
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer


def load(
    path: str | PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    mixers: Mapping[str, Factory] | None = None,
    ffn: Ffn | None = None,
    heads: int | None = None,
    tokenizer: Tokenizer | str | PathLike[str] | None = None,
    rotary_scale: float | None = None,
) -> LanguageModel | SequenceClassifier:
    """Load a model in eval mode, by default on the CPU.

    `path` is a folder that `save` wrote, a Hugging Face HyenaDNA or Llama folder, an original H3
    model.pt, or Evo 2's file. Ours and Evo 2 default to the dtypes that they were saved in, and the
    others to float32. The string "hf://org/name", with any "@revision", fetches one of these from
    the Hugging Face Hub. No other path uses the network.

    A file cannot name code to run. If the model has layers of your own, first import the module
    that registers them. Of those that are not registered, pass the factories again: `mixers` by
    the names they were saved under, and `ffn`. An H3 file records neither the `heads` of its
    attention nor its `tokenizer`, which may be the path of a tokenizer.json. An Evo 2 file that has
    neither its published name nor its config beside it needs its `rotary_scale`.
    """
    if isinstance(path, str) and path.startswith(hub.SCHEME):
        path = hub.fetch(path, [FORMAT, *importers.MODEL_TYPES])
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for ~notes)
    importers.check_not_original_hyenadna(path)
    model: LanguageModel | SequenceClassifier
    with _explained(path):
        evo2 = importers.find_evo2(path)
    if evo2 is None and path.exists():
        _check_unused("any model but Evo 2's original file", rotary_scale=rotary_scale)
    if evo2 is not None:
        _check_unused("an Evo 2 file", mixers=mixers, ffn=ffn, heads=heads, tokenizer=tokenizer)
        with _explained(evo2):
            model = importers.load_evo2(evo2, rotary_scale, device, dtype)
    elif path.is_file():
        if path.name in (CONFIG, WEIGHTS, TOKENIZER):
            raise InputError(f"{path} is one file of a model; pass its folder, {path.parent}")
        _check_unused("an H3 file", mixers=mixers, ffn=ffn)
        with _explained(path):
            model = importers.load_h3(path, heads, tokenizer, dtype or torch.float32)
    elif (config := read_json(_required(path, CONFIG))).get("model_type", FORMAT) != FORMAT:
        _check_unused(
            "a Hugging Face folder", mixers=mixers, ffn=ffn, heads=heads, tokenizer=tokenizer
        )
        with _explained(path):
            model = _importer(config["model_type"])(path, config, dtype or torch.float32)
    else:
        _check_unused("a hyenakit folder", heads=heads, tokenizer=tokenizer)
        with _explained(path):
            model = _load_saved(path, mixers, ffn, device, dtype)
    return model.to(device=device, dtype=dtype).eval()


def _load_saved(
    folder: Path,
    mixers: Mapping[str, Factory] | None,
    ffn: Ffn | None,
    device: Device,
    dtype: torch.dtype | None,
) -> Any:
    config, files = read_config(folder), weight_files(folder)
    names, ties = read_names(files, config.get("ties", {}))
    settings = settings_in(config)
    _check_depth(settings["depth"], [*names, *ties])
    # Other layers are built whole, and their initial weights must not move the random stream.
    ours = has_only_our_layers(settings) and not (mixers or ffn)
    with torch.device("meta") if ours else torch.random.fork_rng(devices=[]):
        model = build(settings, mixers, ffn)
    model.tokenizer = _json_tokenizer(folder, config) or model.tokenizer
    wanted = {} if dtype is None else model.to(dtype).state_dict()
    tensors = read_tensors(files, device, {name: x.dtype for name, x in wanted.items()})
    try:
        model.load_state_dict(tensors | {name: tensors[ties[name]] for name in ties}, assign=True)
    except RuntimeError as error:
        raise InputError(f"{folder / WEIGHTS} does not match its {CONFIG}. {error}") from error
    tie(model, ties)
    return model


def _json_tokenizer(folder: Path, config: dict[str, Any]) -> JsonTokenizer | None:
    """`transformers` saves a tokenizer apart from its model: maybe another one, maybe none."""
    kind = config["tokenizer"] and config["tokenizer"]["kind"]
    if not is_from_transformers(config):
        return read_tokenizer(_required(folder, TOKENIZER).parent) if kind == "json" else None
    found = read_tokenizer(folder) if (folder / TOKENIZER).exists() else None
    still_bytes = kind == "bytes" and found and found.vocab_size == ByteTokenizer.vocab_size
    return None if still_bytes else found


def _required(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise FileNotFoundError(f"no model at {folder}: {_why_missing(folder, name)}")
    return folder / name


def _why_missing(folder: Path, name: str) -> str:
    run = folder.parent if folder.name == "model" else folder
    if (run / RUN_CHECKPOINT).exists() and not (run / "model").exists():
        return (
            f"the run in {run} has not finished. Repeat its command; with "
            "trainer.max_steps set to the saved step, that saves the model as it is now"
        )
    if not folder.exists():
        return "it does not exist"
    inner = [path for path in (folder / "model", folder / "model.pt") if path.exists()]
    hint = f"; did you mean {inner[0]}?" if inner else ""
    if (folder / "adapter_config.json").exists():
        hint = "; it holds a peft adapter, so merge that into its model and save the result"
    return f"{name} is missing{hint}"


def _check_unused(source: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= does not apply to {source}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Report what a checkpoint's settings and shapes break as a fault of that checkpoint."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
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


def _check_depth(depth: Any, names: list[str]) -> None:
    """Building takes a time that grows with the depth, so that must be true first."""
    blocks = len({name.split(".")[2] for name in names if name.startswith("backbone.blocks.")})
    if depth != blocks:
        raise ValueError(f"{WEIGHTS} does not match its {CONFIG}: depth is {blocks}, not {depth!r}")
