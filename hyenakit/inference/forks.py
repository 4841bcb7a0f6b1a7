"""Scoring records that start alike: what they share is read once, and the state is then forked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from hyenakit.inference import chunks
from hyenakit.inference.records import ROWS_IN_A_BATCH, padded, score_records
from hyenakit.layers.state import State, is_foreign

if TYPE_CHECKING:
    from hyenakit.models import LanguageModel

# Families share a batch, and fork at one place, if none loses more of its start than this.
MOST_UNSHARED = 1 / 16


@torch.no_grad()
def score_forks(model: "LanguageModel", records: Sequence[np.ndarray]) -> list[float]:
    """What `score_records` gives for arrays of valid ids, with less work where some start alike.

    A record longer than a chunk is read alone, since a fork doubles the state that is held.
    """
    scores: dict[int, float] = {}
    backbone = model.backbone
    if backbone.streams and not is_foreign(backbone.init_state(1, 1)):
        rows = min(ROWS_IN_A_BATCH, chunks.default_chunk(max(map(len, records), default=1)))
        for shared, families in _batches(_families(records), rows):
            scores.update(_forked(model, records, families, shared, rows))
    alone = [i for i in range(len(records)) if i not in scores]
    scores.update(zip(alone, score_records(model, (records[i] for i in alone)), strict=True))
    return [scores[i] for i in range(len(records))]


def _families(records: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
    """Sets of records that agree on about their first quarter, each after the length they share."""
    by_start = defaultdict(list)
    for index, ids in enumerate(records):
        if 4 <= len(ids) <= chunks.TOKENS_IN_A_CHUNK:
            # A power of two, so that records of nearly one length are compared.
            by_start[ids[: max(2, 2 ** len(ids).bit_length() // 8)].tobytes()].append(index)
    for family in (family for family in by_start.values() if len(family) > 1):
        most = min(len(records[i]) for i in family) - 1  # Each keeps a token to be scored.
        starts = np.stack([records[i][:most] for i in family])
        yield int(np.append((starts != starts[0]).any(0), True).argmax()), family


def _batches(
    families: Iterator[tuple[int, list[int]]], rows: int
) -> list[tuple[int, list[list[int]]]]:
    """Runs of families, each with a length that all of them share."""
    batches: list[tuple[int, list[list[int]]]] = []
    for shared, family in sorted(families):
        least, batch = batches[-1] if batches else (0, [])
        if len(batch) == rows or least < shared * (1 - MOST_UNSHARED):
            batches.append((shared, []))
        batches[-1][1].append(family)
    return batches


def _forked(
    model: "LanguageModel",
    records: Sequence[np.ndarray],
    families: list[list[int]],
    shared: int,
    rows: int,
) -> Iterator[tuple[int, float]]:
    """Each member's index and score. A fork starts from the last token that is shared."""
    members = [(row, index) for row, family in enumerate(families) for index in family]
    state = model.backbone.init_state(len(families), max(len(records[i]) for _, i in members))
    before, state = _sums(model, [records[family[0]][:shared] for family in families], state)
    for start in range(0, len(members), rows):
        parents, indices = zip(*members[start : start + rows], strict=True)
        rests = [records[index][shared - 1 :] for index in indices]
        after = _sums(model, rests, state.select(parents))[0]
        for parent, index, score in zip(parents, indices, after, strict=True):
            yield index, before[parent] + score


def _sums(
    model: "LanguageModel", rows: list[np.ndarray], state: State
) -> tuple[list[float], State]:
    """Each row's sum over all tokens but its first, and the state before its last."""
    ids = padded(rows, chunks.device_of(model.backbone))
    inputs, targets = ids[:, :-1].clamp(min=0), ids[:, 1:]
    x, state = model.backbone.advance(inputs, state)
    scores = chunks.log_probabilities(
        model.head, model.backbone.vocab_size, x, targets.clamp(min=0)
    )
    return scores.masked_fill(targets < 0, 0).sum(1, dtype=torch.float64).tolist(), state
