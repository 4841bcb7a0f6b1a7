import csv
import json
import math
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hyenakit
from hyenakit.data import checksum
from hyenakit.errors import DivergedError, InputError
from hyenakit.training.checkpoint.output import claim
from hyenakit.training.engine.learner import Learner
from tests.data.samples import write_tokenizer
from tests.training import workers
from tests.training.test_run import ONE_BLOCK, checkpoint, logged, run
from tests.training.tiny import TEXT

NOISY = [
    "+model.mixers.noise._target_=tests.training.workers.Dropout",
    "model.pattern=[hyena_se,noise]",
    "model.depth=2",
    "trainer.accelerator=cpu",
    "trainer.max_steps=7",
    "trainer.val_check_interval=2",
    "trainer.log_every_n_steps=4",
]
STEP = "hyenakit.training.engine.learner.Learner._gradients"


def assert_as_if_unbroken():
    weights = (load_file(f"{folder}/model/model.safetensors") for folder in ("out", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert len({Path(x, "model/config.json").read_text() for x in ("out", "unbroken")}) == 1
    ours, theirs = (json.loads(Path(x, "metrics.json").read_text()) for x in ("out", "unbroken"))
    assert (ours["train_loss"], ours["val_loss"]) == (theirs["train_loss"], theirs["val_loss"])
    assert not list(Path("out").rglob("*.partial"))


def snapshot():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def signal_after(monkeypatch, method, step, *numbers):
    original = getattr(Learner, method)

    def signalling(learner, share):
        loss = original(learner, share)
        for number in numbers if learner.global_step == step else ():
            signal.raise_signal(number)
        return loss

    monkeypatch.setattr(Learner, method, signalling)


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one():
    assert workers.exit_codes(workers.start([*NOISY, "output=unbroken"])) == [0]
    for function, calls, saved_step in [
        ("torch.save", 1, None),
        ("torch.save", 2, 2),
        (STEP, 4, 4),
        ("hyenakit.models.io.tensors.save_file", 1, 7),
        ("pathlib.Path.replace", 7, 7),  # The model is in place, and the metrics are not.
    ]:
        killed = workers.start(NOISY, fault=(function, calls, signal.SIGKILL))
        assert workers.exit_codes(killed) == [-signal.SIGKILL]
        saved = Path("out/checkpoints/last.ckpt").exists()
        assert (checkpoint()["step"] if saved else None) == saved_step
        assert Path("out/model").exists() == (function == "pathlib.Path.replace")
        assert not Path("out/metrics.json").exists()
    assert workers.exit_codes(workers.start(NOISY)) == [0]
    assert_as_if_unbroken()


@pytest.mark.slow
def test_and_so_does_one_killed_at_random_moments():
    overrides = [*NOISY, "trainer.max_steps=100", "trainer.val_check_interval=1"]
    overrides += ["model.pattern=[hyena,h3,attention,noise]", "model.depth=4"]
    assert workers.exit_codes(workers.start([*overrides, "output=unbroken"])) == [0]
    moments, kills = random.Random(0), 0
    while not Path("out/metrics.json").exists():
        process = workers.start(overrides)
        time.sleep(moments.uniform(0, 1 + kills / 20))
        process.kill()
        assert workers.exit_codes(process) in ([0], [-signal.SIGKILL])
        kills += 1
    assert kills > 3
    assert_as_if_unbroken()


def test_sigterm_and_ctrl_c_save_first(monkeypatch, capsys):
    run(*NOISY, "output=unbroken")
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    for method, step, number in [
        ("training_step", 3, signal.SIGTERM),
        ("training_step", 5, signal.SIGINT),
        ("validation_step", 7, signal.SIGTERM),
    ]:
        with monkeypatch.context() as patch:
            signal_after(patch, method, step, number)
            with pytest.raises(SystemExit) as stopped:
                run(*NOISY)
        assert (stopped.value.code, checkpoint()["step"]) == (128 + number, step)
        assert f"saved at step {step}" in capsys.readouterr().err
    run(*NOISY)
    assert "resuming  from step 7\n" in capsys.readouterr().out
    assert_as_if_unbroken()
    assert list(logged("val_loss_estimate")) == [2, 4, 6]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]


def test_a_stopped_run_can_be_finished_where_it_is(monkeypatch):
    with monkeypatch.context() as patch:
        signal_after(patch, "training_step", 3, signal.SIGINT)
        with pytest.raises(SystemExit):
            run(*ONE_BLOCK, "trainer.max_steps=100")
    with pytest.raises(InputError, match=r"repeat its command with trainer\.max_steps=3"):
        hyenakit.load("out/checkpoints/last.ckpt")
    saved, metrics = checkpoint(), run(*ONE_BLOCK, "trainer.max_steps=3")
    assert metrics["train_loss"] == pytest.approx(np.mean(saved["progress"]["unlogged"]))
    torch.testing.assert_close(hyenakit.load("out/model").state_dict(), saved["model"])


def test_an_output_inside_the_data_folder_is_not_read_as_data(capsys):
    assert run(*ONE_BLOCK, "data.path=.") == run(*ONE_BLOCK, "data.path=.")
    assert "nothing is changed" in capsys.readouterr().out


def test_a_second_ctrl_c_does_not_wait_and_steps_taken_again_are_logged_once(monkeypatch):
    overrides = [*NOISY, "trainer.log_every_n_steps=1"]
    with monkeypatch.context() as patch:
        signal_after(patch, "training_step", 4, signal.SIGINT, signal.SIGINT)
        with pytest.raises(SystemExit) as stopped:
            run(*overrides)
    assert (stopped.value.code, checkpoint()["step"]) == (130, 2)
    for file in Path("out/logs").glob("events.*"):  # Their names order them by the second.
        file.rename(file.with_name("events.out.tfevents.0"))
    run(*overrides)
    rows = csv.DictReader(Path("out/logs/metrics.csv").read_text().splitlines())
    events = EventAccumulator("out/logs").Reload().Scalars("train_loss")
    steps = [int(row["step"]) for row in rows if row["train_loss"]]
    assert steps == [event.step for event in events] == [1, 2, 3, 4, 5, 6, 7]


def test_a_signal_does_not_save_weights_that_have_just_diverged(monkeypatch):
    def poison(learner, _):
        if learner.global_step == 2:
            learner.task.model.head.weight.grad.fill_(math.nan)
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Learner, "on_before_optimizer_step", poison)
    with pytest.raises(DivergedError, match="the weights is nan at step 3"):
        run(*NOISY)
    assert checkpoint()["step"] == 2


