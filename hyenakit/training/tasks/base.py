"""What a step computes, and how the weights are updated."""

import math
from dataclasses import asdict
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from hyenakit.data.batches import Batches
from hyenakit.errors import InputError
from hyenakit.layers import param_groups, set_backend
from hyenakit.models.model import Model
from hyenakit.ops.dispatch import AUTO, record_backends
from hyenakit.training import schema
from hyenakit.training.assembly import Hardware

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "hyenakit-checkpoint", 1


class Task(LightningModule):
    """A model, its batches and a loss, minimised by AdamW.

    A subclass is built from the config alone, and refuses there whatever it cannot train on.
    Its `forward` gives the model's outputs for a batch, and `unit` is that of its loss.
    """

    unit: str
    train_batches: Batches
    val_batches: Batches

    def __init__(self, model: Model, config: schema.Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        # Plain data, which loads with weights_only. Loggers parse it with OmegaConf.
        self.save_hyperparameters(apply_to_collection(asdict(config), str, _escaped))

    def loss(self, batch: Any) -> Tensor:
        """The mean over the batch's targets."""
        raise NotImplementedError

    def describe_data(self) -> dict[str, str]:
        """Named rows for the report that opens a run."""
        raise NotImplementedError

    def finish(self, hardware: Hardware) -> dict[str, float]:
        """Make the trained model ready to save, and give any figures beside the loss."""
        return {}

    def sample(self, hardware: Hardware) -> str:
        """Something to show of what the trained model does."""
        return ""

    def probe_backends(self, hardware: Hardware) -> dict[str, str]:
        """Run one batch as training will, and name the backend that each op ran on."""
        self.model.to(hardware.device)
        batch = move_data_to_device(self.train_batches[0], hardware.device)
        with hardware.autocast(), record_backends() as used:
            try:
                self(batch)
            except ValueError as error:
                set_backend(self.model, AUTO)
                self(batch)  # If this fails too, the backend was not the cause.
                raise InputError(str(error)) from error
        return {op: "+".join(sorted(names)) for op, names in sorted(used.items())}

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Any) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        config = self.config.optimizer
        groups = param_groups(self.model, config.weight_decay)
        optimizer = torch.optim.AdamW(groups, config.lr, (config.betas[0], config.betas[1]))
        steps = self.config.trainer.max_steps
        scheduler = LambdaLR(optimizer, lambda step: lr_factor(step, steps, config))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format=CHECKPOINT_FORMAT, format_version=CHECKPOINT_VERSION)


def _escaped(text: str) -> str:
    return text.replace("${", r"\${")


def lr_factor(step: int, steps: int, config: schema.Optimizer) -> float:
    """The share of the peak rate at `step`, counted from 0: linear warm-up, then cosine decay."""
    warmup = round(config.warmup_fraction * steps)
    if step < warmup:
        return (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / max(steps - warmup, 1))) / 2
    return config.final_lr_fraction + (1 - config.final_lr_fraction) * cosine
