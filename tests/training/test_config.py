"""Hydra's habits: overrides, interpolation, folders of options, and configs made in another app."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from hyenakit.errors import InputError
from hyenakit.training import compose, train
from hyenakit.training.config.composing import completed
from hyenakit.training.config.schema import chosen_model_keys
from tests.training.test_run import ONE_BLOCK, run


@pytest.mark.parametrize(
    "path",
    [
        "~/hg38.fa",
        "données.txt",
        "my genome (1).fa",
        "a=b,c.txt",
        "${x}.txt",
        "2024",
        "???",
        "a\\b",
    ],
)
def test_paths_arrive_as_typed(path):
    keys, output = ["data.path", "++data.val_path", "data.label_column"], path.replace("$", r"\$")
    config = compose([*(f"{key}={path}" for key in keys), f"output={output}"])
    assert {config.data.path, config.data.val_path, config.data.label_column, config.output} == {
        path
    }


def test_every_path_is_interpolated_unless_a_file_has_that_name(monkeypatch):
    monkeypatch.setenv("DATA", "my données")
    Path("${seed}.json").touch()
    config = compose(
        [
            "output=runs/${data.label_column} ${seed}/${hydra:job.num}${now:%%}",
            "init_from=base (${seed})/model",
            "data.path=${oc.env:DATA}/a.txt",
            "data.val_path=${data.path}.val",
            "data.tokenizer=${seed}.json",
            "data.label_column=${y}",
            "trainer.loggers.csv.save_dir=${output}",
            "seed=3",
        ]
    )
    assert config.output == config.trainer.loggers["csv"]["save_dir"] == "runs/${y} 3/0%"
    assert (config.init_from, config.data.tokenizer) == ("base (3)/model", "${seed}.json")
    assert (config.data.path, config.data.val_path) == ("my données/a.txt", "my données/a.txt.val")
    assert not HydraConfig.initialized()


def test_the_command_line_beats_the_experiment_which_beats_the_defaults():
    config = compose(["data.length=48", "experiment=shakespeare", "model=h3", "data.path=a"])
    assert (config.data.length, config.data.batch_size, config.model.pattern) == (48, 12, ["h3"])
    assert config.model.mixers["hyena"]["max_length"] == 48


def test_an_experiment_can_live_in_the_users_folder(tmp_path):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: striped\nmodel:\n  depth: 8\n"
    )
    config = compose(["hydra.searchpath=[file://conf]", "experiment=mine"])
    assert (config.model.depth, config.model.pattern[0]) == (8, "hyena_se")
    assert compose(["experiment=mine"], config_dir="conf") == config


@pytest.fixture
def app(monkeypatch):
    """Runs a function as the user's own @hydra.main, whose config is the given text."""
    monkeypatch.setattr(Singleton, "_instances", dict(Singleton._instances))
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def launch(function, text, *arguments):
        Path("conf").mkdir()
        Path("conf/app.yaml").write_text(text)
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        monkeypatch.setattr(sys, "argv", ["app.py", *arguments, *quiet])
        hydra.main(str(Path("conf").absolute()), "app", version_base="1.2")(function)()

    return launch


def test_compose_leaves_the_app_that_it_runs_in_as_it_was(app):
    seen = []

    def main(config):
        ours = compose([f"seed={config.seed}", "output=${hydra:runtime.output_dir}/run"])
        state = hydra.compose("app").seed, HydraConfig.get().job.num, str(hydra.version.getbase())
        seen.append((ours.seed, Path(ours.output).parts[-3:], *state))

    app(main, "seed: 7", "-m", "seed=1,2", "hydra.sweep.dir=sweep")
    assert seen == [(i + 1, ("sweep", str(i), "run"), 7, i, "1.2") for i in range(2)]


OURS_INCLUDED = """
defaults: [train, _self_]
hydra: {searchpath: [pkg://hyenakit.configs]}
width: 16
model: {d_model: "${width}", depth: 1}
data: {path: text.txt, length: 16, batch_size: 2}
"""
ONLY_SOME_KEYS = """
width: 16
model: {d_model: "${width}", depth: 1, pattern: [attention]}
data: {path: text.txt, length: 16, batch_size: 2}
trainer: {max_steps: 9}
output: null
"""


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(OURS_INCLUDED, ["model=transformer"]), (ONLY_SOME_KEYS, [])],
    ids=["ours-included", "only-some-keys"],
)
def test_train_takes_a_config_of_the_users_app(app, text, arguments):
    def main(config):
        assert set(chosen_model_keys(completed(config))) == {
            f"model.{name}" for name in ("d_model", "depth", "pattern")
        }
        train(config)

    with pytest.warns(UserWarning, match="do not affect the run: width$"):
        app(main, text, *arguments, "trainer.max_steps=2", "output=out")
    assert run(*ONE_BLOCK)["step"] == 2  # It is the same run, or this would be refused.


def test_part_of_a_config_may_name_options_and_refer_to_the_rest():
    whole = OmegaConf.create(
        {"n": 48, "run": {"model": "h3", "optimizer": "muon", "data": {"length": "${n}"}}}
    )
    assert completed(whole.run) == compose(["model=h3", "optimizer=muon", "data.length=48"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data": {"lenght": 8}}, "unknown key 'data.lenght'"),
        ({"seed": "one"}, "seed: Value 'one'"),
        ({"data": {"path": "???"}}, "data.path: Missing mandatory value"),
        (["model=h3"], "config must come from compose"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        train(config)


def test_threads_get_the_results_that_they_would_alone():
    def loss(seed, output):
        noisy = [*ONE_BLOCK, "model.dropout=0.5", "trainer.accelerator=cpu"]
        return run(*noisy, f"seed={seed}", f"output={output}")["val_loss"]

    with ThreadPoolExecutor(3) as threads:
        first, other, again = threads.map(loss, [1, 2, 1], "abc")
    assert first == again == loss(1, "alone") != other


def test_a_typed_choice_beats_the_keys_of_an_experiment():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\n"
        "{model: {pattern: [s4d]}, optimizer: {name: adamw, lr: 0.5}, trainer: {strategy: single}}"
    )
    choices = ["model=h3", "optimizer=muon", "trainer=ddp", "trainer.strategy=fsdp"]
    config = compose([*choices, "experiment=mine"], config_dir="conf")
    assert (config.model.pattern, config.trainer.strategy) == (["h3"], "fsdp")
    assert (config.optimizer.name, config.optimizer.lr) == ("muon", 0.5)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("data.label_column=label", "data.label_column has no effect: it is for task=classify"),
        ("task=masked data.fold=1", "data.fold has no effect"),
        ("task=regress data.text_column=a", "task=regress reads data.sequence_column"),
        ("model.depth=2 model.mixers.attention.heads=7", "the mixers are hyena, h3"),
        ("+model.mixers.own._target_=H3", "model.mixers.own._target_ has no effect"),
        ("task=classify data.label_column=a data.fold=1", None),
        ("model.depth=3 model.mixers.attention.heads=2 data.text_column=a", None),
        ("init_from=a model=h3 model.mixers.attention.heads=2", None),
        ("experiment=listops model=h3", None),
    ],
)
def test_a_typed_key_that_the_run_will_not_read_is_warned_of(overrides, warning, recwarn):
    compose(overrides.split())
    assert [warning in str(given.message) for given in recwarn] == [True] * bool(warning)
