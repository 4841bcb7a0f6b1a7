"""Hugging Face folders of the Llama architecture."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from hyenakit.layers import Attention, SwiGLU
from hyenakit.models.io.importers.hugging_face import read_weights
from hyenakit.models.io.importers.steps import allocate, check_options, fill, fill_head
from hyenakit.models.io.importers.weights import Weights
from hyenakit.models.io.saving import TOKENIZER
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.tokenizer import JsonTokenizer


def load_llama(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> LanguageModel:
    with torch.device("meta"):
        model = _build(config)
    tied = bool(config.get("tie_word_embeddings"))
    weights, tied = read_weights(folder, "model", "embed_tokens.weight", tied)
    allocate(model, dtype)
    fill(model.backbone.embedding, weights, "model.embed_tokens")
    for i, block in enumerate(model.backbone.blocks):
        _fill_block(block, weights.under(f"model.layers.{i}"))
    fill(model.backbone.norm, weights, "model.norm")
    fill_head(model, weights, tied=tied)
    weights.check_all_read()
    tokenizer = folder / TOKENIZER
    model.tokenizer = JsonTokenizer.from_file(tokenizer) if tokenizer.exists() else None
    return model


def _build(config: dict[str, Any]) -> LanguageModel:
    """An option that the config leaves out has the default of transformers."""
    d_model, heads = config["hidden_size"], config["num_attention_heads"]
    check_options(
        config,
        hidden_act="silu",
        head_dim=d_model // heads,
        is_causal=True,
        sliding_window=None,
        rope_type="default",
        partial_rotary_factor=1,
        quantization_config=None,
        auto_map=None,  # It names the publisher's own code, which may compute anything.
    )
    attention = partial(
        Attention,
        heads=heads,
        kv_heads=config.get("num_key_value_heads"),
        rotary_base=_rotary_base(config),
        bias=config.get("attention_bias", False),
    )
    return LanguageModel(
        config["vocab_size"],
        d_model,
        config["num_hidden_layers"],
        mixers={"attention": attention},
        pattern=["attention"],
        ffn=partial(SwiGLU, hidden=config["intermediate_size"], bias=config.get("mlp_bias", False)),
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )


def _rotary_base(config: dict[str, Any]) -> float:
    """transformers 4 describes rotary positions in `rope_scaling`, and 5 in `rope_parameters`."""
    for key in ("rope_scaling", "rope_parameters"):
        if (rope := config.get(key)) and not _is_plain_rotary(rope):
            raise ValueError(
                f"hyenakit does not support {key}={rope!r}, only rotary positions that are "
                "unscaled, whole and alike in every layer"
            )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope.get("rope_theta", config.get("rope_theta", 10_000.0))


def _is_plain_rotary(rope: Any) -> bool:
    return (
        isinstance(rope, dict)
        and rope.get("rope_type", rope.get("type", "default")) == "default"
        and rope.get("partial_rotary_factor") in (None, 1)
        and not any(isinstance(value, dict) for value in rope.values())
    )


def _fill_block(block: Any, weights: Weights) -> None:
    attention = weights.under("self_attn")
    fill(block.mixer_norm, weights, "input_layernorm")
    fill(block.mixer.in_proj, attention, "q_proj", "k_proj", "v_proj")
    fill(block.mixer.out_proj, attention, "o_proj")
    fill(block.ffn_norm, weights, "post_attention_layernorm")
    fill(block.ffn.in_proj, weights, "mlp.gate_proj", "mlp.up_proj")
    fill(block.ffn.out_proj, weights, "mlp.down_proj")
    attention.ignore("rotary_emb.inv_freq")  # Older files store what rope_theta implies.
