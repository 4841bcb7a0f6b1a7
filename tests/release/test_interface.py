"""Every public name, keyword, flag and config key of release 0.1.0 still works."""

import inspect
import json
import re
from functools import reduce
from pkgutil import resolve_name

import numpy as np
import pytest

from hyenakit.cli import main
from hyenakit.errors import DivergedError, InputError
from hyenakit.training import compose
from tests.release.recorded import recorded

NAMES, COMMANDS, FLAGS = recorded("names"), recorded("commands"), recorded("flags")


def test_every_name_is_still_exported():
    for module, name in (path.split(":") for path in NAMES):
        assert name.partition(".")[0] in resolve_name(module).__all__
        assert resolve_name(f"{module}:{name}") is not None
    assert issubclass(InputError, ValueError)
    assert issubclass(DivergedError, RuntimeError)


@pytest.mark.parametrize("path", [path for path in NAMES if NAMES[path] is not None])
def test_every_call_still_binds_with_the_same_defaults(path):
    now, then = inspect.signature(resolve_name(path)), NAMES[path]
    named = [parameter for parameter in then if not parameter[1].startswith("VAR_")]
    positional = [name for name, kind, *_ in named if kind.startswith("POSITIONAL")]
    assert list(now.parameters)[: len(positional)] == positional
    now.bind(*positional, **{name: 0 for name, *_ in named if name not in positional})
    unnamed = [name for name, kind, *_ in named if kind == "POSITIONAL_ONLY"]
    by_keyword = {name: default for name, _, *default in named if name not in unnamed}
    now.bind(*unnamed, **by_keyword)
    now.bind(*unnamed, **{name: 0 for name, default in by_keyword.items() if not default})
    kinds = {parameter.kind.name for parameter in now.parameters.values()}
    assert {kind for _, kind, *_ in then if kind.startswith("VAR_")} <= kinds
    for name, _, *default in named:
        if default and name in now.parameters:
            value = now.parameters[name].default
            assert [getattr(value, "__name__", repr(value))] == default, name


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    assert set(FLAGS[command]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def cells(text, number):
    words = re.split(r"[\t\n]", text)
    return [number(word) if re.fullmatch(r"-?[\d.]+", word) else word for word in words]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.usefixtures("workspace")
def test_a_command_gives_the_same_result(command, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # A GPU would use bfloat16.
    then = COMMANDS[command]
    assert main(command.split()) == 0
    want = cells(then["printed"], lambda word: pytest.approx(float(word), rel=1e-4))
    assert cells(capsys.readouterr().out, float) == want
    if "array" in then:
        np.testing.assert_allclose(np.load("out.npy"), then["array"], atol=1e-4)


def test_every_config_key_still_takes_its_value():
    def entry(section, name):
        return section[name] if isinstance(section, dict) else getattr(section, name)

    keys = recorded("keys")
    config = compose([f"{key}={json.dumps(value)}".replace('"', "") for key, value in keys.items()])
    assert {key: reduce(entry, key.split("."), config) for key in keys} == keys


@pytest.mark.parametrize(
    "override", [f"{group}={name}" for group, names in recorded("groups").items() for name in names]
)
def test_every_config_group_still_has_its_options(override):
    config = compose([override])
    assert set(config.model.pattern) <= set(config.model.mixers)
