"""The LayerNorm and MLP backbone that H3 and HyenaDNA share."""

from collections.abc import Callable
from typing import Any

from hyenakit.models.backbone import Backbone
from hyenakit.models.io.importers.steps import fill
from hyenakit.models.io.importers.weights import Weights


def fill_backbone(
    backbone: Backbone, weights: Weights, fill_mixer: Callable[[Any, Weights], None]
) -> None:
    blocks: Any = backbone.blocks
    fill(backbone.embedding, weights, "embeddings.word_embeddings")
    for i, block in enumerate(blocks):
        layer = weights.under(f"layers.{i}")
        fill(block.mixer_norm, layer, "norm1")
        fill_mixer(block.mixer, layer.under("mixer"))
        fill(block.ffn_norm, layer, "norm2")
        fill(block.ffn.in_proj, layer, "mlp.fc1")
        fill(block.ffn.out_proj, layer, "mlp.fc2")
    fill(backbone.norm, weights, "ln_f")
