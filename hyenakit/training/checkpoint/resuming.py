"""Whether a command continues the run that a checkpoint came from."""

from dataclasses import MISSING, replace
from typing import Any

from hyenakit.data.files import local_path
from hyenakit.data.formats import AUTO
from hyenakit.data.formats.first_release import AS_RELEASED
from hyenakit.errors import InputError
from hyenakit.training.checkpoint.file import Checkpoint, read_checkpoint
from hyenakit.training.checkpoint.output import Output
from hyenakit.training.checkpoint.start import Start, has_moved, is_gone
from hyenakit.training.config import schema
from hyenakit.training.tasks import Task

# Files may move, as they do between the scratch folders of two jobs. Their contents are compared.
PLACES = (
    "data.path",
    "data.val_path",
    "data.test_path",
    "data.regions",
    "data.tokenizer",
    "output",
)
FREE_TO_CHANGE = ("optimizer.", "trainer.", "backend")


def peek(config: schema.Config) -> Checkpoint | None:
    """Any checkpoint in `output`, for a quick look at all but its tensors."""
    path = None if config.output is None else Output(local_path(config.output)).last
    if path is None or is_gone(str(path)):
        return None
    return read_checkpoint(path, check_tensors=False)


def as_begun(config: schema.Config, saved: Checkpoint | None) -> schema.Config:
    """If release 0.1.0 began the run, the config with the meaning that it had then."""
    if saved is None or saved.settings.get("data.format", AS_RELEASED) != AS_RELEASED:
        return config
    if config.init_from is not None:  # It ignored every model key that it had.
        keys = schema.flattened("model", vars(config.model))
        ignored = {name: value for name, value in keys if name != "model.dropout"}
        config = replace(config, presets=config.presets | ignored)
    if config.data.format == AUTO:
        config = replace(config, data=replace(config.data, format=AS_RELEASED))
    return config


def settings(config: schema.Config, start: Start) -> dict[str, Any]:
    """Each dotted key that bears on the run, and its value."""
    unused = set(config.model.mixers) - set(config.model.pattern)
    idle = tuple(f"model.mixers.{name}." for name in unused)
    values = {
        name: value
        for section, contents, _ in schema.leaves(config)
        for name, value in schema.flattened(section, contents)
        if name not in PLACES and not name.startswith(idle if start.model is None else "model.")
    }
    if start.record is None:
        return values
    if config.init_from is None:  # The caller's model has only itself to say what it is.
        values |= schema.flattened("model", start.record["config"] | {"tokenizer": None})
    chosen = schema.chosen_model_keys(config)
    return values | {name: x for name, x in chosen.items() if name.endswith(".dropout")}


def check_continues(saved: Checkpoint, now: dict[str, Any], task: Task, start: Start) -> list[str]:
    """Refuse another model or other data, and describe the allowed changes to the settings."""
    later = {name: key.default for name, _, key in schema.leaves(task.config) if name in now}
    before = {name: value for name, value in later.items() if value is not MISSING} | saved.settings
    if saved.settings.get("data.format", AS_RELEASED) == AS_RELEASED:
        before["data.format"] = now["data.format"]  # Any that gives the same tokens will do.
    if has_moved(saved, start):
        before["init_from"] = now["init_from"]
    # Another pattern has other mixers, whose keys would bury the cause.
    implied = () if before.get("model.pattern") == now.get("model.pattern") else ("model.mixers.",)
    changes = [
        f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key) and not key.startswith(implied)
    ]
    steps = task.config.trainer.max_steps
    obstacles = [change for change in changes if not _is_free(change)]
    obstacles = obstacles or _other_contents(saved, task)
    if saved.step > steps:
        obstacles.append(f"it has taken {saved.step} steps, past trainer.max_steps={steps}")
    if saved.step == steps:  # Its result would pass for that of the new settings.
        idle = [change for change in changes if change.startswith("optimizer.")]
        obstacles += [f"{change}, with no step left unless you raise max_steps" for change in idle]
    if obstacles:
        raise InputError(
            f"cannot resume the run in {task.config.output}: {'; '.join(obstacles)}. "
            "Repeat its command, or choose another output"
        )
    return changes


def _is_free(change: str) -> bool:
    """One optimizer's state means nothing to another."""
    return change.startswith(FREE_TO_CHANGE) and not change.startswith("optimizer.name ")


def _other_contents(saved: Checkpoint, task: Task) -> list[str]:
    first = "data.path with data.regions" if task.config.data.regions else "data.path"
    sources = [first, "data.val_path" if task.config.data.val_path else first]
    splits = zip(("train", "validate"), sources, saved.checksums, task.checksums, strict=False)
    differences = [
        f"{source} gives other data to {use} on" for use, source, old, new in splits if old != new
    ]
    before, now = (
        {(name, tuple(tensor.shape)) for name, tensor in state.items()}
        for state in (saved.model, task.model.state_dict())
    )
    if before != now:
        name, _ = min(before ^ now)
        differences.append(f"the model's {name} has another shape (is data.tokenizer the same?)")
    return differences
