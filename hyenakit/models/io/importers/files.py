"""Reading files from `torch.save` without running anything in them."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_safe_globals, safe_globals

from hyenakit.errors import InputError
from hyenakit.models.io.importers.parts import open_joined, parts_of
from hyenakit.models.io.saving import CHECKPOINT_FORMAT


def names_a_tensor(path: Path, part: str) -> bool:
    """Whether a file from `torch.save` has `part` among its first names. Nothing is unpickled."""
    with open_joined(path) as file:
        start = file.read(2**20)  # The archive opens with its pickle, uncompressed.
    return start.startswith(b"PK") and part.encode() in start


def read_torch(path: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    """The dict that `torch.save` wrote, if it holds only tensors, bytes and plain Python values.

    Each tensor goes to `device` as it is read.
    """
    with open_joined(path) as file:
        whole = zipfile.is_zipfile(file)
    if not (whole or path.is_file()):
        raise InputError(f"{path}.part{len(parts_of(path))} is missing, or a part is truncated")
    if not whole:
        raise InputError(
            f"{path} is a file that is truncated or that torch.save did not write; "
            "a model is a folder, or the .pt file of H3 or Evo 2"
        )
    # The context ends by forbidding what it allowed, which the caller may have allowed too.
    allowed: list[Any] = [] if io.BytesIO in get_safe_globals() else [io.BytesIO]
    try:
        with open_joined(path) as file, safe_globals(allowed):
            checkpoint = torch.load(file, map_location=device, weights_only=True)
    except torch.OutOfMemoryError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds pickled objects, which could run code; save its state dict alone"
        ) from error
    except RuntimeError as error:
        raise InputError(f"{path} is damaged or is not from torch.save: {error}") from error
    if not isinstance(checkpoint, dict) or not all(isinstance(key, str) for key in checkpoint):
        raise InputError(f"{path} is not a state dict")
    if checkpoint.get("format") == CHECKPOINT_FORMAT:
        raise InputError(
            f"{path} is a run's checkpoint; its model is the folder `model` beside `checkpoints`. "
            "To finish a stopped run here and save that, repeat its command with "
            f"trainer.max_steps={checkpoint.get('step')}"
        )
    return checkpoint
