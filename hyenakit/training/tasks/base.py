"""What a run learns: a model, its batches and a loss."""

from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from hyenakit.data.batches import Batches
from hyenakit.errors import InputError
from hyenakit.layers import set_backend
from hyenakit.models.model import Model
from hyenakit.ops.runtime.dispatch import AUTO, record_backends
from hyenakit.training import schema
from hyenakit.training.hardware import Hardware


class Task(nn.Module):
    """A subclass is built from the config alone, and refuses there whatever it cannot train on.

    `unit` is that of its loss, and `fixed_shapes` says that all its training batches have one
    shape. A batch is a named tuple of tensors with a row for each sequence; it has `inputs` and
    `target_count()`. `checksums` has one for each split that is read from files.
    """

    unit: str
    fixed_shapes = True
    train_batches: Batches
    val_batches: Batches

    def __init__(self, model: Model, config: schema.Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.compiled = False
        self.checksums: list[int] = []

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

    def probe_backends(self, batch: Any, hardware: Hardware) -> dict[str, str]:
        """Run one batch as training will, and name the backend that each op ran on."""
        self.model.to(hardware.device)
        batch = move_data_to_device(batch, hardware.device)
        keep_no_activations = saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
        with hardware.autocast(), keep_no_activations, record_backends() as used:
            try:
                self.loss(batch)
            except ValueError as error:
                set_backend(self.model, AUTO)
                self.loss(batch)  # If this fails too, the backend was not the cause.
                raise InputError(str(error)) from error
        self.model.cpu()  # A model that is to be sharded must not stay whole on the GPU.
        return {op: "+".join(sorted(names)) for op, names in sorted(used.items())}
