"""A config to a model. Whatever can be refused is refused here."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn

from hyenakit.data.files import local_path, reading
from hyenakit.errors import InputError
from hyenakit.layers import set_backend
from hyenakit.models import LanguageModel, load
from hyenakit.models.backbone import Factory
from hyenakit.models.model import Model
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.training import schema

_ADVICE = {
    r"pass mixers=\{'(.*)': factory\}": r"pass +model.mixers.\1._target_=CLASS",
    r"pass ffn=factory": "pass model.ffn._target_=CLASS",
    r"pass heads=": "convert it first, with hyenakit.load(FILE, heads=N).save(FOLDER)",
}


def build_model(config: schema.Config, spare_ids: int = 0) -> Model:
    """The model of `init_from`, or a new language model with `spare_ids` past its tokenizer's."""
    if config.init_from is None:
        model: Model = _new_model(config, spare_ids)
    else:
        model = _saved_model(config.init_from, config.model, config.data.tokenizer)
    return fit_to_run(model, config)


def fit_to_run(model: Model, config: schema.Config) -> Model:
    """Give the model the run's backend, and check that it takes the run's length."""
    try:
        if config.backend != AUTO:  # Otherwise each layer keeps the backend it was built with.
            set_backend(model, config.backend)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    limit = model.backbone.max_length
    if limit is not None and config.data.length > limit:
        raise InputError(f"data.length={config.data.length} is past a mixer's max_length={limit}")
    return model


def _new_model(config: schema.Config, spare_ids: int) -> LanguageModel:
    tokenizer = _tokenizer(config.data.tokenizer)
    model = language_model(config.model, tokenizer.vocab_size + spare_ids)
    model.tokenizer = tokenizer
    return model


def language_model(
    spec: schema.Model, vocab_size: int, norm: str = "rms", learned_positions: int | None = None
) -> LanguageModel:
    mixers = {name: _factory(f"model.mixers.{name}", layer) for name, layer in spec.mixers.items()}
    ffn = _factory("model.ffn", spec.ffn)
    with _blame("model", settings=["pattern"]):
        return LanguageModel(
            vocab_size,
            spec.d_model,
            spec.depth,
            mixers=mixers,
            pattern=spec.pattern,
            ffn=ffn,
            norm=norm,
            learned_positions=learned_positions,
        )


def _saved_model(path: str, spec: schema.Model, tokenizer_path: str | None) -> Model:
    """A file cannot name a user's own layers, so those come from `spec`."""
    own = {name: layer for name, layer in spec.mixers.items() if _is_foreign(layer)}
    mixers = {name: _factory(f"model.mixers.{name}", layer) for name, layer in own.items()}
    ffn = _factory("model.ffn", spec.ffn) if _is_foreign(spec.ffn) else None
    try:
        model = load(local_path(path), dtype=torch.float32, mixers=mixers or None, ffn=ffn).train()
    except (InputError, OSError) as error:  # What `load` asks for, in a command's terms.
        message = str(error)
        for keyword, advice in _ADVICE.items():
            message = re.sub(keyword, advice, message)
        raise InputError(f"init_from: {message}") from error
    if tokenizer_path is not None:
        if model.tokenizer is not None:
            raise InputError(f"{path} has its own tokenizer; leave data.tokenizer out")
        model.tokenizer = _tokenizer(tokenizer_path)
        if model.tokenizer.vocab_size > model.backbone.vocab_size:
            raise InputError(
                f"{tokenizer_path} has {model.tokenizer.vocab_size} ids, "
                f"but {path} takes only {model.backbone.vocab_size}"
            )
    return model


def _is_foreign(layer: dict[str, Any]) -> bool:
    return not str(layer.get("_target_")).startswith("hyenakit.")


def _tokenizer(path: str | None) -> Tokenizer:
    if path is None:
        return ByteTokenizer()
    with reading(file := local_path(path)):
        return JsonTokenizer.from_file(file.absolute())


def _factory(key: str, layer: dict[str, Any]) -> Factory:
    if "_target_" not in layer:
        raise InputError(f"{key} needs a _target_: the dotted name of its class")
    try:
        partial = instantiate(layer, _partial_=True, _convert_="all")
    except InstantiationException as error:
        if not isinstance(error.__cause__, ImportError | ValueError | None):
            raise
        reason = str(error.__cause__ or error).splitlines()[:2]
        raise InputError(f"{key}._target_: {' '.join(reason)}") from error
    try:
        inspect.signature(partial.func).bind(0, **partial.keywords)
    except TypeError as error:
        raise InputError(f"{key}: {layer['_target_']} {error}") from error

    def build(d_model: int) -> nn.Module:
        with _blame(key, settings=["d_model", *partial.keywords]):
            return partial(d_model)

    return build


@contextmanager
def _blame(key: str, settings: list[str]) -> Iterator[None]:
    """Report an error that names one of the user's settings. Any other is a bug, and passes on."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError) or set(re.findall(r"\w+", str(error))).isdisjoint(
            settings
        ):
            raise
        raise InputError(f"{key}: {error}") from error


def check_mixers_take(model: Model, keyword: str, purpose: str) -> None:
    """A user's own mixer may lack `segments` or `mask`."""
    blocks: Any = model.backbone.blocks
    for name, block in zip(model.backbone.pattern, blocks, strict=False):
        try:
            inspect.signature(block.mixer.forward).bind_partial(**{keyword: None})
        except TypeError as error:
            raise InputError(
                f"model.mixers.{name} must take forward(x, {keyword}=...) to {purpose}"
            ) from error