def test_a_finished_run_is_left_as_it_is(capsys):
    metrics, before = run(*ONE_BLOCK), snapshot()
    Path("text.txt").rename("moved.txt")
    same = [*ONE_BLOCK, "data.path=moved.txt", "model.mixers.h3.d_state=8"]
    assert run(*same) == metrics
    assert "nothing is changed" in capsys.readouterr().out

    Path("edited.txt").write_bytes(TEXT[:100] + b"#" + TEXT[101:])
    write_tokenizer(Path("tokenizer.json"))
    for override, difference in [
        ("model.d_model=32", "model.d_model was 16 and is now 32"),
        ("+model.mixers.attention.causal=true", "attention.causal was unset and is now True"),
        ("data.batch_size=3", "data.batch_size was 2 and is now 3"),
        ("seed=1", "seed was 0 and is now 1"),
        ("data.path=edited.txt", ": data.path gives other data to train on. Repeat"),
        ("data.val_path=edited.txt", "data.val_path gives other data to validate on"),
        ("data.tokenizer=tokenizer.json", "embedding.weight has another shape"),
        ("optimizer.lr=0.1", "optimizer.lr was 0.005 and is now 0.1"),
        ("trainer.max_steps=1", "it has taken 2 steps, past trainer.max_steps=1"),
    ]:
        with pytest.raises(InputError, match="cannot resume the run in out") as refused:
            run(*same, override)
        assert difference in str(refused.value)
    with pytest.raises(InputError, match=r"out: model.pattern was [^;]*\['s4d'\]\. Repeat"):
        run(*ONE_BLOCK, "data.path=moved.txt", "model.pattern=[s4d]")
    assert snapshot() == before

    assert run(*same, "trainer.max_steps=3", "optimizer.lr=0.1")["step"] == 3
    assert "from step 2; optimizer.lr was 0.005 and is now 0.1; " in capsys.readouterr().out
    assert snapshot()[Path("out/model/model.safetensors")] not in before.values()


