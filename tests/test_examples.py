"""The scripts in examples/ run, and do what they say."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import hyenakit
from hyenakit.cli import main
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


def test_truncated_backpropagation_learns_to_read_its_state():
    names = run("truncated_backprop.py")
    model, delay = names["model"], names["DELAY"]
    ids = torch.randint(names["VOCABULARY"], (64, 2 * delay), device=DEVICE)
    _, state = model.advance(ids[:, :delay], model.init_state(64))
    logits, _ = model.advance(ids[:, delay:], state)
    assert (logits.argmax(-1) == ids[:, :delay]).double().mean() > 0.9


def test_a_stack_learns_to_take_out_most_of_the_noise():
    names = run("continuous_signal.py")
    noisy, clean = names["waves"](64, DEVICE)
    # Without mixing along the length, the best that one can do is about 0.6 of it.
    assert (names["model"](noisy) - clean).square().mean() < 0.3 * names["NOISE"] ** 2


@pytest.mark.usefixtures("own_kinds")
def test_the_new_filter_keeps_the_contract(capsys):
    run("own_filter.py")
    assert capsys.readouterr().out == "passed: shape causality padding packing streaming state\n"


def test_the_new_filter_is_trained_saved_and_scored(own_kinds, tmp_path, monkeypatch, capsys):
    """By the commands in its docstring, on a short text and for a few steps."""
    (tmp_path / "examples").mkdir()
    monkeypatch.chdir(tmp_path / "examples")
    script = Path(shutil.copy(ROOT / "examples/own_filter.py", ".")).read_text()
    Path("../README.md").write_text("abcd" * 400)
    Path("../CONTRIBUTING.md").write_text(text := "cdab" * 20)
    lines = script.split('"""')[1].replace("\\\n", "").splitlines()
    train, score = (shlex.split(line)[1:] for line in lines if line.startswith("hyenakit"))
    assert main([*train, "trainer.max_steps=20", "data.length=16", "optimizer.lr=0.02"]) == 0

    del sys.modules["own_filter"], own_kinds["DampedWaves"]  # As in a new process.
    assert main([score[0], *score[3:]]) == 2
    assert (
        "'DampedWaves', which is not a registered layer; pass --import" in capsys.readouterr().err
    )
    assert main(score) == 0
    got = float(capsys.readouterr().out.split()[-1])
    model, ids = hyenakit.load("runs/waves/model").double(), torch.tensor(list(text.encode()))
    assert model.backbone.blocks[1].mixer.filter.shortest == 3
    want = model(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum().item()
    assert got == pytest.approx(want, abs=0.05 if DEVICE == "cuda" else 1e-4)
    assert got / len(text) > -1  # Bytes at random would give -5.5.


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
