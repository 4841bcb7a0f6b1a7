"""A run's logs, which a resumed run continues."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from hyenakit.atomic import replacing

COLUMNS = (
    *("step", "train_loss", "lr", "tokens_per_second", "peak_memory_gib"),
    *("val_loss_estimate", "val_loss"),
)


def open_logs(folder: Path, step: int) -> list[Logger]:
    """Loggers that go on from `step`, and forget what an earlier attempt logged after it."""
    folder.mkdir(exist_ok=True)
    (folder / "hparams.yaml").unlink(missing_ok=True)  # Lightning would keep the earlier one.
    events = TensorBoardLogger(folder, "", "", default_hp_metric=False, purge_step=step + 1)
    return [Table(folder / "metrics.csv", step), events]


class Table(Logger):
    """A CSV file. Lightning's own logger deletes the one that it finds."""

    name, version = "table", ""

    def __init__(self, path: Path, step: int) -> None:
        super().__init__()
        self.path = path
        rows = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
        kept = [row for row in rows if row.endswith("\n") and int(row.partition(",")[0]) <= step]
        with replacing(path) as partial:
            partial.write_text("".join([",".join(COLUMNS), "\n", *kept]))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.path.open("a") as file:
            csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow({"step": step, **metrics})

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """TensorBoard's logger writes them."""
