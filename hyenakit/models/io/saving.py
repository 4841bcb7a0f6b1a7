"""The saved form of a model: a folder that `load` opens, and so does `transformers`.

Format 2 added to format 1 all that `transformers` needs: the keys in `ABOUT` from `model_type` on,
a tokenizer.json for bytes, tokenizer_config.json and generation_config.json.
"""

import warnings
from dataclasses import fields
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hyenakit.atomic import replacing_in
from hyenakit.errors import InputError
from hyenakit.layers import registry
from hyenakit.layers.registry import CUSTOM, Description, Factory
from hyenakit.models.config import Config
from hyenakit.models.fingerprint import fingerprint
from hyenakit.models.io.files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WEIGHTS,
    read_json,
    write_json,
)
from hyenakit.models.io.tensors import named_tensors, ties_of, write_tensors
from hyenakit.models.io.tokenizer_files import generation_config, write_tokenizer
from hyenakit.models.tokenizer import ByteTokenizer, Tokenizer

if TYPE_CHECKING:
    from hyenakit.models.model import Model

FORMAT, FORMAT_VERSION = "hyenakit", 2
CHECKPOINT_FORMAT = "hyenakit-checkpoint"  # That of a run, which `load` is sometimes handed.
RUN_CHECKPOINT = "checkpoints/last.ckpt"
# The keys of config.json that are not settings.
ABOUT = ("format", "format_version", "model_type", "max_position_embeddings", "ties", "settings")


def save(model: "Model", folder: Path) -> None:
    """A model already in `folder` is replaced only once the new one is on disk."""
    settings, tokenizer, limit = settings_of(model), model.tokenizer, model.backbone.max_length
    about = FORMAT, FORMAT_VERSION, FORMAT, limit, ties_of(model), [*settings]
    generation = generation_config(tokenizer, model.backbone.vocab_size)
    try:
        old = read_config(folder) if (folder / CONFIG).exists() else {}
    except InputError as error:
        raise FileExistsError(f"will not save over another file: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    with replacing_in(folder) as staging:
        write_json(staging / CONFIG, dict(zip(ABOUT, about, strict=True)) | settings)
        write_json(staging / GENERATION_CONFIG, generation)
        if tokenizer is not None:
            write_tokenizer(tokenizer, staging, limit)
        write_tensors(model, staging / WEIGHTS)
    if tokenizer is None and old.get("tokenizer"):  # `AutoTokenizer` would still open that one.
        for name in (TOKENIZER, TOKENIZER_CONFIG):
            (folder / name).unlink(missing_ok=True)


def settings_of(model: "Model") -> dict[str, Any]:
    """The settings in config.json, once it is sure that `load` can build the model from them."""
    backbone, head = model.backbone, model._head_settings()
    blocks: Any = backbone.blocks
    kind, tokenizer = head.pop("kind"), model.tokenizer
    keywords = {**head, "vocab_size": backbone.vocab_size, **backbone.config.keywords()}
    mixers: dict[str, nn.Module] = {}
    for name, block in zip(cycle(backbone.pattern), blocks):
        first = mixers.setdefault(name, block.mixer)
        if registry.describe(first) != registry.describe(block.mixer):
            raise ValueError(
                f"cannot save a model whose {name!r} layers differ in kind or settings"
            )
    ffns = _shortest_pattern([block.ffn for block in blocks])
    with torch.device("meta"):
        blanks = {name: _blank(mixer) for name, mixer in mixers.items()}
        rebuilt = model._built(**keywords, mixers=blanks, ffn=[_blank(b.ffn) for b in blocks])
    _check_loadable(model, rebuilt)
    _warn_of_changed_settings(model, rebuilt)
    return {
        "kind": kind,
        "dtype": str(backbone.embedding.weight.dtype).removeprefix("torch."),
        "tokenizer": None if tokenizer is None else _describe_tokenizer(tokenizer),
        **keywords,
        "mixers": {name: _describe(mixer) for name, mixer in mixers.items()},
        "ffn": _describe(ffns[0]) if len(ffns) == 1 else list(map(_describe, ffns)),
    }


def _describe_tokenizer(tokenizer: Tokenizer) -> dict[str, str]:
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"only a ByteTokenizer or a JsonTokenizer can be saved, got {type(tokenizer).__name__}"
        )
    return {"kind": "bytes" if isinstance(tokenizer, ByteTokenizer) else "json"}


