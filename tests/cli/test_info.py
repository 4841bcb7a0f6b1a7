import runpy
import sys

import pytest

import hyenakit
from hyenakit.cli import main
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.dispatch import OPS


def test_info_gives_versions_and_says_why_a_backend_cannot_run(monkeypatch, capsys):
    backends = OPS["fft_conv"].backends
    monkeypatch.setitem(backends, "triton", backends["reference"])
    monkeypatch.setattr(triton_support, "INSTALLED", False)
    assert main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"hyenakit {hyenakit.__version__}" in lines
    assert "fft_conv triton unavailable: Triton is not installed" in lines
    assert all(f"{op} reference available" in lines for op in OPS)


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hyenakit", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("hyenakit", run_name="__main__")
    assert capsys.readouterr().out == f"hyenakit {hyenakit.__version__}\n"
