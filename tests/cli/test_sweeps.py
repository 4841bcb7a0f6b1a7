"""`hyenakit train` with Hydra's flags."""

import json
from pathlib import Path

import pytest
import yaml

from hyenakit.cli import main
from hyenakit.errors import InputError
from hyenakit.training import compose
from hyenakit.training.config.sweeps import sweep
from tests.training.test_run import ONE_BLOCK
from tests.training.tiny import TINY


def test_a_sweep_goes_on_past_a_diverged_run_and_lists_the_results(capsys):
    assert main(["train", *TINY, "-m", *ONE_BLOCK, "optimizer.lr=1e30,0.01"]) == 1
    out, err = capsys.readouterr()
    loss = json.loads(Path("out/optimizer.lr=0.01/metrics.json").read_text())["val_loss"]
    diverged, finished = out.splitlines()[-2:]
    assert "failed: training diverged" in diverged
    assert finished.split() == ["optimizer.lr=0.01", "val_loss", f"{loss:.4f}"]
    assert "1 of the 2 runs failed" in err


def test_a_sweep_lists_accuracies(capsys):
    small = ["experiment=induction_head", "data.examples=32", "trainer.max_steps=1", "output=out"]
    assert main(["train", "-m", *small, "seed=0,1"]) == 0
    accuracy = json.loads(Path("out/seed=1/metrics.json").read_text())["val_accuracy"]
    assert capsys.readouterr().out.endswith(f", val_accuracy {accuracy:.4f}\n")


@pytest.mark.parametrize(
    ("overrides", "outputs"),
    [
        ("seed=range(2) output=s${seed}", "s0 s1"),
        ("seed=5,6 output=${hydra.job.num}-${hydra.job.override_dirname}", "0-seed=5 1-seed=6"),
        ("model=glob(hy*) output=o", "o/model=hybrid o/model=hyena"),
        ("data.path=01,../é output=o,p", "o,p/data.path=01 o,p/data.path=..%2Fé"),
        ("seed=1,2 seed=3 model.pattern=[h3,s4d] output=o", "o"),
    ],
)
def test_each_run_of_a_sweep_has_its_own_output(overrides, outputs):
    jobs = sweep(overrides.split())
    assert [Path(job.config.output) for job in jobs] == list(map(Path, outputs.split()))


def test_a_sweep_takes_every_combination_into_one_new_folder():
    configs = [job.config for job in sweep(["seed=0,1", "optimizer=adamw,muon"])]
    want = [(seed, name) for seed in (0, 1) for name in ("adamw", "muon")]
    assert [(config.seed, config.optimizer.name) for config in configs] == want
    (parent,) = {Path(config.output).parent for config in configs}
    assert parent.parent == Path("runs")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=0,-1", "seed must be from 0"),
        ("optimizer.lr=interval(0,1)", "needs a list of values"),
        ("seed=range(1000000000)", "from 1 to 1,000 runs"),
        ("seed=0,1 trainer=ddp", "a sweep runs in one process"),
    ],
)
def test_a_sweep_is_checked_before_it_starts(overrides, message):
    with pytest.raises(InputError, match=message):
        sweep(overrides.split())


def test_the_printed_config_is_an_experiment_that_gives_the_same_config(capsys):
    overrides = ["model=h3", "optimizer=muon", "data.path=${a} (1).txt", "output=s${seed}"]
    assert main(["train", "--cfg", "job", "--resolve", *overrides]) == 0
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(capsys.readouterr().out)
    assert compose(["experiment=mine"], config_dir="conf") == compose(overrides)

    assert main(["train", "experiment=mine", "-cd", "conf", "-c", "job", "-p", "optimizer"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["name"] == "muon"
    assert not Path("s0").exists()


def test_a_key_of_hydras_that_does_nothing_here_says_so():
    with pytest.warns(UserWarning, match="dir=elsewhere has no effect"):
        compose(["hydra.run.dir=elsewhere"])
