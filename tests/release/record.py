"""Writes the folder 0.1.0/ with that release's code: what it saved, computed and accepted.

    PYTHONPATH=CHECKOUT_OF_621225c python tests/release/record.py NEW_FOLDER

Never run it on later code to make a test pass. All of its data is made up.
"""

import contextlib
import inspect
import io
import json
import os
import random
import re
import shutil
import sys
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import tokenizers
import torch
from own_layers import FACTORIES
from safetensors.torch import save_file

import hyenakit
from hyenakit import layers
from hyenakit.cli import main
from hyenakit.models import LanguageModel, SequenceClassifier
from hyenakit.training import compose, train
from hyenakit.training.config import options
from hyenakit.training.schema import flattened

WIDTH, VOCABULARY, LENGTH = 8, 6, 12
SMALL_FILTER = {"max_length": LENGTH, "filter_width": 4}
LAYERS = {
    "attention": ("Attention", {"heads": 2}),
    "attention-local": ("Attention", {"heads": 4, "kv_heads": 2, "window": 3, "rotary_base": 50}),
    "attention-both-ways": (
        "Attention",
        {"heads": 1, "causal": False, "rotary": False, "bias": True, "dropout": 0.5},
    ),
    "h3": ("H3", {}),
    "h3-heads": ("H3", {"d_state": 4, "head_dim": 4}),
    "s4d": ("S4D", {"d_state": 6}),
    "hyena": ("Hyena", SMALL_FILTER),
    "hyena-order-3": ("Hyena", SMALL_FILTER | {"order": 3, "filter_features": 3}),
    "hyena-both-ways": ("Hyena", SMALL_FILTER | {"causal": False, "window_shift": 0.05}),
    "hyena-se": ("HyenaSE", {}),
    "hyena-se-groups": ("HyenaSE", {"groups": 2}),
    "hyena-mr": ("HyenaMR", {}),
    "hyena-mr-groups": ("HyenaMR", {"groups": 2}),
    "hyena-li": ("HyenaLI", {}),
    "swiglu": ("SwiGLU", {}),
    "swiglu-bias": ("SwiGLU", {"hidden": 4, "bias": True}),
    "mlp": ("MLP", {"hidden": 4}),
}
SMALL_RUN = (
    "data.path=text.txt data.tokenizer=tokenizer.json data.length=12 data.batch_size=2 "
    "model.d_model=8 model.ffn.hidden=4 model.mixers.hyena.filter_width=4 "
    "model.mixers.h3.d_state=4 model.mixers.hyena_mr.groups=1 "
    "optimizer.lr=0.05 trainer.accelerator=cpu trainer.max_steps=2"
)
PRESETS = {"h3": 1, "hybrid": 4, "hyena": 1, "striped": 4, "transformer": 1}  # With their depths.
RUNS = {
    "next_token": f"{SMALL_RUN} model.depth=3 model.pattern=[h3,hyena,hyena_li]",
    "masked": f"{SMALL_RUN} task=masked model=transformer model.depth=1 "
    "+model.mixers.attention.causal=false",
    "classify": "task=classify init_from=models/h3 data.path=table.csv data.length=12 "
    "data.batch_size=2 optimizer.lr=0.05 trainer.accelerator=cpu trainer.max_steps=2",
}
COMMANDS = [
    "generate models/striped --prompt ACG -n 6 --temperature 0 --stop-token 5",
    "generate models/h3 --prompt T --max-new-tokens 6 --top-k 1 --top-p 0.5 --seed 1",
    "score models/hybrid genes.fasta",
    "score models/striped genes.fasta --window 4",
    "embed models/hybrid genes.fasta -o out.npy",
    "embed models/h3 genes.fasta --output out.npy --pool last --window 4",
]
MODULES = ["", ".errors", ".layers", ".models", ".ops", ".training"]
BACKBONE = ["vocab_size", "d_model", "depth", "pattern", "causal", "max_length", "streams"]


