"""One run, from a config to a saved model."""

import json
import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, Subset

from hyenakit.training import assembly, callbacks, output, report, schema
from hyenakit.training.assembly import Hardware
from hyenakit.training.tasks import TASKS


def train(config: schema.Config) -> dict[str, Any]:
    """Train, validate and save a model. Returns what it writes to metrics.json."""
    schema.check_ranges(config)
    hardware = assembly.choose_hardware(config.trainer)
    torch.manual_seed(config.seed)
    task = TASKS[config.task](config)
    model, batches, val_batches = task.model, task.train_batches, task.val_batches
    metrics: dict[str, Any] = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "backends": task.probe_backends(hardware),
    }
    folder = output.claim(config.output)
    data = task.describe_data()
    print(report.opening(config, model.backbone, metrics, data, hardware), flush=True)

    losses, speed = callbacks.Losses(config.trainer.log_every_n_steps), callbacks.Throughput()
    watchers = [
        speed,
        losses,
        callbacks.ProgressBar(losses),
        callbacks.Checkpoints(folder.absolute() / "checkpoints"),
    ]
    with _lightning_session():
        trainer = _trainer(config.trainer, hardware, folder.absolute(), watchers)
        some_val_batches = _spread(val_batches, config.trainer.val_batches)
        trainer.fit(task, _loader(batches, hardware), _loader(some_val_batches, hardware))
        trainer.validate(task, _loader(val_batches, hardware), verbose=False)

    step, figures = trainer.global_step, task.finish(hardware)
    metrics |= {
        "step": step,
        "train_loss": losses.train[step],
        "val_loss": losses.val[step],
        **figures,
        "tokens_per_second": speed.tokens_per_second,
    }
    model.save(folder.absolute() / "model")
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    closing = report.closing(metrics, task.unit, figures, folder)
    for part in filter(None, [report.plot(losses.train), task.sample(hardware), closing]):
        print(f"\n{part}")
    return metrics


def _trainer(
    config: schema.Trainer, hardware: Hardware, folder: Path, watchers: list[Callback]
) -> Trainer:
    return Trainer(
        accelerator=hardware.device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # One process, even inside a SLURM or MPI job.
        precision="bf16-mixed" if hardware.bf16 else "32-true",
        max_steps=config.max_steps,
        gradient_clip_val=config.gradient_clip_val,
        val_check_interval=config.val_check_interval,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=[
            CSVLogger(folder, "logs", version=""),
            TensorBoardLogger(folder, "logs", version="", default_hp_metric=False),
        ],
        callbacks=watchers,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


def _loader(batches: Any, hardware: Hardware) -> DataLoader[Any]:
    return DataLoader(batches, batch_size=None, pin_memory=hardware.device.type == "cuda")


def _spread(batches: Any, count: int) -> Subset[Any]:
    """At most `count` of the batches, evenly spaced."""
    count = min(count, len(batches))
    return Subset(batches, [i * len(batches) // count for i in range(count)])


@contextmanager
def _lightning_session() -> Iterator[None]:
    """Hold back Lightning's advice, which is about code that a run's user cannot change."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    except SIGTERMException:  # Lightning would exit with status 0, as if the run had finished.
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
