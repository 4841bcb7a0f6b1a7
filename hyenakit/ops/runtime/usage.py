"""Which backends have run, for those who ask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_recordings: list[dict[str, set[str]]] = []


def report(backends: Iterable[tuple[str, str]]) -> None:
    """Note pairs of an op and the backend that it has run on."""
    for recording in _recordings:
        for op, backend in backends:
            recording.setdefault(op, set()).add(backend)


@contextmanager
def record_backends() -> Iterator[dict[str, set[str]]]:
    """Collect the backends that each op runs on inside the block, compiled code aside."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
