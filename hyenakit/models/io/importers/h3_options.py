"""The options of an H3 model that change its maths and leave no trace in its tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hyenakit.models.io.importers.steps import check_options

NORM_EPS = 1e-5


def check_recorded_options(path: Path, checkpoint: Mapping[str, Any], heads: int | None) -> None:
    """Refuse those that the file gives away. `heads` is None if the model has no attention."""
    if heads is not None and path.stem.endswith("attn-rotary"):  # As the published one is named.
        raise ValueError("its name says that its attention is rotary, which hyenakit cannot import")
    _check_nested(checkpoint.get("hyper_parameters"), heads)


def _check_nested(config: Any, heads: int | None) -> None:
    """Lightning keeps a training script's whole config, with the model's keywords at any depth."""
    if not isinstance(config, Mapping):
        return
    check_options(config, layer_norm_epsilon=NORM_EPS)
    if isinstance(ssm := config.get("ssm_cfg"), Mapping):
        check_options(ssm, disc="bilinear", real_type="exp", force_real=False, bandlimit=None)
    if heads is not None and isinstance(attention := config.get("attn_cfg"), Mapping):
        check_options(attention, rotary_emb_dim=0, causal=True, softmax_scale=None)
        if attention.get("num_heads", heads) != heads:
            raise ValueError(f"it records {attention['num_heads']} attention heads, not {heads}")
    for section in config.values():
        _check_nested(section, heads)
