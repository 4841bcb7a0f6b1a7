"""Command-line overrides, or a config of the user's own app, to a typed config."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields
from functools import reduce
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyenakit.data.files import local_path
from hyenakit.errors import InputError
from hyenakit.training.config import loader
from hyenakit.training.config.idle import warn_of_idle_keys
from hyenakit.training.config.schema import Config, escaped, flattened

# Hydra's grammar rejects or rewrites ordinary names, so these values never pass through it.
PATH_KEYS = (
    "data.path",
    "data.val_path",
    "data.test_path",
    "data.regions",
    "data.tokenizer",
    "init_from",
    "output",
)
NULLABLE_KEYS = (*PATH_KEYS, "data.end_token", "data.split_column")
COLUMN_KEYS = ("data.sequence_column", "data.label_column", "data.text_column")
VERBATIM_KEYS = NULLABLE_KEYS + COLUMN_KEYS

OPEN_SECTIONS = ("trainer.callbacks.", "trainer.loggers.")  # Their entries need no leading +.
GROUPS = ("model", "size", "data", "optimizer", "trainer", "experiment")
CHOSEN_KEYS = {"model": "pattern", "optimizer": "name", "trainer": "strategy"}  # By their group.


def compose(overrides: Sequence[str] = (), *, config_dir: str | None = None) -> Config:
    """The default config with Hydra overrides, such as `model=h3` or `data.length=2048`.

    `config_dir` is a folder with more options for the groups, such as `experiment/NAME.yaml`.
    This leaves Hydra's global state alone, so it may be called in any app or thread.
    """
    return compose_job(overrides, config_dir, number=0)


def compose_job(overrides: Sequence[str], config_dir: str | None, number: int) -> Config:
    """`number` is the job's place in a sweep, for `${hydra.job.num}`."""
    verbatim, for_hydra = separated(overrides)
    with loader.composed(_over_experiment(for_hydra, config_dir), config_dir, number) as composed:
        paths = _set_verbatim(composed, verbatim)
        config = _typed(composed)
    for key, text in paths.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, text)
    typed = [override.partition("=")[0].lstrip("+~") for override in for_hydra]
    warn_of_idle_keys(config, [*verbatim, *typed])
    return _remembering_presets(config, ["model.pattern" if k == "model" else k for k in typed])


def completed(given: Mapping[str, Any]) -> Config:
    """The default config, with the keys of `given`. A group's key may name an option instead."""
    if not isinstance(given, Mapping):
        raise InputError(
            "config must come from compose(overrides), or be a DictConfig or a dict; "
            f"got a {type(given).__name__}"
        )
    ours = {declared.name for declared in fields(Config)} | set(GROUPS)
    if others := [str(key) for key in given if key not in ours | {"hydra"}]:
        warnings.warn(f"these keys do not affect the run: {', '.join(others)}", stacklevel=3)
    with loader.explained():
        source = given if isinstance(given, DictConfig) else OmegaConf.create(dict(given))
        values = {str(key): _plain(source[key]) for key in source if key in ours - {"presets"}}
    choices = {key: values.pop(key) for key in GROUPS if not isinstance(values.get(key, {}), dict)}
    model = values.pop("model", {})
    overrides = [f"{group}={option}" for group, option in choices.items() if option is not None]
    with loader.composed(_over_experiment(overrides)) as composed:
        OmegaConf.set_struct(composed, False)
        composed.merge_with(escaped(values))
        presets = dict(flattened("model", _plain(composed.model)))
        composed.merge_with({"model": escaped(model)})
        config = _typed(composed)
    keys = dict(flattened("model", model))
    if keys.keys() >= presets.keys():  # It was composed from our files, and has all their keys.
        keys = {key: x for key, x in keys.items() if key not in presets or presets[key] != x}
    return _remembering_presets(config, [*keys, *["model.pattern"] * ("model" in choices)])


def separated(overrides: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The values that bypass Hydra's grammar, and the other overrides."""
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of key=value, got the string {overrides!r}")
    verbatim, for_hydra = {}, []
    for override in overrides:
        key, equals, value = override.partition("=")
        if not (key and equals) and not key.startswith("~"):
            raise InputError(f"expected key=value, such as data.path=FILE, got {override!r}")
        if key.lstrip("+") in VERBATIM_KEYS:
            verbatim[key.lstrip("+")] = value
        else:
            for_hydra.append("++" * key.startswith(OPEN_SECTIONS) + override)
    return verbatim, for_hydra


def _over_experiment(overrides: list[str], config_dir: str | None = None) -> list[str]:
    """Hydra merges an experiment last, so its pattern would undo a typed `model=h3`."""
    typed = {override.partition("=")[0].lstrip("+"): override for override in overrides}
    if "experiment" not in typed or not (groups := [x for x in CHOSEN_KEYS if x in typed]):
        return overrides
    others = [x for key, x in typed.items() if key in groups or key == "hydra.searchpath"]
    with loader.composed(others, config_dir) as alone:
        keys = (f"{group}.{CHOSEN_KEYS[group]}" for group in groups)
        values = {key: _plain(OmegaConf.select(alone, key)) for key in keys}
    return [*(f"{key}={json.dumps(x)}" for key, x in values.items() if x is not None), *overrides]


def _set_verbatim(composed: DictConfig, verbatim: dict[str, str]) -> dict[str, str | None]:
    """Give other keys these values to refer to, and return them with the paths interpolated."""
    values = {k: None if x == "null" and k in NULLABLE_KEYS else x for k, x in verbatim.items()}

    def put(key: str) -> None:  # To OmegaConf, ??? is a value that is still missing.
        OmegaConf.update(composed, key, escaped("" if values[key] == "???" else values[key]))

    for key in values:
        put(key)
    for key in (key for key in PATH_KEYS if "${" in verbatim.get(key, "")):
        # A file may have any name, and one that is not found is reported as it was typed.
        if key == "output" or not os.path.exists(local_path(verbatim[key])):  # noqa: PTH110
            with suppress(*[OmegaConfBaseException] * (key != "output")):
                OmegaConf.update(composed, key, verbatim[key])
                value = OmegaConf.select(composed, key, throw_on_missing=True)
                values[key] = None if value is None else str(value)
            put(key)
    return values


def _typed(composed: DictConfig) -> Config:
    values = {key: _plain(composed[key]) for key in composed if key != "hydra"}
    merged = OmegaConf.merge(OmegaConf.structured(Config), escaped(values))
    return cast(Config, OmegaConf.to_object(merged))


def _plain(value: Any) -> Any:
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)


def _remembering_presets(config: Config, chosen: list[str]) -> Config:
    """`chosen` has the keys and sections that the user set."""
    prefixes = tuple(f"{key}." for key in chosen)
    keys = flattened("model", vars(config.model))
    config.presets = deepcopy({k: x for k, x in keys if not f"{k}.".startswith(prefixes)})
    return config
