"""The folder that a run writes to."""

from datetime import datetime
from pathlib import Path
from secrets import token_hex

from hyenakit.data.files import local_path
from hyenakit.errors import InputError

RUN_FILES = ("checkpoints", "logs", "model", "metrics.json")


def claim(output: str | None) -> Path:
    """Create the run's folder: `output` unless it holds a run, or a new one under runs/."""
    if output is not None and "::" in output:
        raise InputError(f"output cannot contain '::', which Lightning reads as a URL: {output}")
    if output is not None and output.encode(errors="ignore").decode() != output:
        raise InputError(f"output must be valid UTF-8 for TensorBoard, got {output!r}")
    try:
        folder = _fresh() if output is None else local_path(output)
        for name in RUN_FILES:
            if (folder / name).exists():
                raise InputError(
                    f"{folder} already holds a run or its like ({name} exists); "
                    "choose another output"
                )
        (folder / "checkpoints").mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {output or 'runs'}: {error.strerror}") from error
    return folder


def _fresh() -> Path:
    Path("runs").mkdir(exist_ok=True)
    # The random suffix keeps apart the runs that start in the same second.
    folder = Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{token_hex(2)}")
    folder.mkdir()
    return folder
