"""The mixers and inputs that the streaming and packing tests share."""

import copy
from functools import partial
from itertools import accumulate, pairwise

import torch

from hyenakit import layers
from tests.support import DEVICE

WIDTH, ROOM = 8, 200
MIXERS = {
    "h3": layers.H3,
    "h3-heads": partial(layers.H3, d_state=8, head_dim=8),
    "s4d": layers.S4D,
    "hyena": partial(layers.Hyena, max_length=ROOM),
    "hyena-order-3": partial(layers.Hyena, max_length=ROOM, order=3),
    "hyena-se": partial(layers.HyenaSE, groups=2),
    "hyena-mr": layers.HyenaMR,
    "hyena-li": layers.HyenaLI,
    "long-conv": partial(layers.LongConv, filter=layers.filters.ModalFilter),
    "attention": partial(layers.Attention, heads=2, kv_heads=1),
    "attention-local": partial(layers.Attention, heads=2, window=9, bias=True),
}
BIDIRECTIONAL = {
    "both-ways": partial(layers.Bidirectional, mixer=partial(layers.HyenaSE, groups=2)),
    "hyena-bidirectional": partial(MIXERS["hyena"], causal=False),
    "attention-bidirectional": partial(MIXERS["attention"], causal=False),
}


def build(name, width=WIDTH):
    torch.manual_seed(0)
    layer = (MIXERS | BIDIRECTIONAL)[name](width, device=DEVICE)
    for key, parameter in layer.named_parameters():
        if key.endswith("bias"):  # A bias of zero would hide padding that leaks.
            torch.nn.init.normal_(parameter, std=0.3)
    return layer


def inputs(batch, length):
    return torch.randn(batch, length, WIDTH, device=DEVICE)


def exact(layer, x):
    wide = copy.deepcopy(layer).double()
    layers.set_backend(wide, "reference")
    return wide(x.double())


def streamed(layer, x, sizes, mask=None):
    state, outputs = layer.init_state(len(x), ROOM), []
    masks = [None] * len(sizes) if mask is None else mask.split(sizes, 1)
    for chunk, real in zip(x.split(sizes, 1), masks, strict=True):
        y, state = layer.advance(chunk, state, mask=real)
        outputs.append(y)
    return torch.cat(outputs, 1)


def padded_rows(length):
    """Padded on the left, on the right, here and there, everywhere and nowhere."""
    t = torch.arange(length, device=DEVICE)
    return torch.stack(
        [t >= length // 3, t <= length // 2, torch.randn_like(t.float()) > 0, t < 0, t >= 0]
    )


def packed(lengths, left=2, right=3):
    """One row of segments with padding at either end, and each document's positions."""
    row = [-1] * left + [i % 2 for i, n in enumerate(lengths) for _ in range(n)] + [-1] * right
    spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=left))]
    return torch.tensor([row], device=DEVICE), spans
