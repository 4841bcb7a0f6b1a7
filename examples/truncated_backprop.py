"""Truncated backpropagation: the state crosses chunks, and gradients do not.

Each row is an endless stream of documents, and the task is to repeat the token from DELAY positions
back. That is further than the start of a chunk, so the answer is often only in the state.
"""

from functools import partial

import torch
from torch.nn import functional as F

import hyenakit
from hyenakit.layers import H3
from hyenakit.models import LanguageModel

VOCABULARY, BATCH, CHUNK, DELAY, STEPS = 8, 16, 8, 5, 100
NO_TARGET = -100


def train(device: str) -> LanguageModel:
    mixers = {"h3": partial(H3, d_state=16)}
    model = LanguageModel(VOCABULARY, 32, 1, mixers=mixers, pattern=["h3"]).to(device)
    optimizer = torch.optim.AdamW(hyenakit.param_groups(model, weight_decay=0.1), lr=0.02)
    state = model.init_state(BATCH)
    recent = torch.full((BATCH, DELAY), NO_TARGET, device=device)
    for step in range(1, STEPS + 1):
        # Some rows start a new document, which must know nothing of the last.
        ended = torch.rand(BATCH, device=device) < 0.1
        state = state.reset(ended)
        recent = recent.masked_fill(ended[:, None], NO_TARGET)

        ids = torch.randint(VOCABULARY, (BATCH, CHUNK), device=device)
        targets, recent = torch.cat([recent, ids], 1).split([CHUNK, DELAY], 1)
        logits, state = model.advance(ids, state)
        loss = F.cross_entropy(logits.mT, targets, ignore_index=NO_TARGET)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = state.detach()  # The next backward pass stops here.
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return model


if __name__ == "__main__":
    model = train("cuda" if torch.cuda.is_available() else "cpu")
