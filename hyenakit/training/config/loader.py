"""Hydra's composition of our files, apart from that of any app that we run in.

`hydra.compose` needs the one GlobalHydra, which the user's `@hydra.main` holds, and `initialize`
changes that app's version base. So this makes the loader that they would make.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields
from difflib import get_close_matches
from importlib.resources import files

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from hyenakit.data.files import local_path
from hyenakit.errors import InputError
from hyenakit.training.config.idle import warn_of_hydras_keys
from hyenakit.training.config.schema import Model, key_names

CONFIGS = "hyenakit.configs"
ConfigStore.instance().store(
    "hyenakit_model_defaults",
    {key.name: key.default for key in fields(Model) if key.default is not MISSING},
    package="model",
)
_LIST_KEYS = (
    "model.pattern",
    "model.ffn_pattern",
    "data.header",
    "data.label_columns",
    "optimizer.betas",
)
_LOCK = threading.RLock()  # Hydra's parsers and its search for plugins are not thread-safe.


def options(group: str) -> list[str]:
    """The names that a config group, such as `model`, offers."""
    names = (file.name for file in (files(CONFIGS) / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


@contextmanager
def config_loader(config_dir: str | None) -> Iterator[ConfigLoader]:
    """Inside, what Hydra or OmegaConf refuses is an `InputError`."""
    with _LOCK, explained():
        search_path = create_config_search_path(f"pkg://{CONFIGS}")
        if config_dir is not None:
            if not (folder := local_path(config_dir).absolute()).is_dir():
                raise InputError(f"the config folder {config_dir} does not exist")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        yield ConfigLoaderImpl(search_path)


@contextmanager
def composed(
    overrides: list[str], config_dir: str | None = None, number: int = 0
) -> Iterator[DictConfig]:
    """The config, unresolved. Inside, `${hydra:...}` is the app's, or else this config's own."""
    with config_loader(config_dir) as loader:
        config = loader.load_configuration("train", overrides, RunMode.RUN)
        config.hydra.job.num, config.hydra.job.id = number, str(number)
        warn_of_hydras_keys(config.hydra.overrides.hydra)
        if HydraConfig.initialized():
            yield config
            return
        setup_globals()
        HydraConfig.instance().set_config(config)
        try:
            yield config
        finally:
            HydraConfig.instance().cfg = None


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        choices = f"; choose from {', '.join(error.options)}" if error.options else ""
        if group.partition("/")[0] == "data":
            choices += ". To train on a file, write data.path=FILE"
        raise InputError(f"unknown {group or 'config'} {name!r}{choices}") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ConfigKeyError | ConfigAttributeError):
                raise _unknown_key(str(cause.full_key)) from error
        raise InputError(_briefly(error)) from error


def _unknown_key(key: str) -> InputError:
    advice = "`hyenakit train --help` lists the keys"
    by_last_part = {name.rpartition(".")[2]: name for name in key_names()}
    if key.startswith(("model.mixers.", "model.ffn.")):
        advice = f"to add a layer or a keyword that the preset lacks, write +{key}"
    elif key in ("callbacks", "logger", "loggers", "trainer.logger"):
        advice = "write trainer.callbacks.NAME._target_=CLASS, or likewise under trainer.loggers"
    elif key == "experiment":
        advice = "an experiment's file must start with the line `# @package _global_`"
    elif close := get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0.75):
        advice = f"did you mean {by_last_part[close[0]]}? {advice}"
    return InputError(f"unknown key '{key}'; {advice}")


def _briefly(error: Exception) -> str:
    """OmegaConf's messages go on to list its internals."""
    subject = getattr(error, "override", None) or getattr(error, "full_key", None)
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
    line = ": ".join(filter(None, (str(x).partition("\n")[0] for x in (error, cause))))
    if isinstance(error, OmegaConfBaseException) and subject in _LIST_KEYS:
        line += "; write a list as [a,b]"
    if "--multirun" in str(error) and "--multirun" not in line:
        line += "; to sweep over it, add -m, or write a list as [a,b]"
    return f"{subject}: {line}" if subject else line
