"""What `record.py` wrote with the code of release 0.1.0."""

import json
from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "0.1.0"
LOGITS = load_file(FOLDER / "logits.safetensors")
IDS = LOGITS["ids"]


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
