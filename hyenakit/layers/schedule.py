"""Streaming under a caller that keeps count of the positions, so that no layer has to look.

Nothing then waits for the GPU, and a graph or a plan can repeat the call.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _Schedule(threading.local):
    starts: bool | None = None


_schedule = _Schedule()


@contextmanager
def scheduled(starts: bool) -> Iterator[None]:
    """Inside, a step `starts` an epoch or does not. The caller sees to that, and to the room."""
    _schedule.starts = starts
    try:
        yield
    finally:
        _schedule.starts = None


def is_scheduled() -> bool:
    return not torch.compiler.is_compiling() and _schedule.starts is not None


def starts_an_epoch() -> bool:
    return bool(_schedule.starts)
