"""A `Stack` between two linear layers, which learns to take the noise out of a signal."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import hyenakit
from hyenakit.layers import S4D, Bidirectional
from hyenakit.models import Stack

WIDTH, BATCH, LENGTH, NOISE, STEPS = 16, 16, 64, 0.5, 100


def waves(count: int, device: str) -> tuple[Tensor, Tensor]:
    """(count, LENGTH, 1) sine waves of random period and phase: with noise, and without."""
    period, phase = torch.rand(2, count, 1, 1, device=device)
    time = torch.arange(LENGTH, device=device)[:, None]
    clean = torch.sin(math.tau * (time / (20 + 20 * period) + phase))
    return clean + NOISE * torch.randn_like(clean), clean


def train(device: str) -> nn.Module:
    # A filter's memory is about 2 / step positions, so these suit a short signal.
    s4d = partial(S4D, d_state=4, step_range=(0.03, 0.3))
    mixers = {"both_ways": partial(Bidirectional, mixer=s4d)}
    stack = Stack(WIDTH, 1, mixers=mixers, pattern=["both_ways"])
    model = nn.Sequential(nn.Linear(1, WIDTH), stack, nn.Linear(WIDTH, 1)).to(device)
    optimizer = torch.optim.AdamW(hyenakit.param_groups(model, weight_decay=0.01), lr=0.02)
    for step in range(1, STEPS + 1):
        noisy, clean = waves(BATCH, device)
        loss = F.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step}: error {loss.item():.3f}, against {NOISE**2} of noise")
    return model


if __name__ == "__main__":
    model = train("cuda" if torch.cuda.is_available() else "cpu")
