"""Every key of a run's config: its type, meaning and range. The values are in hyenakit/configs."""

# ruff: noqa: RUF009 (`key` declares a field, not a default)

import re
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass
from functools import partial
from math import inf
from typing import Any

from lightning_utilities import apply_to_collection

from hyenakit.data.formats import AUTO, NAMES
from hyenakit.errors import InputError
from hyenakit.inference.chunks import POOLS
from hyenakit.models.config import Config as ModelConfig
from hyenakit.models.config import setting

Rule = tuple[str, Callable[[Any], bool]]

TASK_NAMES = (
    *("next_token", "masked", "classify", "regress"),
    *("induction_head", "associative_recall", "long_recall", "mqar", "listops"),
)
STRATEGIES = ("single", "ddp", "fsdp")
OPTIMIZERS = ("adamw", "muon")
SCHEDULES = ("cosine", "wsd", "constant")

COUNT: Rule = ("1 or more", lambda x: x >= 1)
COUNT_OR_NULL: Rule = ("1 or more, or null", lambda x: x is None or x >= 1)
AUTO_OR_FLAG: Rule = ("auto, true or false", lambda x: x == "auto" or isinstance(x, bool))
POSITIVE: Rule = ("above 0 and finite", lambda x: 0 < x < inf)
NOT_NEGATIVE: Rule = ("0 or more, and finite", lambda x: 0 <= x < inf)
FRACTION: Rule = ("from 0 to 1", lambda x: 0 <= x <= 1)
PROPER_FRACTION: Rule = ("above 0 and below 1", lambda x: 0 < x < 1)
BETAS: Rule = (
    "two numbers from 0 to below 1",
    lambda x: len(x) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in x),
)
SEED: Rule = ("from 0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
POOL: Rule = (f"{', '.join(POOLS)} or null", lambda x: x in (*POOLS, None))
SEVERAL: Rule = (
    "two or more different names, or null",
    lambda x: x is None or len(x) == len(set(x)) > 1,
)
PATH: Rule = ("a path or null", lambda x: x != "")


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda x: x in choices


def key(meaning: str, rule: Rule | None = None, default: Any = MISSING) -> Any:
    """A key that the first release lacked has a `default`, for the configs written before it."""
    metadata = {"meaning": meaning, "rule": rule}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Model(ModelConfig):
    mixers: dict[str, dict[str, Any]] = key("each mixer's class and keywords")
    ffn: dict[str, Any] = key("the feed-forward layer's class and keywords")
    ffn_pattern: list[Any] | None = setting("feed-forward layers in turn, in place of ffn", None)
    tie_embeddings: bool = setting("the head shares the embedding's weight", False)


@dataclass
class Data:
    path: str | None = key("a file or a folder of them; null: Python's own source", PATH)
    val_path: str | None = key("validation data; null: the end of data.path", PATH)
    val_fraction: float = key("how much of data.path is held out", PROPER_FRACTION)
    tokenizer: str | None = key("a tokenizer.json; null: each byte is a token", PATH)
    length: int = key("tokens in a sequence", COUNT)
    batch_size: int = key("sequences in a step, over all processes", COUNT)
    sequence_column: str = key("tables: the column to read")
    label_column: str = key("tables: the column to predict")
    header: list[str] | None = key("tables: the columns' names, if the file has no header")
    fold: int = key("tables: which val_fraction of the rows is held out", NOT_NEGATIVE)
    format: str = key(", ".join(NAMES), one_of(*NAMES), AUTO)
    text_column: str = key("the column or field that holds a corpus's text", default="text")
    end_token: str | None = key("the id or text of a token that ends each document", default=None)
    test_path: str | None = key("data that is judged after training", PATH, None)
    split_column: str | None = key("the column that says train, valid or test", default=None)
    label_columns: list[str] | None = key("tables: several columns to predict", SEVERAL, None)
    stratify: bool = key("tables: every fold has its share of each class", default=False)
    regions: str | None = key("a BED file of the parts of data.path, a genome, to use", PATH, None)
    reverse_complement: bool = key("train on either strand of DNA, at random", default=False)
    repeat_weight: float = key("how much a lower-case base counts in training", NOT_NEGATIVE, 1.0)
    ignore_n: bool = key("leave the base N out of every loss", default=False)
    examples: int | None = key("generated tasks: how many to train on", COUNT_OR_NULL, None)


@dataclass
class Optimizer:
    lr: float = key("the peak learning rate", POSITIVE)
    betas: list[float] = key("AdamW's betas", BETAS)
    weight_decay: float = key("not applied to filters, norms or biases", NOT_NEGATIVE)
    warmup_fraction: float = key("share of the steps spent in linear warm-up", FRACTION)
    final_lr_fraction: float = key("where the decay ends, as a share of lr", FRACTION)
    name: str = key("adamw or muon, as optimizer= sets it", one_of(*OPTIMIZERS), "adamw")
    schedule: str = key("cosine, wsd or constant", one_of(*SCHEDULES), "cosine")
    decay_fraction: float = key("wsd: share of the steps spent in linear decay", FRACTION, 0.2)


@dataclass
class Trainer:
    strategy: str = key("single, ddp or fsdp, as trainer= sets it", one_of(*STRATEGIES))
    max_steps: int = key("optimizer steps", COUNT)
    accelerator: str = key("auto, cpu or cuda", one_of("auto", "cpu", "cuda", "gpu"))
    precision: str = key("auto, 32-true or bf16-mixed", one_of("auto", "32-true", "bf16-mixed"))
    compile: Any = key("true, false, or auto: for long runs on a GPU", AUTO_OR_FLAG)
    cuda_graph: Any = key("true, false, or auto: wherever a step can be captured", AUTO_OR_FLAG)
    activation_checkpointing: bool = key("recompute each block in the backward pass")
    micro_batch_size: int | None = key("most sequences in a pass; null: all", COUNT_OR_NULL)
    gradient_clip_val: float = key("largest gradient norm; 0: no clipping", NOT_NEGATIVE)
    log_every_n_steps: int = key("steps between log rows", COUNT)
    val_check_interval: int = key("steps between validations and checkpoints", COUNT)
    val_batches: int = key("most batches in each validation but the last", COUNT)
    last_val_batches: int = key("most batches in the last validation", COUNT)
    patience: int | None = key("stop after so many validations with no gain", COUNT_OR_NULL, None)
    context_parallel: int = key("processes that share each sequence's positions", COUNT, 1)
    sharded_checkpoint: bool = key("each process writes its part of a checkpoint", default=False)
    keep_best: bool = key("save the weights that validated best, not the last", default=False)
    callbacks: dict[str, Any] = key("Lightning's, by NAME._target_ and keywords", default={})
    loggers: dict[str, Any] = key("likewise, beside the run's own logs", default={})


@dataclass
class Config:
    model: Model
    data: Data
    optimizer: Optimizer
    trainer: Trainer
    task: str = key(", ".join(TASK_NAMES), one_of(*TASK_NAMES))
    init_from: str | None = key("a saved or importable model, used in place of model.*", PATH)
    pool: str | None = key("of a classifier: mean, last or max; null: as init_from, or mean", POOL)
    backend: Any = key("a name, or one per op: {fft_conv:reference}")
    seed: int = key("decides the initial weights and the batches", SEED)
    output: str | None = key("the folder to start or resume in; null: a new one in runs/", PATH)
    finetune: str = key("what trains: full, head or lora", one_of("full", "head", "lora"), "full")
    lora_rank: int = key("the rank of finetune=lora's adapters", COUNT, 8)
    # Not a key: the values under `model` that a preset gave, and the user did not.
    presets: dict[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """The dotted name, value and declaration of each key."""
    for declared in fields(section):
        name, value = prefix + declared.name, getattr(section, declared.name)
        if is_dataclass(value):
            yield from leaves(value, f"{name}.")
        elif declared.metadata:
            yield name, value, declared


def key_names(section: Any = Config, prefix: str = "") -> Iterator[str]:
    """The dotted name of each key, without a config to hand."""
    for declared in fields(section):
        if is_dataclass(declared.type):
            yield from key_names(declared.type, f"{prefix}{declared.name}.")
        elif declared.metadata:
            yield prefix + declared.name


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The dotted name and value of everything in a key that may hold nested dicts."""
    if isinstance(value, dict):
        for inner, contents in value.items():
            yield from flattened(f"{name}.{inner}", contents)
    else:
        yield name, value


def as_dict(config: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name != "presets"}


def escaped(value: Any) -> Any:
    """With each string in it spelt so that OmegaConf does not interpolate it."""
    return apply_to_collection(value, str, partial(re.sub, r"(\\*)\$\{", r"\1\1\\${"))


def chosen_model_keys(config: Config) -> dict[str, Any]:
    """The keys under `model` that the user set, on the command line or since."""
    keys = flattened("model", vars(config.model))
    return {name: value for name, value in keys if config.presets.get(name, MISSING) != value}


def check_ranges(config: Config) -> None:
    for name, value, declared in leaves(config):
        if rule := declared.metadata["rule"]:
            expected, holds = rule
            if not holds(value):
                raise InputError(f"{name} must be {expected}, got {value!r}")
