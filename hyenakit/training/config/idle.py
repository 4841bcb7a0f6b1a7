"""Keys that were typed, and that the run will not read. They are often a sign of a slip."""

import warnings
from collections.abc import Iterable

from hyenakit.training.config.schema import Config

FOR_LABELS = ("data.sequence_column", "data.label_column", "data.header", "data.fold")


def warn_of_hydras_keys(overrides: list[str]) -> None:
    for override in overrides:
        if not override.lstrip("+").startswith(("hydra.searchpath", "hydra.job.config.")):
            warnings.warn(
                f"{override} has no effect. A run's folder is `output`; for Hydra's launchers and "
                "sweepers, call train from a @hydra.main of your own",
                stacklevel=1,
            )


def warn_of_idle_keys(config: Config, typed: Iterable[str]) -> None:
    for key in typed:
        if reason := _why_idle(config, key):
            warnings.warn(f"{key} has no effect: {reason}", stacklevel=1)


def _why_idle(config: Config, key: str) -> str | None:
    labelled = config.task in ("classify", "regress")
    if key in FOR_LABELS and not labelled:
        return f"it is for task=classify and task=regress, and this is task={config.task}"
    if key == "data.text_column" and labelled:
        return f"task={config.task} reads data.sequence_column"
    if key.startswith("model.mixers.") and config.init_from is None:
        name, used = key.split(".")[2], config.model.pattern[: config.model.depth]
        if name not in used:
            return f"at model.depth={config.model.depth}, the mixers are {', '.join(used)}"
    return None
