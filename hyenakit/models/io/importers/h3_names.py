"""The older layouts of an H3 checkpoint, which the original code also reads."""

from itertools import pairwise
from typing import Any

from torch import Tensor

# Older prefixes and their successors, in the order in which they apply.
RENAMED = {
    "s4seq.encoder.": "backbone.",
    "embedding.": "backbone.embeddings.word_embeddings.",
    "backbone.norm.": "backbone.ln_f.",
}


def current_layout(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's state dict, with the names that the original code writes today."""
    if "pytorch-lightning_version" in tensors:
        wrapped = tensors["state_dict"].items()
        tensors = {k.removeprefix("model."): v for k, v in wrapped if k.startswith("model.")}
    for old, new in RENAMED.items():
        tensors = _renamed(tensors, old, new)
    if "backbone.ln_0.weight" in tensors:
        # Here each norm is stored with the layer before it, not with the one that it feeds.
        depth = sum(name.endswith(".norm1.weight") for name in tensors)
        norms = [f"backbone.layers.{i}.norm{n}." for i in range(depth) for n in (1, 2)]
        for new, old in pairwise(["backbone.ln_f.", *reversed(norms), "backbone.ln_0."]):
            tensors = _renamed(tensors, old, new)
    return tensors


def _renamed(tensors: dict[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    moved = {new + k.removeprefix(old): v for k, v in tensors.items() if k.startswith(old)}
    return {k: v for k, v in tensors.items() if not k.startswith(old)} | moved
