"""Ending a run before its last step: for lack of progress, or on a signal."""

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer

from hyenakit.training.reporting.losses import Losses, fitting


class Patience(Callback):
    """Stops once `limit` validations in a row have not beaten the best.

    Lightning's EarlyStopping would take its old limit back from the checkpoint of a resumed run.
    """

    def __init__(self, limit: int | None, losses: Losses) -> None:
        self.limit, self.losses = limit, losses

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if self.limit is not None and fitting(trainer):
            losses = list(self.losses.estimates.values())
            trainer.should_stop |= min(losses) in losses[: -self.limit]


class SaveBeforeStopping(Callback):
    """Puts off SIGTERM and Ctrl-C until every process is between two batches, and saves.

    Lightning restores the earlier handlers when its loop ends.
    """

    def __init__(self, save: Callable[[Trainer], None]) -> None:
        self.save, self.received = save, 0
        self._hosts: Any = None

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.world_size > 1 and self._hosts is None:
            self._hosts = dist.new_group(backend="gloo")  # They agree without waiting for a GPU.
            # Lightning has no switch for its own poll, which would wait for the GPU in every step.
            vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None

    def on_train_start(self, *_: Any) -> None:
        self._listen()

    def on_validation_start(self, *_: Any) -> None:
        self._listen()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._stop_if_asked(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._stop_if_asked(trainer)

    def _listen(self) -> None:
        """Replace Lightning's handler, which starts a collective that no other process joins."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note)

    def _note(self, number: int, _: Any) -> None:
        if number == self.received == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise SystemExit(128 + number)
        self.received = number

    def _stop_if_asked(self, trainer: Trainer) -> None:
        anyone = torch.tensor(self.received)
        if self._hosts is not None:
            dist.all_reduce(anyone, dist.ReduceOp.MAX, self._hosts)
        if number := int(anyone):
            self.save(trainer)
            if trainer.is_global_zero:
                saved = f"stopped and saved at step {trainer.global_step}"
                print(f"{saved}; the same command and output resume it", file=sys.stderr)
            raise SystemExit(128 + number)
