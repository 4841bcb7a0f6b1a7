"""Hugging Face folders of HyenaDNA (Nguyen et al., 2023)."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from hyenakit.layers import MLP, Hyena
from hyenakit.layers.filters.implicit import SINE_LAYERS
from hyenakit.layers.hyena import SHORT_TAPS
from hyenakit.models.backbone import NORM_EPS
from hyenakit.models.importers.files import read_safetensors
from hyenakit.models.importers.skeleton import fill_backbone
from hyenakit.models.importers.steps import allocate, check_options, fill, fill_head
from hyenakit.models.importers.weights import Weights
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.tokenizer import JsonTokenizer

# HyenaDNA's code fixes these; its files do not record them.
SPECIAL_TOKENS = ["[CLS]", "[SEP]", "[BOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]"]
BASES = "ACGTN"
TOKENS = [*SPECIAL_TOKENS, *BASES]
WINDOW_SHIFT = 0.05


def load_hyenadna(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> LanguageModel:
    with torch.device("meta"):
        model = _build(config)
    weights = Weights(read_safetensors(folder))
    allocate(model, dtype)
    fill_backbone(model.backbone, weights.under("hyena.backbone"), fill_hyena)
    fill_head(model, weights, tied=config.get("tie_word_embeddings", False))
    weights.check_all_read()
    model.tokenizer = _tokenizer()
    return model


def _build(config: dict[str, Any]) -> LanguageModel:
    check_options(
        config,
        vocab_size=len(TOKENS),
        hyena_order=2,
        short_filter_order=SHORT_TAPS,
        num_inner_mlps=SINE_LAYERS - 1,
        layer_norm_epsilon=NORM_EPS,  # Theirs sets the last norm's alone.
    )
    hyena = partial(
        Hyena,
        max_length=config["max_seq_len"],
        filter_features=config["emb_dim"],
        filter_width=config["filter_order"],
        window_shift=WINDOW_SHIFT,
    )
    return LanguageModel(
        len(TOKENS) + -len(TOKENS) % config["pad_vocab_size_multiple"],
        config["d_model"],
        config["n_layer"],
        mixers={"hyena": hyena},
        pattern=["hyena"],
        ffn=partial(MLP, hidden=config["d_inner"]),
        norm="layer",
    )


def _tokenizer() -> JsonTokenizer:
    """One token for each character, in either case: a BPE with no merges."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    vocabulary = {token: i for i, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="[UNK]"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(b.lower(), b) for b in BASES])
    tokenizer.decoder = decoders.Fuse()
    return JsonTokenizer(tokenizer.to_str())


def fill_hyena(layer: Hyena, weights: Weights) -> None:
    """Fill our layer from the original HyenaOperator."""

    def streams(name: str) -> list[Tensor]:
        """Their gates come last stage first."""
        q, *ks, v = weights[name].chunk(layer.order + 1)
        return [q, *reversed(ks), v]

    layer.in_proj.load_state_dict(
        {name: torch.cat(streams(f"in_proj.{name}")) for name in ("weight", "bias")}
    )
    taps, biases = streams("short_filter.weight"), streams("short_filter.bias")
    for i, short in enumerate(layer.short_filters):
        short.load_state_dict({"taps": taps[i][:, 0].flip(-1), "bias": biases[i]})
    layer.filter.load_state_dict(_filter_state(layer, weights.under("filter_fn")))
    fill(layer.out_proj, weights, "out_proj")


def _filter_state(layer: Hyena, weights: Weights) -> dict[str, Tensor]:
    def by_stage(rows: Tensor) -> Tensor:
        return rearrange(rows, "(channel stage) n -> stage 1 channel n", stage=layer.order - 1)

    # Their windows decay over a time that runs from 0 to 1, and ours over lags.
    decay = by_stage(weights["modulation.deltas"][0].T).double().abs() / (layer.max_length - 1)
    weights.ignore("pos_emb.t")
    network = weights.under("implicit_filter")
    state = {
        "features": weights["pos_emb.z"][0],
        "frequency": network["1.freq"][0],
        "readout": by_stage(network[f"{2 * SINE_LAYERS}.weight"]),
        "decay": decay,
        "gain": torch.ones_like(decay),
        "skip": rearrange(weights["bias"], "(channel stage) -> stage channel", stage=len(decay)),
    }
    for i in range(SINE_LAYERS):
        state[f"weights.{i}"] = network[f"{2 * i}.weight"]
        state[f"biases.{i}"] = network[f"{2 * i}.bias"]
        network.ignore(f"{2 * i + 1}.freq")  # The sines share one parameter.
    return state