def _describe(layer: nn.Module) -> Description:
    description = registry.describe(layer)
    if description["kind"] != CUSTOM:
        return description
    if registry.kind_of(type(layer)):
        unsaved = [k for k, v in registry.settings(layer).items() if CUSTOM in registry.kinds_in(v)]
        warnings.warn(
            f"load will need the factory of {type(layer).__name__}: its {', '.join(unsaved)} is "
            "neither a JSON value nor a registered layer",
            stacklevel=2,
        )
    return description | {"attributes": fingerprint(layer)}


def _shortest_pattern(layers: list[nn.Module]) -> list[nn.Module]:
    """The first few layers, whose kinds and settings the rest repeat."""
    found = [(registry.describe(layer), fingerprint(layer)) for layer in layers]
    return layers[: next(n for n in range(1, len(found) + 1) if found[n:] == found[:-n])]


def is_built_in(description: Any) -> bool:
    """Whether it names only our layers. Those build on the meta device, as a user's may not."""
    kinds = registry.kinds_in(description)
    return all(registry.is_built_in(registry.KINDS.get(kind, object)) for kind in kinds)


def _blank(layer: nn.Module) -> Factory:
    """Makes the layer as `load` would. One that is not registered stands for itself."""
    description = registry.describe(layer)
    if description["kind"] == CUSTOM:
        return lambda _: layer
    factory = registry.Described(description)
    return factory if is_built_in(description) else cache(partial(_on_the_cpu, factory))


def _on_the_cpu(factory: Factory, d_model: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return factory(d_model).to("meta")


def _check_loadable(model: nn.Module, rebuilt: nn.Module) -> None:
    ours, theirs = ({(k, v.shape) for k, v in named_tensors(m).items()} for m in (model, rebuilt))
    if ours != theirs:
        name, _ = min(ours - theirs or theirs - ours)
        raise ValueError(
            f"cannot save a model that load could not rebuild: {name} does not fit its settings. "
            "Merge any adapters and undo other surgery first, or save the state_dict yourself"
        )


def _warn_of_changed_settings(model: nn.Module, rebuilt: nn.Module) -> None:
    """A user's layer is saved with the keywords that built it, whatever was assigned since."""
    fresh = dict(rebuilt.named_modules(remove_duplicate=False))
    for path, layer in model.named_modules():
        blank = fresh.get(path.replace("._orig_mod", ""))  # torch.compile's wrapper.
        for name in registry.settings(layer):
            now, loaded = getattr(layer, name, None), getattr(blank, name, None)
            if all(isinstance(x, int | float | str) for x in (now, loaded)) and now != loaded:
                warnings.warn(
                    f"{type(layer).__name__}'s {name} is {now!r}, but load will build it with "
                    f"{loaded!r}; keep a value that changes in a buffer",
                    stacklevel=2,
                )


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's config.json, if it is ours and in a format that this version reads."""
    config = read_json(folder / CONFIG)
    check_format(config, folder / CONFIG)
    return config


def check_format(config: dict[str, Any], source: object) -> None:
    if config.get("format") != FORMAT:
        raise InputError(f"{source} is not the config of a hyenakit model")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{source} is damaged: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "hyenakit reads; upgrade hyenakit"
        )


def is_from_transformers(config: dict[str, Any]) -> bool:
    return "transformers_version" in config


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    """What builds the model. `transformers` adds any keys, so the list tells ours from those."""
    if is_from_transformers(config):
        ours = {*config["settings"], *(field.name for field in fields(Config))}
        return {key: value for key, value in config.items() if key in ours}
    return {key: value for key, value in config.items() if key not in ABOUT}
