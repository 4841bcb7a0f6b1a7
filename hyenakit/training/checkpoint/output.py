"""The folder that a run writes to."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from secrets import token_hex
from typing import Any

from hyenakit.atomic import remove_partial, replacing
from hyenakit.data.files import RUN_MARK, local_path
from hyenakit.errors import InputError
from hyenakit.models.io.saving import RUN_CHECKPOINT, read_json
from hyenakit.models.model import Model

LOCK = RUN_MARK


@dataclass(frozen=True)
class Output:
    folder: Path

    @property
    def last(self) -> Path:
        return self.folder / RUN_CHECKPOINT

    @property
    def best(self) -> Path:
        return self.last.with_name("best.ckpt")

    @property
    def stable(self) -> Path:
        return self.last.with_name("stable.ckpt")

    @property
    def logs(self) -> Path:
        return self.folder.absolute() / "logs"

    def export(self, model: Model, card: str, metrics: dict[str, Any]) -> None:
        """The metrics go last: they mark the run as finished."""
        with replacing(self.folder.absolute() / "model") as partial:
            model.save(partial)
            (partial / "README.md").write_text(card, encoding="utf-8")
        self.write_metrics(metrics)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        with replacing(self.folder / "metrics.json") as partial:
            partial.write_text(json.dumps(metrics, indent=2) + "\n")

    def exported(self, step: int) -> dict[str, Any] | None:
        """The metrics, if the model after `step` steps has been saved."""
        if not all((self.folder / name).exists() for name in ("model", "metrics.json")):
            return None
        try:
            metrics = read_json(self.folder / "metrics.json")
        except InputError:  # The checkpoint will give them again.
            return None
        return metrics if metrics.get("step") == step and "val_loss" in metrics else None


@contextmanager
def claim(output: str | None, lock: bool) -> Iterator[Output]:
    """Use `output`, or a new folder under runs/. Of a run's processes, one must `lock` it."""
    if output is not None and "::" in output:
        raise InputError(f"output cannot contain '::', which Lightning reads as a URL: {output}")
    if output is not None and output.encode(errors="ignore").decode() != output:
        raise InputError(f"output must be valid UTF-8 for TensorBoard, got {output!r}")
    try:
        folder = local_path(output or fresh_name())
        _refuse_to_overwrite(folder)
        (folder / LOCK).parent.mkdir(parents=True, exist_ok=True)
        held = (folder / LOCK).open("a")
    except OSError as error:
        raise InputError(f"cannot write to {output or 'runs'}: {error.strerror}") from error
    with held:
        if lock and not _locked(held.fileno()):
            raise InputError(f"another run is using {folder}; stop it, or choose another output")
        for written in (folder, folder / "checkpoints", folder / "logs") if lock else ():
            remove_partial(written)
        yield Output(folder)


def _refuse_to_overwrite(folder: Path) -> None:
    if (folder / RUN_CHECKPOINT).exists():
        return
    for name in ("model", "metrics.json", "logs"):
        # A run that ended before its first checkpoint leaves logs and a lock, and starts again.
        if (folder / name).exists() and not (name == "logs" and (folder / LOCK).exists()):
            raise InputError(
                f"{folder} already holds a run or its like ({name} exists), with no "
                f"{RUN_CHECKPOINT} to resume from; choose another output"
            )


def _locked(descriptor: int) -> bool:
    """Take a lock that ends with the process. Where there are no locks, go on without one."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def fresh_name() -> str:
    """The random suffix keeps apart the runs that start in the same second."""
    return str(Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{token_hex(3)}"))
