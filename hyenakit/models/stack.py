"""Residual blocks in a row, from features to features."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from torch import Tensor, nn

from hyenakit.layers import SwiGLU
from hyenakit.layers.base import reset_submodules
from hyenakit.layers.causality import claims_causal, length_limit
from hyenakit.layers.checks import check_counts
from hyenakit.layers.mixer import streams
from hyenakit.layers.padding import as_segments
from hyenakit.layers.planned import is_untouched
from hyenakit.layers.registry import Factory, build, is_built_in
from hyenakit.layers.state import ForeignState, State, parts_of
from hyenakit.layers.streaming import Carry, Streaming
from hyenakit.models.block import Block, add_norm, make_norm, plus
from hyenakit.models.config import Config, takes_config
from hyenakit.models.fingerprint import remembered
from hyenakit.models.positions import LearnedPositions
from hyenakit.ops.runtime.checks import PADDING, check_tensor


class Stack(Streaming):
    """`depth` blocks and a norm, from (batch, length, d_model) to the same shape.

    Args:
        mixers: a factory for each name, such as `partial(Attention, heads=4)`.
        pattern: the name of each block's mixer. It repeats over the depth.
        ffn: the factory of the feed-forward layers, or a list of them that repeats likewise.
        norm: "rms", "layer", or "rms_outside", whose epsilon is added outside the root.
        norm_eps: the norms' epsilon.
        learned_positions: the length of a table of positions that is added to the input.
        dropout: the share of each mixer's and feed-forward layer's outputs that training drops.
    """

    @takes_config
    def __init__(
        self,
        d_model: int,
        depth: int,
        *,
        mixers: Mapping[str, Factory],
        pattern: Sequence[str],
        ffn: Factory | Sequence[Factory] = SwiGLU,
        **config: Any,
    ) -> None:
        super().__init__()
        self.config = Config(d_model=d_model, depth=depth, pattern=pattern, **config)  # type: ignore[arg-type]
        self.config.check()
        for name in pattern:
            if not isinstance(name, str) or name not in mixers:
                raise ValueError(
                    f"pattern has an unknown mixer {name!r}; choose from {', '.join(mixers)}"
                )
        if not (ffns := list(ffn) if isinstance(ffn, Sequence) else [ffn]):
            raise ValueError("ffn must be a factory or a non-empty list of them, got []")
        self.config.pattern = list(pattern[:depth])
        self.d_model, self.depth, self.pattern = d_model, depth, tuple(self.config.pattern)
        self._add_embedding()
        size = self.learned_positions = self.config.learned_positions
        self.positions = None if size is None else LearnedPositions(size, d_model)
        self.blocks = nn.ModuleList(
            Block(
                self.config,
                remembered(build(f"mixers[{name!r}]", mixers[name], d_model)),
                remembered(build("ffn", make_ffn, d_model)),
            )
            for name, make_ffn in islice(zip(cycle(pattern), cycle(ffns)), depth)
        )
        self.norm = make_norm(self.config)

    @property
    def causal(self) -> bool:
        """Whether no mixer sees the future. One that does has `causal = False`, or a part has."""
        return all(map(claims_causal, self._mixers()))

    @property
    def max_length(self) -> int | None:
        """The longest input that the positions and every mixer take, or None for no limit."""
        return length_limit([*self._mixers(), self.positions])

    @property
    def streams(self) -> bool:
        """Whether every mixer is causal and has `init_state` and `advance`."""
        return self.causal and all(map(streams, self._mixers()))

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer afresh, as is needed after `to_empty`."""
        reset_submodules(self)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        layer: int | None = None,
        carry: Carry | None = None,
    ) -> Tensor:
        """(batch, length, d_model) features, zero at padding. The keywords are a mixer's.

        With `layer`, the result is the residual stream after that block, counted from 0 or back
        from -1. Later blocks and the last norm then do not run.
        """
        self._check_input(x)
        blocks, options, padding = self._blocks_up_to(layer), {}, None
        if (documents := as_segments(mask, segments, x)) is not None:
            padding = documents == PADDING
            options = {"segments": documents} if mask is None else {"mask": ~padding}
        carries = {} if carry is None else self._carries(carry.before, len(blocks))
        x, branch = self._embedded(x, padding), None
        if self.positions is not None:
            x = self.positions(x, documents, **carries.get("positions", {}))
        for index, block in enumerate(blocks):
            keywords: dict[str, Any] = {**options, **carries.get(_mixer_name(index), {})}
            if type(block) is Block and is_untouched(block):
                x, branch = block.open_ended(x, branch, **keywords)
            else:
                x, branch = block(plus(x, branch), **keywords), None
        if layer is None:
            x, _ = add_norm(x, branch, self.norm, getattr(blocks[-1], "ffn", None), x.dtype)
        else:
            x = plus(x, branch)
        if carry is not None:
            old = parts_of(carry.before)
            new = {name: _like(old[name], each["carry"].after) for name, each in carries.items()}
            carry.after = State(new)
        return x if padding is None else x.masked_fill(padding[..., None], 0)

    def init_state(
        self, batch: int, max_length: int | None = None, *, layer: int | None = None
    ) -> State:
        """The state before the first position. Only a state that grows needs `max_length`."""
        parts = {} if self.positions is None else {"positions": self.positions.init_state(batch)}
        for index, block in enumerate(self._blocks_up_to(layer)):
            name, kind = _mixer_name(index), type(block.mixer).__name__
            if not hasattr(block.mixer, "advance"):
                raise TypeError(f"the mixer {kind} has no init_state and advance")
            state = block.mixer.init_state(batch, max_length)
            own = isinstance(state, State)
            parts[name] = state if own else ForeignState({f"{name} ({kind})": state})
        return State(parts)

    def advance(
        self, x: Tensor, state: State, *, mask: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, State]:
        """The features of any number of new positions, and the state after them, as in a mixer.

        `layer` must be the one that `init_state` was given.
        """
        return self._advance(x, state, mask=mask, layer=layer)

    def _one_by_one(self, layer: int | None) -> list["Stack"]:
        """A stack for each block up to `layer`, on the same modules. Only the first one embeds.

        There are none if that would go round a subclass's code or a hook on this module.
        """
        if not (is_built_in(type(self)) and is_untouched(self)):
            return []
        stacks = []
        for index, block in enumerate(self._blocks_up_to(layer)):
            stack = object.__new__(Stack if index else type(self))
            vars(stack).update(vars(self), _modules=dict(self._modules))
            stack.blocks, stack.positions = (
                nn.ModuleList([block]),
                None if index else self.positions,
            )
            stacks.append(stack)
        return stacks

    def _add_embedding(self) -> None:
        """Make what `_embedded` needs. Its weights are drawn and listed before the blocks'."""

    def _check_input(self, x: Tensor) -> None:
        check_tensor("x", x, batch=None, length=None, d_model=self.d_model)

    def _embedded(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """The first block's input. Padding may hold anything, NaN included."""
        return x if padding is None else x.masked_fill(padding[..., None], 0)

    def _mixers(self) -> list[Any]:
        return [block.mixer for block in self.blocks]

    def _blocks_up_to(self, layer: int | None) -> list[Any]:
        blocks = list(self.blocks)
        if layer is None:
            return blocks
        check_counts(layer=layer, minimum=-len(blocks), maximum=len(blocks) - 1)
        return blocks[: layer % len(blocks) + 1]

    def _carries(self, state: State, depth: int) -> dict[str, dict[str, Carry]]:
        """By its name in the state, the keyword that hands each part to its module."""
        parts = parts_of(state)
        names = [*["positions"] * (self.positions is not None), *map(_mixer_name, range(depth))]
        if list(parts) != names:
            raise ValueError("state must come from this model's init_state or advance")
        return {name: {"carry": Carry(_contents(part))} for name, part in parts.items()}


def _mixer_name(index: int) -> str:
    return f"blocks.{index}.mixer"


def _contents(part: State) -> Any:
    """What a mixer's own `advance` takes."""
    return next(iter(parts_of(part).values())) if type(part) is ForeignState else part


def _like(part: State, contents: Any) -> Any:
    """Undo `_contents`."""
    if type(part) is ForeignState:
        return ForeignState(dict.fromkeys(parts_of(part), contents))
    if contents is None:
        raise TypeError("to stream, the wrapper of a block must take **options and pass them on")
    return contents
