"""Whether any module sees the future: by what it says, and by trying it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from hyenakit.ops.runtime.precision import HALF_DTYPES, output_dtype

# Shares of the output's size. An FFT's rounding carries a little of every input to every output.
LEAK, LEAK_IN_HALF_PRECISION = 1e-3, 5e-2


def claims_causal(module: nn.Module) -> bool:
    """Its attribute `causal`. A module without one is causal if all its submodules are."""
    own = getattr(module, "causal", None)
    if isinstance(own, int):  # A buffer that holds a mask may have that name too.
        return bool(own)
    return all(map(claims_causal, module.children()))


def length_limit(modules: Iterable[nn.Module | None]) -> int | None:
    """The least of their attributes `max_length`, or None."""
    limits = (getattr(module, "max_length", None) for module in modules)
    given = [limit for limit in limits if limit is not None]
    return min(given) if given else None


def without_zeros(module: nn.Module) -> dict[str, Tensor]:
    """Copies of its tensors, with noise for each parameter that starts at zero and hides a path."""
    tensors = {}
    for name, x in chain(module.named_parameters(), module.named_buffers()):
        blank = isinstance(x, nn.Parameter) and x.is_floating_point() and not x.any()
        tensors[name] = 0.3 * torch.randn_like(x) if blank else x.detach().clone()
    return tensors


@torch.no_grad()
def sees_future(module: nn.Module, shape: tuple[int, int, int], device: torch.device) -> bool:
    """Whether, on random float32 inputs of this shape, a position changes an earlier output.

    The module's tensors and the random generators are left as they were.
    """
    same_draws = partial(torch.random.fork_rng, [device] if device.type == "cuda" else [])
    with same_draws():
        tensors, x = without_zeros(module), torch.randn(shape, device=device)
        other = torch.randn_like(x) + torch.randn_like(x[:, :1])  # Its mean differs too.

    def run(x: Tensor) -> Tensor:
        with same_draws():  # For dropout.
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
            return torch.func.functional_call(module, copies, (x.clone(),)).float()

    y, length = run(x), shape[1]
    share = LEAK_IN_HALF_PRECISION if output_dtype(x) in HALF_DTYPES else LEAK
    unrepeatable = 3 * (run(x) - y).norm(dim=-1).max()
    # Cuts of both parities, or a look ahead within blocks of positions could slip through.
    for cut in {1, length // 2, length // 2 + 1, length - 1} - {0, length}:
        changed = run(torch.cat([x[:, :cut], other[:, cut:]], 1))
        size = torch.stack([y, changed]).square().sum(-1).mean((1, 2)).max().sqrt()
        if (changed - y)[:, :cut].norm(dim=-1).max() > share * size + unrepeatable:
            return True
    return False
