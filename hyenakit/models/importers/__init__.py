"""Other projects' checkpoints, read into our own layers."""

from hyenakit.models.importers.h3 import load_h3
from hyenakit.models.importers.hyenadna import load_hyenadna
from hyenakit.models.importers.llama import load_llama

# The loader of each `model_type` that a Hugging Face config.json may name.
MODEL_TYPES = {"hyenadna": load_hyenadna, "llama": load_llama}

__all__ = ["MODEL_TYPES", "load_h3"]
