"""`hyenakit train`. Lightning is slow to import, so only this command does, once it runs."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from hyenakit.cli import failures, importing
from hyenakit.errors import DivergedError, InputError

USAGE = """\
usage: hyenakit train [-m] [--config-dir DIR] [--cfg job] [--import MODULE] [key=value ...]

Train a language model on text, sequences or token ids (see data.format), or a classifier on a
table. For example:

  hyenakit train
  hyenakit train model=h3 data.path=book.txt data.length=512 output=runs/book
  hyenakit train task=classify data.path=labelled.csv init_from=runs/book/model
  hyenakit train -m optimizer.lr=0.001,0.003 seed=0,1 output=runs/rates

  -m, --multirun        a run for each combination of the values, one after another
  -cd, --config-dir DIR a folder with more options, such as DIR/experiment/NAME.yaml
  -c, --cfg job         print the config, and do not train; -p KEY prints one part of it
  --import MODULE       a module or .py file with layers or callbacks of your own

Presets:      model={presets}
Sizes:        size={sizes}
Trainers:     trainer={trainers}
Experiments:  experiment={experiments}
Mixers:       {mixers}

Keys, with their defaults:
{keys}"""
COMPARED = ("val_loss", "val_accuracy")  # What a sweep lists of each run.
LESS_MEMORY = (
    "lower trainer.micro_batch_size, data.batch_size or data.length, or set "
    "trainer.activation_checkpointing=true. If the model itself is too large, lower "
    "model.d_model or model.depth, or spread it over GPUs with trainer=fsdp"
)


def register(commands: Any) -> None:
    parser = commands.add_parser("train", help="train or fine-tune a model", add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")  # What --cfg prints always is.
    importing.add_option(parser)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.set_defaults(run=run, less_memory=LESS_MEMORY)


def run(arguments: argparse.Namespace) -> None:
    with failures.leaving_on_ctrl_c():
        from hyenakit.training import compose, train

    if arguments.help:
        print(usage())
    elif (arguments.package or arguments.resolve) and not arguments.cfg:
        raise InputError("--package and --resolve go with --cfg job")
    elif arguments.multirun and arguments.cfg:
        raise InputError("--cfg job prints the config of one run; leave out -m")
    elif arguments.multirun:
        _sweep(arguments)
    else:
        config = compose(arguments.overrides, config_dir=arguments.config_dir)
        if arguments.cfg:
            print(_as_yaml(config, arguments.package), end="")
        else:
            train(config)


def _sweep(arguments: argparse.Namespace) -> None:
    """A run that diverges or is refused does not stop the others."""
    from hyenakit.data.terminal import printable
    from hyenakit.training import train
    from hyenakit.training.config.sweeps import sweep
    from hyenakit.training.reporting import report

    jobs, outcomes, errors = sweep(arguments.overrides, arguments.config_dir), [], []
    for number, (name, config) in enumerate(jobs, 1):
        print(printable(f"Run {number} of {len(jobs)}: {name}\n"), flush=True)
        try:
            metrics = train(config)
            outcome = ", ".join(f"{key} {metrics[key]:.4f}" for key in COMPARED if key in metrics)
        except (DivergedError, InputError) as error:
            errors.append(type(error))
            print(printable(outcome := f"failed: {error}"))
        outcomes.append((name, outcome))
        print()
    print(report.sweep(outcomes))
    if errors:
        raise errors[0](f"{len(errors)} of the {len(jobs)} runs failed")


def _as_yaml(config: Any, key: str | None) -> str:
    """The whole of it can be saved as an experiment."""
    from omegaconf import OmegaConf

    from hyenakit.training.config.schema import as_dict, escaped

    part = as_dict(config)
    for name in key.split(".") if key else ():
        if not isinstance(part, dict) or name not in part:
            raise InputError(f"--package {key}: the config has no such key")
        part = part[name]
    if not isinstance(part, dict | list):
        return f"{'null' if part is None else part}\n"
    return f"# @package {key or '_global_'}\n{OmegaConf.to_yaml(escaped(part))}"


def usage() -> str:
    from hyenakit.training import compose
    from hyenakit.training.config.loader import options
    from hyenakit.training.config.schema import leaves

    keys = []
    for name, value, declared in leaves(compose()):
        meaning = declared.metadata["meaning"]
        if isinstance(value, dict):
            keys += [f"  {name:<39} {meaning}", *(f"    {s}" for s in _settings(name, value))]
        else:
            keys += [f"  {setting:<39} {meaning}" for setting in _settings(name, value)]
    return USAGE.format(
        presets="|".join(options("model")),
        sizes="|".join(options("size")),
        trainers="|".join(options("trainer")),
        experiments="|".join(options("experiment")),
        mixers=", ".join(options("mixer")),
        keys="\n".join(keys),
    )


def _settings(key: str, value: Any) -> Iterator[str]:
    """`key=value` for each value under `key`, as one would type it."""
    from hyenakit.training.config.schema import flattened

    for name, inner in flattened(key, value):
        yield f"{name}=" + json.dumps(inner, separators=(",", ":")).replace('"', "")
