"""The scripts in examples/ run, and do what they say."""

import runpy

import pytest
import torch

from hyenakit.ops.runtime.dispatch import OPS
from hyenakit.ops.runtime.usage import record_backends
from tests.layers.mixers import exact
from tests.support import DEVICE, ROOT, relative_error


def run(script):
    return runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


def test_the_plain_loop_learns_to_repeat_a_token():
    names = run("plain_pytorch.py")
    ids, delay = torch.randint(names["VOCABULARY"], (16, 32), device=DEVICE), names["DELAY"]
    right = names["model"](ids).argmax(-1)[:, delay:] == ids[:, :-delay]
    assert right.double().mean() > 0.9


def test_the_foreign_backend_runs_or_refuses(monkeypatch, capsys):
    monkeypatch.setattr(OPS["fir_conv"], "backends", dict(OPS["fir_conv"].backends))
    names = run("own_backend.py")
    assert capsys.readouterr().out.startswith("fir_conv runs on conv1d")
    layer, x = names["layer"], names["x"]
    with record_backends() as used:
        y = layer(x)
    assert used["fir_conv"] == {"conv1d"}
    assert relative_error(y, exact(layer, x)) < 1e-5
    with pytest.raises(ValueError, match="conv1d: refuses: takes no option but the gates"):
        layer.advance(x, layer.init_state(len(x)))
