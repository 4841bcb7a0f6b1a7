"""The stack of residual blocks that turns token ids into features."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers import SwiGLU
from hyenakit.layers.checks import check_number
from hyenakit.layers.padding import as_mask, as_segments
from hyenakit.layers.planned import PLAIN_TENSORS, is_untouched, on_kernels, planned
from hyenakit.layers.streaming import State, check_state
from hyenakit.models.positions import LearnedPositions
from hyenakit.ops.runtime.checks import PADDING
from hyenakit.ops.runtime.precision import output_dtype

Factory = Callable[[int], nn.Module]
"""Makes a layer of a given width that maps (batch, length, d_model) to the same shape."""

Pending = tuple[Tensor, Tensor]
"""The residual stream, and a branch that has yet to be added to it."""

NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}
NORM_EPS = 1e-5


class Block(nn.Module):
    """A mixer along the length, then a feed-forward layer, each on a normalised residual branch."""

    def __init__(self, d_model: int, mixer: nn.Module, ffn: nn.Module, norm: Factory) -> None:
        super().__init__()
        self.mixer_norm = norm(d_model)
        self.mixer: Any = mixer
        self.ffn_norm = norm(d_model)
        self.ffn = ffn

    def forward(self, x: Tensor, **options: Tensor) -> Tensor:
        return _plus(*self.open_ended(x, None, **options))

    @planned
    def open_ended(self, x: Tensor, branch: Tensor | None, **options: Tensor) -> Pending:
        """From x + branch to another such pair. The norm that follows adds it up for free."""
        h, x = _add_norm(x, branch, self.mixer_norm, self.mixer, output_dtype(x))
        h, x = _add_norm(x, self.mixer(h, **options), self.ffn_norm, self.ffn, output_dtype(x))
        return x, self.ffn(h)

    def advance(self, x: Tensor, state: Any, **options: Tensor) -> tuple[Tensor, Any]:
        y, state = self.mixer.advance(self.mixer_norm(x), state, **options)
        x = x + y
        return x + self.ffn(self.ffn_norm(x)), state


def _plus(x: Tensor, branch: Tensor | None) -> Tensor:
    return x if branch is None else x + branch


def _add_norm(
    x: Tensor, branch: Tensor | None, norm: Any, layer: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm of x + branch, and that sum. Beside a `layer` on kernels they take one pass.

    The norm then has `dtype`, to which the layer would round it anyway.
    """
    plain = type(norm) is nn.RMSNorm and is_untouched(norm) and type(norm.weight) in PLAIN_TENSORS
    if plain and norm.eps is not None and on_kernels(layer, x):
        backend = layer.backends["add_norm"]
        return ops.add_norm(x, branch, norm.weight, norm.eps, dtype, backend=backend)
    x = _plus(x, branch)
    return norm(x), x


class Backbone(nn.Module):
    """An embedding, `depth` blocks and a norm. `pattern` names each block's mixer, and repeats."""

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        depth: int,
        *,
        mixers: Mapping[str, Factory],
        pattern: Sequence[str],
        ffn: Factory = SwiGLU,
        norm: str = "rms",
        norm_eps: float = NORM_EPS,
        learned_positions: int | None = None,
    ) -> None:
        super().__init__()
        for name, size in {"vocab_size": vocab_size, "d_model": d_model, "depth": depth}.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        if isinstance(pattern, str) or not pattern:
            raise ValueError(f"pattern must be a non-empty list of mixer names, got {pattern!r}")
        for name in pattern:
            if not isinstance(name, str) or name not in mixers:
                raise ValueError(
                    f"pattern has an unknown mixer {name!r}; choose from {', '.join(mixers)}"
                )
        if norm not in NORMS:
            raise ValueError(f"norm must be 'rms' or 'layer', got {norm!r}")
        check_number("norm_eps", norm_eps, minimum=0)
        make_norm = partial(NORMS[norm], eps=norm_eps)
        self.norm_kind, self.norm_eps = norm, norm_eps
        self.vocab_size, self.d_model, self.depth = vocab_size, d_model, depth
        self.pattern = tuple(pattern[:depth])
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.learned_positions = learned_positions
        self.positions = (
            None if learned_positions is None else LearnedPositions(learned_positions, d_model)
        )
        self.blocks = nn.ModuleList(
            Block(d_model, mixers[name](d_model), ffn(d_model), make_norm)
            for name in islice(cycle(pattern), depth)
        )
        self.norm = make_norm(d_model)

    @property
    def causal(self) -> bool:
        """Whether no mixer sees the future. A mixer says that it does with `causal = False`."""
        return all(getattr(block.mixer, "causal", True) for block in self.blocks)

    @property
    def max_length(self) -> int | None:
        """The longest input that the positions and every mixer take, or None for no limit."""
        limits = [getattr(block.mixer, "max_length", None) for block in self.blocks]
        limits.append(self.learned_positions)
        return min((limit for limit in limits if limit is not None), default=None)

    def forward(
        self, ids: Tensor, *, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """(batch, length) token ids to (batch, length, d_model) features, zero at padding."""
        check_ids(ids)
        options, padding = {}, None
        if (documents := as_segments(mask, segments, ids)) is not None:
            padding = documents == PADDING
            options = {"segments": documents} if mask is None else {"mask": ~padding}
            ids = ids.masked_fill(padding, 0)
        x = self.embedding(ids)
        if self.positions is not None:
            x = self.positions(x, documents)
        blocks: Any = self.blocks
        branch = None
        for block in blocks:
            if type(block) is Block and is_untouched(block):
                x, branch = block.open_ended(x, branch, **options)
            else:
                x, branch = block(_plus(x, branch), **options), None
        x, _ = _add_norm(x, branch, self.norm, getattr(blocks[-1], "ffn", None), x.dtype)
        return x if padding is None else x.masked_fill(padding[..., None], 0)

    @property
    def streams(self) -> bool:
        """Whether every mixer is causal and has `init_state` and `advance`."""
        return self.causal and all(hasattr(block.mixer, "advance") for block in self.blocks)

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state before the first token. Only a state that grows needs `max_length`."""
        blocks: Any = self.blocks
        for mixer in (block.mixer for block in blocks):
            if not hasattr(mixer, "advance"):
                raise TypeError(f"the mixer {type(mixer).__name__} has no init_state and advance")
        states = [block.mixer.init_state(batch, max_length) for block in blocks]
        if self.positions is not None:
            states.append(self.positions.init_state(batch))
        return State(states)

    def advance(
        self, ids: Tensor, state: State, *, mask: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """The features of any number of new tokens, and the state after them."""
        check_ids(ids)
        blocks: Any = self.blocks
        states, options = list(check_state(state)), {}
        if len(states) != self.depth + (self.positions is not None):
            raise ValueError("state must come from this model's init_state or advance")
        if mask is not None:
            options["mask"] = as_mask(mask, ids)
            ids = ids.masked_fill(~options["mask"], 0)
        x = self.embedding(ids)
        if self.positions is not None:
            x, states[-1] = self.positions.advance(x, states[-1], **options)
        for i, block in enumerate(blocks):
            x, states[i] = block.advance(x, states[i], **options)
        x = self.norm(x)
        return x if mask is None else x * options["mask"][..., None], State(states)


def check_ids(ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids must be a (batch, length) tensor, got a {type(ids).__name__}")
    if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            "ids must be a (batch, length) tensor of int64 or int32, "
            f"got {ids.dtype} of shape {tuple(ids.shape)}"
        )