@pytest.mark.parametrize(
    "keys",
    [
        "trainer.keep_best=true trainer.val_check_interval=1 optimizer.lr=1 data.val_path=b.txt",
        "task=regress data.path=a.csv data.val_path=a.csv",
    ],
    ids=["best-weights", "regress"],
)
def test_a_finished_run_is_tested_on_the_data_that_it_is_now_given(keys, capsys):
    Path("b.txt").write_text("0123456789" * 5)
    for name, rows in {"a": "ab,1\ncd,5\nef,9\n", "b": "ad,2\ncf,7\nb,3\n"}.items():
        Path(f"{name}.csv").write_text(f"sequence,label\n{rows}")
    first, second = ("a.csv", "b.csv") if "regress" in keys else ("text.txt", "b.txt")
    same = [*ONE_BLOCK, "trainer.accelerator=cpu", "trainer.max_steps=4", *keys.split()]
    want = run(*same, f"data.test_path={second}", "output=unbroken")
    untested, before = run(*same), snapshot()
    assert untested.get("best_step", 0) < 4
    assert run(*same, f"data.test_path={first}")["test_loss"] != want["test_loss"]
    metrics = run(*same, f"data.test_path={second}")
    assert metrics == untested | {name: x for name, x in want.items() if name.startswith("test_")}
    assert f"{want['test_loss']:.4g} in the test" in capsys.readouterr().out.split("finished")[-1]
    assert json.loads(Path("out/metrics.json").read_text()) == metrics
    assert {path.name for path, x in snapshot().items() if before.get(path) != x} == {
        "metrics.json"
    }


def test_a_changed_label_is_other_data():
    rows = "sequence,label\n" + "".join(f"{'A' * i},{i % 2}\n" for i in range(1, 12))
    Path("a.csv").write_text(rows)
    run(*ONE_BLOCK, "task=classify", "data.path=a.csv")
    Path("a.csv").write_text(rows.replace("\nA,1", "\nA,0"))
    with pytest.raises(InputError, match=r"data\.path gives other data"):
        run(*ONE_BLOCK, "task=classify", "data.path=a.csv")


def test_a_checksum_samples_a_large_array_to_its_end(monkeypatch):
    monkeypatch.setattr(checksum, "BLOCK_BYTES", 4)
    array = np.zeros(10**5, np.uint16)
    variants = [array, array[:-1], np.concatenate([array[:-100], array[:100] + 1])]
    assert len({checksum.checksum([variant]) for variant in variants}) == 3


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("contents", "length", "message"),
    [
        ({"format": "hyenakit-checkpoint", "format_version": 3}, None, "version 3, newer than"),
        ({"format": "hyenakit-checkpoint", "format_version": 1}, None, "is damaged"),
        ({"state_dict": {}}, None, "is not a hyenakit checkpoint"),
        (Trap(), None, "it holds code to run"),
        (torch.zeros(1000), 3000, "is truncated"),
        (None, 0, "is truncated"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_named_and_kept(contents, length, message):
    path = Path("out/checkpoints/last.ckpt")
    path.parent.mkdir(parents=True)
    torch.save(contents, path)
    path.write_bytes(saved := path.read_bytes()[:length])
    with pytest.raises(InputError, match=rf"last\.ckpt .*{message}"):
        run(*ONE_BLOCK)
    assert path.read_bytes() == saved
    assert not Path("sprung").exists()


def test_two_runs_cannot_share_a_folder():
    with claim("out", lock=True), pytest.raises(InputError, match="another run is using out"):
        run(*ONE_BLOCK)
