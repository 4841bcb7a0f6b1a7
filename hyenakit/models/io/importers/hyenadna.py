"""Hugging Face folders of HyenaDNA (Nguyen et al., 2023)."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from hyenakit.errors import InputError
from hyenakit.layers import MLP, Hyena
from hyenakit.layers.filters.implicit import SINE_LAYERS
from hyenakit.layers.mixers.hyena import SHORT_TAPS
from hyenakit.models.config import Config
from hyenakit.models.io.importers.files import names_a_tensor
from hyenakit.models.io.importers.hugging_face import read_weights
from hyenakit.models.io.importers.skeleton import fill_backbone
from hyenakit.models.io.importers.steps import allocate, check_options, fill, fill_head
from hyenakit.models.io.importers.weights import Weights
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.tokenizer import JsonTokenizer

# HyenaDNA's code fixes these; its files do not record them.
SPECIAL_TOKENS = ["[CLS]", "[SEP]", "[BOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]"]
BASES = "ACGTN"
TOKENS = [*SPECIAL_TOKENS, *BASES]
WINDOW_SHIFT = 0.05
EMBEDDING = "backbone.embeddings.word_embeddings.weight"

# Options of the research code that add no tensor. The Hugging Face code has only these values, but
# forks of it bring the options back under the same model_type.
RESEARCH_OPTIONS = {
    "activation": "id",
    "bidirectional": False,
    "causal": True,
    "modulate": True,
    "normalized": False,
    "num_blocks": 1,
    "num_heads": 1,
    "outer_mixing": False,
    "shift": WINDOW_SHIFT,
}


def check_not_original_hyenadna(path: Path) -> None:
    """Send the owner of a weights.ckpt, or of its folder, to the format that we import."""
    if path.is_file():
        original = names_a_tensor(path, ".filter_fn.implicit_filter.")
    else:
        original = (path / "weights.ckpt").is_file() and not any(path.glob("*.safetensors"))
    if original:
        raise InputError(
            f"{path} is in the format of HyenaDNA's research code, which hyenakit does not import. "
            "Use the Hugging Face folder whose name ends in -hf, such as "
            "LongSafari/hyenadna-small-32k-seqlen-hf"
        )


def load_hyenadna(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> LanguageModel:
    with torch.device("meta"):
        model = _build(config)
    weights, tied = read_weights(folder, "hyena", EMBEDDING, config.get("tie_word_embeddings"))
    frequency = None if config.get("train_freq", True) else config.get("activation_freq", 1)
    fill_mixer = partial(fill_hyena, frequency=frequency)
    allocate(model, dtype)
    fill_backbone(model.backbone, weights.under("hyena.backbone"), fill_mixer)
    fill_head(model, weights, tied=tied)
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
        layer_norm_epsilon=Config.norm_eps,  # Theirs sets the last norm's alone.
        **RESEARCH_OPTIONS,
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


def fill_hyena(layer: Hyena, weights: Weights, frequency: float | None = None) -> None:
    """Fill our layer from the original HyenaOperator. A `frequency` replaces the stored ones."""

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
    layer.filter.load_state_dict(_filter_state(layer, weights.under("filter_fn"), frequency))
    fill(layer.out_proj, weights, "out_proj")


def _filter_state(layer: Hyena, weights: Weights, frequency: float | None) -> dict[str, Tensor]:
    def by_stage(rows: Tensor) -> Tensor:
        return rearrange(rows, "(channel stage) n -> stage 1 channel n", stage=layer.order - 1)

    # Their windows decay over a time that runs from 0 to 1, and ours over lags.
    decay = by_stage(weights["modulation.deltas"][0].T).double().abs() / (layer.max_length - 1)
    if "pos_emb.t" in weights:
        times = weights["pos_emb.t"].flatten().float()
        if not torch.allclose(times, torch.linspace(0, 1, len(times)), atol=2**-8):  # As bfloat16.
            raise ValueError("hyenakit does not support a pos_emb.t that is not even from 0 to 1")
    network = weights.under("implicit_filter")
    state = {
        "features": weights["pos_emb.z"][0],
        "frequency": _frequencies(network, layer.filter_width, frequency),
        "readout": by_stage(network[f"{2 * SINE_LAYERS}.weight"]),
        "decay": decay,
        "gain": torch.ones_like(decay),
        "skip": rearrange(weights["bias"], "(channel stage) -> stage channel", stage=len(decay)),
    }
    for i in range(SINE_LAYERS):
        state[f"weights.{i}"] = network[f"{2 * i}.weight"]
        state[f"biases.{i}"] = network[f"{2 * i}.bias"]
    return state


def _frequencies(network: Weights, width: int, fixed: float | None) -> Tensor:
    """The sines share one parameter, which a file holds under any of their names, or all."""
    names = [f"{2 * i + 1}.freq" for i in range(SINE_LAYERS)]
    stored = [network[name][0] for name in names if name in network]
    if fixed is not None:
        return torch.full((width,), float(fixed))
    first, *others = stored or [network[names[0]]]  # With none, the lookup names what is missing.
    if not all(torch.equal(first, other) for other in others):
        raise ValueError("hyenakit does not support sines that each have a freq of their own")
    return first
