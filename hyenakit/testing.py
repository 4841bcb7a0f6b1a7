"""The contract of a mixer, as a test that anyone's can take. hyenakit's own take it too."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hyenakit.layers.causality import claims_causal, length_limit, sees_future, without_zeros
from hyenakit.layers.checks import check_counts
from hyenakit.layers.mixer import streams
from hyenakit.layers.registry import Factory, build
from hyenakit.layers.state import State, is_foreign
from hyenakit.layers.streaming import takes

__all__ = ["check_mixer"]

_BATCH, _SHORTEST = 3, 12


@torch.enable_grad()
def check_mixer(
    factory: Factory,
    *,
    d_model: int = 16,
    length: int = 37,
    device: torch.device | str = "cpu",
    tolerance: float = 1e-3,
) -> list[str]:
    """Raise an `AssertionError` that names the first promise that `factory(d_model)` breaks.

    Each result is compared, in float32 and eval mode, with a plain call on one sequence alone. A
    mixer is held to what it offers, and the names of the checks that ran are returned:

    - "shape": always. It keeps the shape, rows do not meet, and gradients are finite.
    - "causality": unless `causal` is False. No output depends on a later input, or on the length.
    - "padding", "packing": if `forward` takes `mask`, or `segments`.
    - "streaming": if it has `advance`. Any chunks, forks, and a `mask` if `advance` takes one.
    - "state": if its state is a `hyenakit.State`. `select`, `reset` and `detach` work.

    `length` is cut to the mixer's `max_length`, and `tolerance` is a relative error.
    """
    place = torch.device(device)
    with torch.random.fork_rng([place] if place.type == "cuda" else []):
        mixer = build("factory", factory, d_model).to(place).eval()
        mixer.load_state_dict(without_zeros(mixer), strict=False)
        length = min(length, length_limit([mixer]) or length)
        check_counts(length=length, minimum=_SHORTEST)
        trial = _Trial(mixer, torch.randn(_BATCH, length, d_model, device=place), tolerance)
        causal = claims_causal(mixer)
        streaming = causal and streams(mixer)
        checks: list[tuple[Callable[[], None], bool]] = [
            (trial.shape, True),
            (trial.causality, causal),
            (trial.padding, takes(mixer.forward, "mask")),
            (trial.packing, takes(mixer.forward, "segments")),
            (trial.streaming, streaming),
            (trial.state, streaming and _is_a_state(trial.start())),
        ]
        for check, applies in checks:
            if applies:
                trial.name = check.__name__
                check()
    return [check.__name__ for check, applies in checks if applies]


class _Trial:
    """One mixer and one (batch, length, d_model) input. Each check is a method."""

    def __init__(self, mixer: nn.Module, x: Tensor, tolerance: float) -> None:
        self.mixer: Any = mixer
        self.x, self.tolerance, self.name = x, tolerance, ""
        self.length = x.shape[1]
        self.positions = torch.arange(self.length, device=x.device)

    def shape(self) -> None:
        x = self.x.clone().requires_grad_()
        y = self.mixer(x)
        got = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
        self.expect(got == x.shape, f"an input of shape {tuple(x.shape)} gave {got}")
        self.expect(bool(y.isfinite().all()), "the output is not finite")
        self.close(y[1:2], self.mixer(self.x[1:2]), "a row in a batch", "that row alone")
        self.expect(y.requires_grad, "the output has no gradient")
        trained = [x, *(p for p in self.mixer.parameters() if p.requires_grad)]
        grads = torch.autograd.grad(y, trained, torch.randn_like(y), materialize_grads=True)
        self.expect(all(g.isfinite().all() for g in grads), "a gradient is not finite")

    def causality(self) -> None:
        batch, length, width = self.x.shape
        for training in (True, False):  # Batch statistics leak only in training.
            leaks = sees_future(self.mixer.train(training), (batch, length, width), self.x.device)
            self.expect(not leaks, "an output depends on a later input; if so, set causal = False")
        for n in (1, length // 2):
            first = f"the first {n} outputs"
            self.close(self.mixer(self.x)[:, :n], self.mixer(self.x[:, :n]), first, "those alone")

    def padding(self) -> None:
        t, n = self.positions, self.length
        mask = torch.stack([t >= n // 3, t < n // 2, t != n // 2])
        self.by_document(torch.where(mask, 0, -1), mask=mask)

    def packing(self) -> None:
        t, n = self.positions, self.length
        rows = [(t // (n // 3)) % 2, (t > 0).long(), torch.where(t < 2, -1, t // (n // 2))]
        segments = torch.stack(rows).masked_fill(t == n - 1, -1)
        self.by_document(segments, segments=segments)

    @torch.no_grad()
    def streaming(self) -> None:
        x, n, want = self.x, self.length, self.mixer(self.x)
        cuts = [0, 1, 2, n // 2, n // 2 + 1, n]
        self.close(self.chunked(x, cuts), want, "advance over chunks", "one forward pass")
        _, state = self.mixer.advance(x[:, :5], self.start())
        self.expect(hasattr(state, "clone"), "the state has no clone()")
        self.mixer.advance(torch.randn_like(x[:, :1]), state.clone())
        rest, _ = self.mixer.advance(x[:, 5:], state)
        self.close(rest, want[:, 5:], "a state whose clone has advanced", "one forward pass")
        if takes(self.mixer.advance, "mask"):
            t = self.positions
            mask = torch.stack([t >= n // 3, t % 3 != 1, t < n // 2])
            y = self.chunked(_noisy(x, ~mask), cuts, mask)
            self.expect(not y[~mask].any(), "the output of advance is not zero at padding")
            for row, real in enumerate(mask):
                alone = self.mixer(x[row, real][None])[0]
                self.close(y[row, real], alone, "advance with a mask", "the real positions alone")

    def state(self) -> None:
        x, want, rows = self.x, self.mixer(self.x), [2, 0, 0, 1]
        _, state = self.mixer.advance(x[:, :5], self.start())
        cut = state.detach()
        self.expect(not any(leaf.requires_grad for leaf in tree_leaves(cut)), "detach failed")
        y, _ = self.mixer.advance(x[rows, 5:], cut.select(rows))
        self.close(y, want[rows, 5:], "advance after select", "one forward pass of those rows")
        y, _ = self.mixer.advance(x[:, 5:], cut.reset([False, True, False]))
        self.close(y[::2], want[::2, 5:], "a row that reset has spared", "one forward pass")
        self.close(y[1:2], self.mixer(x[1:2, 5:]), "a row after reset", "a new sequence")

    def start(self) -> Any:
        return self.mixer.init_state(_BATCH, self.length)

    def chunked(self, x: Tensor, cuts: list[int], mask: Tensor | None = None) -> Tensor:
        state, outputs = self.start(), []
        for start, stop in pairwise(cuts):
            options = {} if mask is None else {"mask": mask[:, start:stop]}
            y, state = self.mixer.advance(x[:, start:stop], state, **options)
            outputs.append(y)
        return torch.cat(outputs, 1)

    def by_document(self, documents: Tensor, **option: Tensor) -> None:
        """Outputs and input gradients under `option` are those of each document alone."""
        x = _noisy(self.x, documents < 0).requires_grad_()
        y, want = self.mixer(x, **option), torch.zeros_like(x)
        self.expect(not y[documents < 0].any(), "the output is not zero at padding")
        for row, labels in enumerate(documents):
            values, counts = labels.unique_consecutive(return_counts=True)
            spans = zip(values, pairwise([0, *counts.cumsum(0).tolist()]), strict=True)
            for here in (slice(*ends) for value, ends in spans if value >= 0):
                want[row, here] = self.mixer(x[row, here][None])[0]
        self.close(y, want, f"the output with {next(iter(option))}", "each document alone")
        weights = torch.randn_like(y)
        got, wanted = (torch.autograd.grad(z, x, weights)[0] for z in (y, want))
        self.close(got, wanted, "the input's gradient", "that of each document alone")

    def close(self, got: Tensor, want: Tensor, subject: str, reference: str) -> None:
        error = ((got - want).norm() / want.norm().clamp(min=1e-30)).item()
        self.expect(error <= self.tolerance, f"{subject} is {error:.2g} away from {reference}")

    def expect(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise AssertionError(f"{type(self.mixer).__name__} fails {self.name}: {otherwise}")


def _noisy(x: Tensor, padding: Tensor) -> Tensor:
    return torch.where(padding[..., None], 100 * torch.randn_like(x), x)


def _is_a_state(state: Any) -> bool:
    return isinstance(state, State) and not is_foreign(state)
