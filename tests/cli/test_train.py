import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hyenakit
from hyenakit.cli import main
from hyenakit.ops.runtime.compiler import NOTICE
from hyenakit.ops.runtime.dispatch import OPS, Backend
from tests.support import ROOT
from tests.training.tiny import TEXT, TINY

OWN_MIXER = ["model.pattern=[own]", "model.depth=1"]


class BreaksWhenBuilt(torch.nn.Module):
    def __init__(self, d_model):
        raise ValueError("a real bug")


class BreaksWhenRun(torch.nn.Identity):
    def forward(self, x):
        raise ValueError("a real bug")


def test_the_script_trains_on_the_default_corpus_with_tidy_output():
    overrides = ["trainer.max_steps=1", "model.depth=1", "data.length=8", "data.val_fraction=1e-5"]
    result = subprocess.run(
        [sys.executable, ROOT / "train.py", *overrides],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.removeprefix(f"{NOTICE}\n")) == (0, "")
    assert result.stdout.startswith("model ")
    assert "Python's standard library" in result.stdout
    assert hyenakit.load(result.stdout.split()[-1]).backbone.depth == 1


def test_odd_paths_and_a_folder_with_binary_files_train(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = Path("my données (1), a=b ${x} ${z")
    folder.mkdir()
    (folder / "a.txt").write_bytes(TEXT)
    (folder / "b.png").write_bytes(b"\x89PNG\0")
    output = "[out] ${y} 2024"
    paths = [f"data.path=~/{folder}", r"output=~/[out] \${y} 2024"]
    assert main(["train", *TINY, "model.depth=1", *paths]) == 0
    assert f"{tmp_path / folder / 'b.png'}: a binary file" in capsys.readouterr().out
    names = {path.name for path in Path(output).iterdir()}
    assert names == {"checkpoints", "logs", "model", "metrics.json"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=absent.txt", "absent.txt does not exist"),
        ("data.path=~absent.txt", "~absent.txt does not exist"),
        ("data.path=", "data.path must be a path"),
        ("data.val_path=empty.txt", "empty.txt is empty"),
        ("data.length=445", "text.txt is too short: it gives 445 tokens"),
        ("data.val_fraction=0.001", "no sequence of 2 tokens to validate on"),
        ("data.tokenizer=absent (1).json", "absent (1).json does not exist"),
        ("data.tokenizer=text.txt", "text.txt is truncated or is not a tokenizer.json"),
        ("data.tokenizer=.", "Is a directory"),
        ("text.txt", "expected key=value"),
        ("data.lenght=8", "unknown key 'data.lenght'; did you mean data.length?"),
        ("lr=0.1", "unknown key 'lr'; did you mean optimizer.lr?"),
        ("trainer.depth=1", "did you mean model.depth?"),
        ("+trainer.epochs=8", "unknown key 'trainer.epochs'; `hyenakit train --help`"),
        ("data=books/a.txt", "write data.path=FILE"),
        ("model=mamba", "unknown model 'mamba'; choose from h3, hybrid"),
        ("model=3", "must be a string"),
        ("experiment=moby", "unknown experiment 'moby'"),
        ("model.pattern=[h3,mamba]", "unknown mixer 'mamba'"),
        ("model.pattern=h3", "write a list as [a,b]"),
        ("model.mixers.h3.modes=2", "write +model.mixers.h3.modes"),
        ("data.path=out", "output must not be data.path itself"),
        ("model.pattern=[h3", "model.pattern=[h3"),
        ("backend=cufft", "unknown backend 'cufft'"),
        ("backend={conv:reference}", "unknown op 'conv'"),
        ("backend=absent_hardware", "absent_hardware: refuses: needs a TPU"),
        ("data.length=long", "data.length: Value 'long'"),
        ("data.batch_size=0", "data.batch_size must be 1 or more, got 0"),
        ("optimizer.lr=nan", "optimizer.lr must be above 0"),
        ("optimizer.betas=[0.9]", "optimizer.betas must be two numbers"),
        ("seed=-1", "seed must be from 0"),
        ("trainer.precision=fp8", "trainer.precision must be one of auto"),
        ("trainer.compile=always", "trainer.compile must be auto, true or false"),
        ("trainer.micro_batch_size=0", "trainer.micro_batch_size must be 1 or more, or null"),
        ("size=7b", "unknown size '7b'; choose from 1.3b, 125m, 355m"),
        ("trainer=ddp", "torchrun --nproc-per-node=N -m hyenakit train"),
        ("model.d_model=18", "model.mixers.attention: heads must divide d_model=18"),
        ("model.mixers.h3.d_state=big", "model.mixers.h3: d_state must be an integer"),
        ("+model.mixers.h3.modes=2", "unexpected keyword argument 'modes'"),
        ("model.ffn._target_=hyenakit.layers.MoE", "model.ffn._target_"),
        ("+model.mixers.own.size=1", "model.mixers.own needs a _target_"),
        ("model.mixers.hyena.max_length=8", "data.length=16 is past a mixer's max_length=8"),
        ("+model.mixers.hyena.causal=false", "model.mixers.hyena must be causal"),
        ("model.ffn._target_=math.pi", "Expected a callable"),
        ("output=out${sede}", "output: Interpolation key 'sede' not found"),
        ("optimizer.schedule=linear", "optimizer.schedule must be one of cosine, wsd, constant"),
        ("seed=1,2", "Ambiguous value for argument 'seed=1,2'; to sweep over it, add -m"),
        ("--config-dir=absent", "the config folder absent does not exist"),
        ("trainer.callbacks.a.patience=1", "trainer.callbacks.a needs a _target_"),
        ("trainer.callbacks.a._target_=mine.Mine", "pass --import mine"),
        ("trainer.callbacks.a._target_=EarlyStopping", "required positional argument: 'monitor'"),
        ("trainer.loggers.a._target_=dict", "trainer.loggers.a._target_: Error loading"),
        ("trainer.loggers.a._target_=builtins.dict", "instance of lightning.pytorch's Logger"),
        ("output=out::2", "output cannot contain '::'"),
        ("output=empty.txt", "cannot write to empty.txt"),
    ],
)
def test_bad_input_gets_a_short_error_and_no_folder(overrides, message, monkeypatch, capsys):
    refusing = Backend(run=None, refuses=lambda *args, **kwargs: "needs a TPU")
    monkeypatch.setitem(OPS["swiglu"].backends, "absent_hardware", refusing)
    Path("empty.txt").touch()
    assert main(["train", *TINY, overrides]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert len(err) < 400
    assert not out
    assert not Path("out").exists()


def test_a_key_typed_as_a_flag_is_shown_its_form(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--data.path", "text.txt"])
    assert "set a key as in data.path=FILE" in capsys.readouterr().err


def test_an_experiment_asks_for_the_file_it_needs(capsys):
    assert main(["train", "experiment=shakespeare", "trainer.max_steps=1"]) == 2
    assert "tinyshakespeare.txt does not exist" in capsys.readouterr().err


def test_asking_for_a_gpu_where_there_is_none(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["train", *TINY, "trainer.accelerator=cuda"]) == 2
    assert "finds no GPU" in capsys.readouterr().err


def test_an_earlier_run_is_not_overwritten(capsys):
    Path("out").mkdir()
    Path("out/metrics.json").write_text("{}")
    assert main(["train", *TINY]) == 2
    assert "out already holds a run" in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["{}"]


def test_divergence_is_a_failure(capsys):
    assert main(["train", *TINY, "model.depth=1", "optimizer.lr=1e30"]) == 1
    assert "training diverged" in capsys.readouterr().err


@pytest.mark.parametrize("mixer", ["BreaksWhenBuilt", "BreaksWhenRun"])
def test_a_real_bug_keeps_its_traceback(mixer):
    with pytest.raises(ValueError, match="a real bug"):
        main(["train", *TINY, *OWN_MIXER, f"+model.mixers.own._target_={__name__}.{mixer}"])


def test_help_lists_presets_experiments_and_keys(capsys):
    assert main(["train", "--help"]) == 0
    out = capsys.readouterr().out
    for part in ["h3|hybrid|hyena|striped|transformer", "shakespeare", "data.path=null", "seed=0"]:
        assert part in out
