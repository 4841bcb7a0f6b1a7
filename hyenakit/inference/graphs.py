"""A decoding step as a CUDA graph, which spares the host its many launches."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hyenakit.inference import chunks
from hyenakit.layers.filters import history
from hyenakit.layers.planned import module_signature
from hyenakit.layers.schedule import scheduled
from hyenakit.layers.state import State, overwrite
from hyenakit.ops.attention.sdpa import choice_of_kernels
from hyenakit.ops.runtime.expressions import Layout, NoPlan

Advance = Callable[[Tensor, State], tuple[Tensor, State]]
"""From (batch, 1) ids and a state to (batch, vocab_size) logits and the next state."""

_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, "Graphs"]] = WeakKeyDictionary()
_capturing = threading.Lock()


class Graphs:
    """Steps on a state that becomes their own. One that starts an epoch has a graph to itself."""

    def __init__(self, state: State) -> None:
        self.state, self.steps, self.epoch = state, 0, history.epoch_length(state)
        self._replays: dict[bool, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def restart(self, state: State) -> None:
        overwrite(self.state, state)
        self.steps = 0

    def step(self, advance: Advance, token: Tensor) -> Tensor:
        """The logits, which the next step overwrites. The first step captures `advance`."""
        starts = bool(self.epoch and self.steps % self.epoch == 0)
        if self._replays:
            graph, logits = self._replays[starts]
            torch.clamp(token, min=0, out=self._token)
            graph.replay()
        else:
            self._token: Tensor = token.clamp(min=0)
            logits = self._advance(advance, starts)  # It compiles what either graph will run.
            self._replays = dict(self._captures(advance))
        self.steps += 1
        return logits

    def _advance(self, advance: Advance, starts: bool) -> Tensor:
        with scheduled(starts):
            logits, new = advance(self._token, self.state)
        overwrite(self.state, new)
        return logits

    def _captures(
        self, advance: Advance
    ) -> Iterator[tuple[bool, tuple[torch.cuda.CUDAGraph, Tensor]]]:
        stream, pool = torch.cuda.Stream(self._token.device), torch.cuda.graph_pool_handle()
        # A weight in autocast's cache would not outlive the caller's block.
        autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        for starts in (False, True) if self.epoch else (False,):
            graph = torch.cuda.CUDAGraph()
            with (
                _capturing,
                torch.cuda.device(self._token.device),
                torch.autocast("cuda", *autocast, cache_enabled=False),
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                logits = self._advance(advance, starts)
            yield starts, (graph, logits)


@contextmanager
def lent(model: nn.Module, state: State) -> Iterator[Graphs]:
    """Graphs that start from `state`: those of the model's last call if they fit, or new ones."""
    key, small = _key(model, state), chunks.size_of(state) <= chunks.STATE_BYTES
    old_key, graphs = _kept.pop(model, (None, None))
    if graphs is not None and key == old_key:
        graphs.restart(state)
    else:
        graphs = Graphs(state)
    del state  # Graphs that were kept have a copy.
    try:
        yield graphs
    finally:
        if small and key is not None:
            _kept[model] = key, graphs


def forget(model: nn.Module) -> None:
    """Free what was kept for the model's next call."""
    _kept.pop(model, None)


def _key(model: nn.Module, state: State) -> Hashable:
    """All that a graph rests on. It reads the weights in place, so their values may change."""
    weights: list[Tensor] = []
    try:
        modules = tuple(module_signature(part, weights) for part in model.children())
    except NoPlan:
        return None
    return (
        modules,
        *((x.data_ptr(), x.device, Layout.of(x)) for x in weights),
        *((x.shape, x.dtype) for x in tree_leaves(state)),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
        torch.cuda.current_stream(weights[0].device),
        choice_of_kernels(),
    )
