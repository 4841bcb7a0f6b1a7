"""What every importer does: check the options, allocate our model and fill its modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hyenakit.models.io.importers.weights import Weights
from hyenakit.models.language_model import LanguageModel


def check_options(config: Mapping[str, Any], **supported: Any) -> None:
    """Refuse an option that is set to anything but the one value that our layers compute."""
    for name, value in supported.items():
        if config.get(name) not in (None, value):
            only = "" if value is None else f", only {value!r}"
            raise ValueError(f"hyenakit does not support {name}={config[name]!r}{only}")


def allocate(model: LanguageModel, dtype: torch.dtype) -> None:
    """Give a model that was built on the meta device its memory, uninitialised."""
    model.to(dtype).to_empty(device="cpu")


def fill(module: nn.Module, weights: Weights, *sources: str) -> None:
    """Fill a projection, norm or embedding from the modules `sources`, one below the other."""
    for name, ours in module.state_dict().items():
        theirs = torch.cat([weights[f"{source}.{name}"] for source in sources])
        if theirs.shape != ours.shape:
            raise ValueError(
                f"{' + '.join(sources)} has a {name} of shape {tuple(theirs.shape)}, "
                f"which does not match the model's {tuple(ours.shape)}"
            )
        ours.copy_(theirs)


def fill_head(model: LanguageModel, weights: Weights, *, tied: bool) -> None:
    """Fill `head` from `lm_head`, or tie it to the embedding, which must be filled already."""
    embedding = model.backbone.embedding.weight
    if not tied or "lm_head.weight" in weights:
        fill(model.head, weights, "lm_head")
        if tied and not torch.equal(model.head.weight, embedding):
            raise ValueError("lm_head.weight should be tied to the embedding, but differs from it")
    if tied:
        model.head.weight, model.tie_embeddings = embedding, True
