"""Where a tokenised corpus is written, so that a large one is tokenised only once."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock

from hyenakit.atomic import replacing
from hyenakit.errors import InputError

VERSION = 2  # Raise it when the same files would be tokenised or stored differently.
WORTH_KEEPING_BYTES = 1 << 24


def entry_for(path: Path, files: list[Path], *settings: object) -> Path | None:
    """The cache's folder for this state of the files, or None if they are quick to read again.

    `settings` are all else that decides the tokens.
    """
    stats = {str(file): file.stat() for file in files if file.is_file()}
    if sum(stat.st_size for stat in stats.values()) < WORTH_KEEPING_BYTES:
        return None
    stamps = [(os.path.relpath(file, path), s.st_size, s.st_mtime_ns) for file, s in stats.items()]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hyenakit")
    return root / _digest(str(path.resolve()), *settings) / _digest(VERSION, stamps)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@contextmanager
def filled(entry: Path | None, fill: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that `fill` has written, now or earlier. Without an entry it is temporary."""
    try:
        if entry is None:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                fill(Path(folder))
                yield Path(folder)
        else:
            if not entry.exists():
                _add(entry, fill)
            yield entry
    except OSError as error:
        place, variable = (entry, "XDG_CACHE_HOME") if entry else (gettempdir(), "TMPDIR")
        raise InputError(
            f"cannot keep tokens in {place}: {error.strerror}; set {variable} to another folder"
        ) from error


def _add(entry: Path, fill: Callable[[Path], None]) -> None:
    """An entry appears whole or not at all, and replaces those of the files' earlier states."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.parent.with_suffix(".lock")):  # A run's other processes wait for the first.
        if entry.exists():
            return
        for stale in entry.parent.iterdir():  # And what a killed run had begun.
            shutil.rmtree(stale, ignore_errors=True)
        with replacing(entry) as staging:
            staging.mkdir()
            fill(staging)
