"""Writing that a failure cannot leave half done. Every file that we write goes through here."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PARTIAL = ".partial"  # Ends the name of a hidden folder that is being written.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which becomes `path` once it is on disk."""
    with replacing_in(path.parent) as staging:
        yield staging / path.name


@contextmanager
def replacing_in(folder: Path) -> Iterator[Path]:
    """An empty folder whose contents move to `folder`, all or none, once they are on disk.

    They replace their namesakes, and other files stay. `folder` must exist.
    """
    with TemporaryDirectory(PARTIAL, ".", folder) as temporary:
        staging = Path(temporary, "new")
        staging.mkdir()
        yield staging
        for file in filter(Path.is_file, staging.rglob("*")):
            file.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask.
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        _move_all(list(_moves(staging, folder)), Path(temporary))


def remove_partial(folder: Path) -> None:
    """Remove what a killed process was writing in `folder`. No other may be writing there."""
    for path in folder.glob(f".*{PARTIAL}"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _moves(staging: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each source with its target. A new folder moves whole."""
    for source in staging.iterdir():
        if source.is_dir() and (folder / source.name).is_dir():
            yield from _moves(source, folder / source.name)
        else:
            yield source, folder / source.name


def _move_all(moves: list[tuple[Path, Path]], spare: Path) -> None:
    """The last move commits, so the largest file goes last: its old version needs no copy."""
    moves.sort(key=lambda move: move[0].stat().st_size)
    copies = {
        target: Path(shutil.copy(target, spare / f"old-{index}"))
        for index, (_, target) in enumerate(moves[:-1])
        if target.exists()
    }
    try:
        for source, target in moves:
            source.replace(target)
    finally:
        done = [(source, target) for source, target in moves if not source.exists()]
        for source, target in done if done != moves else []:
            if target in copies:
                copies[target].replace(target)
            else:
                target.replace(source)