def write_json(name, contents):
    """An entry to a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def shaken(module):
    """A bias of zero or a gain of one would hide a tensor that is ignored."""
    for parameter in module.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return module.eval()


def write_data():
    def bases(count):
        return "".join(random.choices("ACGT", k=count))

    Path("text.txt").write_text(bases(400))
    Path("genes.fasta").write_text(f">one\n{bases(11)}\n>two\n{bases(5)}\n")
    rows = [f"{bases(5 + row % 7)},{'ab'[row % 2]}\n" for row in range(20)]
    Path("table.csv").write_text("".join(["sequence,label\n", *rows]))
    vocabulary = {base: index for index, base in enumerate("ACGTN-")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save("tokenizer.json", pretty=False)


@torch.no_grad()
def write_layers():
    tensors, described = {"x": torch.randn(1, LENGTH, WIDTH)}, {}
    for name, (kind, keywords) in LAYERS.items():
        layer = shaken(getattr(layers, kind)(WIDTH, **keywords))
        tensors |= layer.state_dict(prefix=f"{name}.") | {name: layer(tensors["x"])}
        described[name] = {"kind": kind, "keywords": keywords, "settings": layer.settings()}
    save_file(tensors, "layers.safetensors")
    write_json("layers.json", described)


@torch.no_grad()
def built_models():
    def model(mixers, vocabulary=VOCABULARY, width=WIDTH, **keywords):
        keywords = {"ffn": partial(layers.MLP, hidden=4), "pattern": list(mixers)} | keywords
        return shaken(LanguageModel(vocabulary, width, len(mixers), mixers=mixers, **keywords))

    attention, se = partial(layers.Attention, heads=2, rotary=False), {"se": layers.HyenaSE}
    models = {name: model(**keywords) for name, keywords in FACTORIES.items()}
    models["positions"] = model({"a": attention}, norm="layer", norm_eps=0.1, learned_positions=16)
    models["bytes-tied"] = model(se, vocabulary=256, width=2)
    models["bytes-tied"].head.weight = models["bytes-tied"].backbone.embedding.weight
    models["bfloat16"] = model({"li": layers.HyenaLI}).bfloat16()
    models["classifier"] = shaken(SequenceClassifier(model(se).backbone, 2, pool="last"))
    models["classifier"].classes = ["a", "b"]
    models["regressor"] = shaken(SequenceClassifier(model(se).backbone, 1))
    return models


def trained(command):
    """A run's metrics. Its folder is `out`."""
    return train(compose([*command.split(), "output=out"]))


@torch.no_grad()
def outputs(folder, ids, **keywords):
    return hyenakit.load(folder, dtype=torch.float32, **keywords)(ids)


def write_models(ids):
    for name, model in built_models().items():
        model.save(f"models/{name}")
    for preset, depth in PRESETS.items():
        trained(f"{SMALL_RUN} model={preset} model.depth={depth}")
        shutil.move("out/model", f"models/{preset}")
        shutil.rmtree("out")
    logits, described = {}, {}
    for folder in sorted(Path("models").iterdir()):
        keywords = FACTORIES.get(folder.name, {})
        logits[folder.name] = outputs(folder, ids, **keywords)
        backbone = hyenakit.load(folder, **keywords).backbone
        described[folder.name] = {name: getattr(backbone, name) for name in BACKBONE}
    write_json("models.json", described)
    return logits


def write_runs(ids):
    """Each run's checkpoint after two steps, its logits then, and those after two more."""
    logits, described = {}, {}
    Path("checkpoints").mkdir()
    for name, command in RUNS.items():
        trained(command)
        shutil.copy("out/checkpoints/last.ckpt", f"checkpoints/{name}.ckpt")
        logits[f"{name}-2"] = outputs("out/model", ids)
        metrics = trained(f"{command} trainer.max_steps=4")
        logits[f"{name}-4"] = outputs("out/model", ids)
        described[name] = {"command": command, "metrics": list(metrics)}
        shutil.rmtree("out")
    write_json("runs.json", described)
    return logits


def printed(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(command.split())
    return text.getvalue()


def write_commands():
    results = {}
    for command in COMMANDS:
        results[command] = {"printed": printed(command)}
        if Path("out.npy").exists():
            results[command]["array"] = np.load("out.npy").tolist()
            Path("out.npy").unlink()
    write_json("commands.json", results)
    commands = ["--help", "generate --help", "score --help", "embed --help", "info --help"]
    flag = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
    write_json("flags.json", {c: sorted(set(flag.findall(printed(c)))) for c in commands})


def signature(function):
    """Each parameter's name, its kind and any default."""
    return [
        [p.name, p.kind.name]
        + ([] if p.default is p.empty else [getattr(p.default, "__name__", repr(p.default))])
        for p in inspect.signature(function).parameters.values()
    ]


def write_names():
    names = {}
    for module in (import_module(f"hyenakit{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            has_signature = callable(value) and module.__name__ != "hyenakit.errors"
            names[path] = signature(value) if has_signature else None
            for member, method in inspect.getmembers(value, inspect.isroutine):
                ours = (getattr(method, "__module__", None) or "").startswith("hyenakit")
                if inspect.isclass(value) and ours and not member.startswith("_"):
                    names[f"{path}.{member}"] = signature(method)
    write_json("names.json", {k: v for k, v in names.items() if not k.endswith(".extra_repr")})


def write_config():
    keys = (flattened(*item) for item in asdict(compose()).items())
    write_json("keys.json", {key: value for section in keys for key, value in section})
    groups = ["data", "experiment", "model", "optimizer", "size", "trainer"]
    write_json("groups.json", {group: options(group) for group in groups})


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    random.seed(0)
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (2, LENGTH))
    write_data()
    write_layers()
    save_file({"ids": ids, **write_models(ids), **write_runs(ids)}, "logits.safetensors")
    write_commands()
    write_names()
    write_config()
