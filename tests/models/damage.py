"""Ways to spoil a model's folder. Each returns a function of that folder; None removes a key."""

import json

from safetensors.torch import load, save_file


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def edit(**changes):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if value is not None}
        (folder / "config.json").write_text(json.dumps(kept))

    return apply


def edit_weights(changes):
    def apply(folder):
        weights = load((folder / "model.safetensors").read_bytes()) | changes
        kept = {name: tensor for name, tensor in weights.items() if tensor is not None}
        save_file(kept, folder / "model.safetensors")

    return apply
