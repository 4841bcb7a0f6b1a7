"""Reading checkpoint files without running anything in them."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hyenakit.errors import InputError
from hyenakit.models.io.saving import CHECKPOINT_FORMAT, WEIGHTS, read_json

INDEX = f"{WEIGHTS}.index.json"


def read_safetensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of a Hugging Face folder, from one file or from the shards that it lists."""
    names = [WEIGHTS]
    if not (folder / WEIGHTS).exists() and (folder / INDEX).exists():
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"{folder / INDEX} is damaged: it has no weight_map")
        names = sorted(set(shards.values()))
    tensors: dict[str, Tensor] = {}
    for path in (folder / name for name in names):
        if not path.is_file():
            raise FileNotFoundError(f"no model at {folder}: {path.name} is missing")
        try:
            tensors |= load_file(path)
        except SafetensorError as error:
            raise InputError(
                f"{path} is truncated or is not a safetensors file: {error}"
            ) from error
    return tensors


def names_a_tensor(path: Path, part: str) -> bool:
    """Whether a file from `torch.save` has `part` among its first names. Nothing is unpickled."""
    with path.open("rb") as file:
        start = file.read(2**20)  # The archive opens with its pickle, uncompressed.
    return start.startswith(b"PK") and part.encode() in start


def read_torch(path: Path) -> dict[str, Any]:
    """The dict that `torch.save` wrote, if it holds only tensors and plain Python values."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(
                f"{path} is a file that is truncated or that torch.save did not write; "
                "a model is a folder, or H3's model.pt"
            )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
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
            f"{path} is a run's checkpoint, not a model. To finish the run here and save its "
            f"model, repeat its command with trainer.max_steps={checkpoint.get('step')}"
        )
    return checkpoint
