"""What a step computes, and how the weights are updated."""

import math
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from hyenakit.data.batches import NO_TARGET, Batch
from hyenakit.layers import param_groups
from hyenakit.models import LanguageModel
from hyenakit.training import schema

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "hyenakit-checkpoint", 1


class NextToken(LightningModule):
    """Mean cross-entropy of each next token, in nats, minimised by AdamW."""

    def __init__(self, model: LanguageModel, config: schema.Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        # Plain data, which loads with weights_only. Loggers parse it with OmegaConf.
        self.save_hyperparameters(apply_to_collection(asdict(config), str, _escaped))

    def loss(self, batch: Batch) -> Tensor:
        logits = self.model(batch.inputs, segments=batch.segments).flatten(0, 1).float()
        total = F.cross_entropy(
            logits, batch.targets.flatten(), ignore_index=NO_TARGET, reduction="sum"
        )
        return total / batch.target_count().clamp(min=1)

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Batch) -> Tensor:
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
