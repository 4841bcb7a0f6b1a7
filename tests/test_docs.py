"""The Python examples of each page run, in order, and do what the page says."""

import re

import pytest
import torch

from hyenakit.ops.dispatch import OPS
from tests.support import ROOT, relative_error


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for op in OPS.values():
        monkeypatch.setattr(op, "backends", dict(op.backends))

    def run(page):
        text, names = (ROOT / page).read_text(encoding="utf-8"), {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
        return names

    return run


def test_readme(run_examples, capsys):
    assert run_examples("README.md")["y"].shape == (4, 256, 1024)
    assert capsys.readouterr().out.startswith("fft_conv runs on reference")


def test_layers(run_examples):
    assert run_examples("docs/layers.md")["y"].shape == (4, 1024, 256)


def test_ops(run_examples):
    names = run_examples("docs/ops.md")
    whole, _ = names["ops"].modal_conv(names["u"], names["log_poles"], names["residues"])
    assert relative_error(torch.cat([names["first"], names["second"]], -1), whole) < 1e-5
    assert names["y"].shape == names["u"].shape


def test_attention(run_examples, capsys):
    assert run_examples("docs/attention.md")["out"].shape == (2, 1, 8, 64)
    assert capsys.readouterr().out.startswith("attention runs on sdpa")


def test_swiglu(run_examples):
    assert run_examples("docs/swiglu.md")["z"].shape == (4, 256, 32)


def test_models(run_examples, capsys):
    names = run_examples("docs/models.md")
    assert capsys.readouterr().out.startswith("def main(")
    assert names["model"](names["ids"]).shape == (1, 9, 256)
