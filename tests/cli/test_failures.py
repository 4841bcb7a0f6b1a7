"""What is not a bug ends a command with one message, and leaves no mess."""

import math
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from hyenakit.cli import main
from hyenakit.inference import chunks
from tests.models.builders import small_model
from tests.support import ROOT
from tests.training.test_run import ONE_BLOCK
from tests.training.tiny import TINY

TRAIN = ["train", *TINY, *ONE_BLOCK]
COMMANDS = ["score model a.fa", "embed model a.fa -o a.npy", "generate model --prompt A -n 2"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture(autouse=True)
def _files(workspace):
    small_model(["se"]).save("model")
    Path("a.fa").write_text(">a\nACGT\n" * 200)


@pytest.fixture
def _no_gpu(monkeypatch):
    """Its compilers write files too."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def everything():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def errors(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "hyenakit: read" not in line]


@pytest.mark.parametrize(
    "override",
    [f"data.batch_size={10**15}", f"data.batch_size={2 * 10**18}", f"model.d_model={2**48}"],
)
def test_a_run_that_is_too_large_names_the_keys_to_lower(override, capsys):
    assert main([*TRAIN, override]) == 1
    [message] = errors(capsys)
    assert message.startswith("hyenakit: error: out of memory")
    assert override.partition("=")[0] in message


@pytest.mark.gpu
def test_a_batch_that_is_too_large_for_the_gpu_names_the_keys_to_lower(capsys):
    Path("text.txt").write_text("a" * 5000)
    sizes = ["model.d_model=4096", "model.mixers.attention.heads=32", "data.length=4096"]
    assert main([*TRAIN, *sizes, "data.batch_size=8192"]) == 1  # 512 GiB of embeddings.
    assert "trainer.micro_batch_size" in errors(capsys)[-1]


@pytest.mark.parametrize(
    ("line", "flag"), [*zip(COMMANDS, ["--window", "--window", "-n"], strict=True)]
)
def test_a_command_that_runs_out_of_memory_names_its_flag(line, flag, monkeypatch, capsys):
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda _, ids: ids.new_empty(2**55))
    before = everything()
    assert main(line.split()) == 1
    [message] = errors(capsys)
    assert ("out of memory" in message, flag in message, everything()) == (True, True, before)


@contextmanager
def files_of_at_most(size):
    """Writes past the limit fail in the system, as they do on a full disk."""
    import resource

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@posix
@pytest.mark.usefixtures("_no_gpu")
@pytest.mark.parametrize("writing", ["the checkpoint", "the model", "the logs too"])
def test_a_full_disk_stops_a_run_with_one_message_and_it_resumes(writing, capsys):
    assert main(TRAIN) == 0
    kept = {p: x for p, x in everything().items() if p.suffix in (".ckpt", ".safetensors")}
    more = ["trainer.max_steps=14", "trainer.log_every_n_steps=1"]
    if writing == "the model":
        Path("out/metrics.json").unlink()
        more = []
    with files_of_at_most(1000 if writing == "the logs too" else 20_000):
        assert main([*TRAIN, *more]) == 1
    *warnings, message = errors(capsys)
    assert all("warning: cannot log" in line for line in warnings)
    assert bool(warnings) == (writing == "the logs too")
    assert message.startswith("hyenakit: error: cannot write")
    assert kept.items() <= everything().items()
    assert not list(Path().rglob("*.partial"))
    assert main([*TRAIN, *more]) == 0


@posix
@pytest.mark.usefixtures("_no_gpu")
@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_full_disk_leaves_no_embeddings(name, capsys):
    before = everything()
    with files_of_at_most(10_000):
        assert main(["embed", "model", "a.fa", "-o", name, "--pool=none"]) == 2
    assert errors(capsys) == [f"hyenakit: error: cannot write to {name}: File too large"]
    assert everything() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_results_is_an_error(monkeypatch, capsys):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["score", "model", "a.fa"]) == 1
    assert "No space left on device" in errors(capsys)[0]


@posix
def test_sigterm_during_embed_leaves_nothing_to_block_the_rerun(monkeypatch):
    before, arguments = everything(), COMMANDS[1].split()

    def terminate(*_):
        assert not Path("a.npy").exists()  # Nor would SIGKILL leave it.
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(chunks, "whole", terminate)
        with pytest.raises(SystemExit, match="143"):
            main(arguments)
    assert (everything(), main(arguments)) == (before, 0)


@posix
@pytest.mark.parametrize("module", ["torch", "lightning"])
def test_ctrl_c_while_importing_gets_one_line(module):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, a: event == "import" and a[0] == "{module}" and signal.raise_signal(signal.SIGINT)
)
runpy.run_module("hyenakit", run_name="__main__")
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
    ended = subprocess.run([sys.executable, "-c", script, *TRAIN], env=env, capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"hyenakit: interrupted\n")


def save_with(value):
    model = small_model(["se"])
    torch.nn.init.constant_(model.backbone.norm.weight, value)
    torch.nn.init.constant_(model.head.weight, 2)
    model.save("model")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("line", [*COMMANDS, " ".join(["train", *TINY, "init_from=model"])])
def test_weights_that_are_not_finite_are_refused(line, value, capsys):
    save_with(value)
    before = everything()
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert (out, everything()) == ("", before)
    assert "model cannot be used: its backbone.norm.weight holds NaN or infinity" in err


@pytest.mark.parametrize("line", COMMANDS)
def test_results_that_are_not_finite_are_an_error(line, capsys):
    save_with(3.3e38)
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert ("nan" in out, "not finite" in err, Path("a.npy").exists()) == (False, True, False)
