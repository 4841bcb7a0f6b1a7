"""Other projects' checkpoints, read into our own layers."""

from hyenakit.models.io.importers.evo2 import find_evo2, load_evo2
from hyenakit.models.io.importers.h3 import load_h3
from hyenakit.models.io.importers.hyenadna import check_not_original_hyenadna, load_hyenadna
from hyenakit.models.io.importers.llama import load_llama

# The loader of each `model_type` that a Hugging Face config.json may name.
MODEL_TYPES = {"hyenadna": load_hyenadna, "llama": load_llama}

__all__ = ["MODEL_TYPES", "check_not_original_hyenadna", "find_evo2", "load_evo2", "load_h3"]
