"""The saved form of a model: a folder with config.json, model.safetensors, any tokenizer.json."""

import json
import warnings
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyenakit.atomic import replacing_in
from hyenakit.errors import InputError
from hyenakit.layers import registry
from hyenakit.layers.registry import CUSTOM, Description, Factory
from hyenakit.models.fingerprint import fingerprint
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer

if TYPE_CHECKING:
    from hyenakit.models.model import Model

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FORMAT, FORMAT_VERSION = "hyenakit", 1
CHECKPOINT_FORMAT = "hyenakit-checkpoint"  # That of a run, which `load` is sometimes handed.


def save(model: "Model", folder: Path) -> None:
    """A model already in `folder` is replaced only once the new one is on disk."""
    config = _config(model)
    if (folder / CONFIG).exists():
        try:
            read_config(folder)
        except InputError as error:
            raise FileExistsError(f"will not save over another file: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    with replacing_in(folder) as staging:
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        if isinstance(model.tokenizer, JsonTokenizer):
            (staging / TOKENIZER).write_text(model.tokenizer.definition, encoding="utf-8")
        _write_weights(model, staging / WEIGHTS)


def _config(model: "Model") -> dict[str, Any]:
    """The contents of config.json, once it is sure that `load` can build the model from them."""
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
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(contents, dict):
        raise InputError(f"{path} is not a JSON object")
    return contents


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's config.json, if it is ours and in a format that this version reads."""
    path = folder / CONFIG
    config = read_json(path)
    if config.get("format") != FORMAT:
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
