"""Small models for the tests of this folder."""

from functools import partial

import tokenizers
import torch
from torch import nn

from hyenakit import layers
from hyenakit.models import JsonTokenizer, LanguageModel
from tests.support import DEVICE

POOLED = {"mean": lambda x: x.mean(0), "last": lambda x: x[-1], "max": lambda x: x.amax(0)}
MIXERS = {
    "h3": partial(layers.H3, d_state=4, head_dim=2),
    "s4d": partial(layers.S4D, d_state=4),
    "hyena": partial(layers.Hyena, max_length=12, filter_width=4),
    "se": layers.HyenaSE,
    "mr": partial(layers.HyenaMR, groups=2),
    "li": layers.HyenaLI,
    "attention": partial(layers.Attention, heads=2, kv_heads=1, window=5),
}


class RunningMean(nn.Module):
    """A user's own mixer, with a tied weight."""

    def __init__(self, d_model):
        super().__init__()
        self.first, self.second = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.second.weight = self.first.weight

    def forward(self, x):
        counts = torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        return self.second(self.first(x).cumsum(1) / counts)


def small_model(pattern=tuple(MIXERS), *, vocab_size=256, depth=None, mixers=MIXERS, **keywords):
    depth = depth or len(pattern)
    model = LanguageModel(vocab_size, 8, depth, mixers=mixers, pattern=pattern, **keywords)
    return model.to(DEVICE).eval()


def word_tokenizer(*words):
    """Ids 0 and 1 are <s> and <unk>. Its definition asks to add <s>, to truncate and to pad."""
    vocabulary = {word: i for i, word in enumerate(["<s>", "<unk>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    return JsonTokenizer(tokenizer.to_str())


def random_ids(batch=2, length=9, vocab_size=256):
    return torch.randint(vocab_size, (batch, length), device=DEVICE)
