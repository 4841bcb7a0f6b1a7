"""A config to a model. Whatever can be refused is refused here."""

from typing import Any

from hyenakit.data.files import local_path, reading
from hyenakit.errors import InputError
from hyenakit.layers import set_backend
from hyenakit.layers.registry import KINDS
from hyenakit.layers.streaming import takes
from hyenakit.models import LanguageModel
from hyenakit.models.model import Model
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.training.config import schema, starting
from hyenakit.training.config.factories import factory, ffn_factories, naming


def build_model(config: schema.Config, given: Model | None = None, spare_ids: int = 0) -> Model:
    """The `given` model, that of `init_from`, or a new one with `spare_ids` past its tokenizer."""
    if given is None and config.init_from is not None:
        given = starting.saved_model(config.init_from, config.model).float()
    if given is None:
        if config.finetune != "full":
            raise InputError(f"finetune={config.finetune} needs a trained model; pass init_from")
        return fit_to_run(_new_model(config, spare_ids), config)
    starting.apply_model_keys(given, config)
    if config.data.tokenizer is not None:
        _add_tokenizer(given, config.data.tokenizer, starting.name_of(config))
    return fit_to_run(given, config)


def fit_to_run(model: Model, config: schema.Config) -> Model:
    """Give the model the run's backend, and check that it takes the run's length."""
    try:
        if config.backend != AUTO:  # Otherwise each layer keeps the backend it was built with.
            set_backend(model, config.backend)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    limit = model.backbone.max_length
    if limit is not None and config.data.length > limit:
        source = f", which {config.init_from} was built with" if config.init_from else ""
        raise InputError(
            f"data.length={config.data.length} is past a mixer's max_length={limit}{source}; "
            f"set data.length={limit} or less"
        )
    return model


def _new_model(config: schema.Config, spare_ids: int) -> LanguageModel:
    tokenizer = _tokenizer(config.data.tokenizer)
    model = language_model(config.model, tokenizer.vocab_size + spare_ids)
    model.tokenizer = tokenizer
    return model


def language_model(spec: schema.Model, vocab_size: int) -> LanguageModel:
    """`pattern` may also name a registered kind, which then has its default settings."""
    entries = {name: name for name in spec.pattern if name in KINDS} | spec.mixers
    mixers = {name: factory(f"model.mixers.{name}", layer) for name, layer in entries.items()}
    with naming("model"):
        return LanguageModel(
            vocab_size,
            **spec.keywords(),
            mixers=mixers,
            ffn=ffn_factories(spec),
            tie_embeddings=spec.tie_embeddings,
        )


def _add_tokenizer(model: Model, path: str, source: str) -> None:
    if model.tokenizer is not None:
        raise InputError(f"{source} has its own tokenizer; leave data.tokenizer out")
    tokenizer = _tokenizer(path)
    if tokenizer.vocab_size > model.backbone.vocab_size:
        raise InputError(
            f"{path} has {tokenizer.vocab_size} ids, "
            f"but {source} takes only {model.backbone.vocab_size}"
        )
    model.tokenizer = tokenizer


def _tokenizer(path: str | None) -> Tokenizer:
    if path is None:
        return ByteTokenizer()
    with reading(file := local_path(path)):
        return JsonTokenizer.from_file(file.absolute())


def check_mixers_take(model: Model, keyword: str, purpose: str) -> None:
    """A user's own mixer may lack `segments` or `mask`."""
    blocks: Any = model.backbone.blocks
    for name, block in zip(model.backbone.pattern, blocks, strict=False):
        if not takes(block.mixer.forward, keyword):
            raise InputError(
                f"model.mixers.{name} must take forward(x, {keyword}=...) to {purpose}"
            )
