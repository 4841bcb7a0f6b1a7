"""experiment=long_recall, experiment=mqar and experiment=listops."""

import math
import signal
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import hyenakit
from hyenakit.errors import InputError
from hyenakit.training import train
from hyenakit.training.engine import graph, shortcuts
from hyenakit.training.tasks import TASKS
from tests.support import relative_error
from tests.training.quick import config_of, task_of
from tests.training.test_resume import assert_as_if_unbroken, signal_after

NAMES = ["long_recall", "mqar", "listops"]
HELD_OUT = 10
SMALL = ["data.length=64", "model.d_model=16", "model.depth=2", "data.batch_size=4"]
SMALL += ["data.examples=12", "trainer.max_steps=6", "trainer.val_check_interval=3"]


@pytest.fixture(autouse=True)
def few_held_out(monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(TASKS[name], "held_out", HELD_OUT)


def build(name, *overrides):
    return task_of(f"experiment={name}", *SMALL, *overrides)


def run(name, *overrides):
    return train(config_of(f"experiment={name}", *SMALL, "output=out", *overrides))


def rows(batches, indices=None):
    chosen = range(len(batches)) if indices is None else indices
    return [tuple(row) for i in chosen for row in batches[i].inputs.tolist()]


def answers(model, batch):
    """(answers, classes) logits through the model's public call, and the answers."""
    ids, targets = batch.inputs.long(), batch.targets.long().flatten()
    if isinstance(model, hyenakit.models.SequenceClassifier):  # Each row alone, with no padding.
        alone = [model(row[real][None]) for row, real in zip(ids, batch.mask, strict=True)]
        return torch.cat(alone).double(), targets
    asked = [row[places] for row, places in zip(model(ids), batch.places, strict=True)]
    return torch.cat(asked).double(), targets


@pytest.mark.parametrize(
    ("name", "length", "examples", "epochs"),
    [("long_recall", 30_000, 2000, 64), ("mqar", 256, 100_000, 20), ("listops", 2000, 96_000, 2.7)],
)
def test_an_experiment_has_the_documented_size(name, length, examples, epochs):
    config = config_of(f"experiment={name}")
    assert (config.task, config.data.length, TASKS[name].examples) == (name, length, examples)
    assert round(config.trainer.max_steps * config.data.batch_size / examples, 1) == epochs


def test_listops_pools_by_the_maximum_unless_told_otherwise():
    assert build("listops").model.pool == "max"
    for pool in ("mean", "last"):
        assert build("listops", f"pool={pool}").model.pool == pool


@pytest.mark.parametrize("name", NAMES)
def test_the_splits_share_no_example_and_the_training_size_changes_no_other(name):
    task, larger = build(name), build(name, "data.examples=20")
    first, second = rows(task.train_batches, range(3)), rows(task.train_batches, range(3, 6))
    assert first != second
    assert set(first) == set(second)
    assert len({*first, *rows(task.val_batches), *rows(task.test_batches)}) == 12 + 2 * HELD_OUT
    assert rows(task.test_batches) == rows(larger.test_batches)


@pytest.mark.parametrize("name", NAMES)
def test_a_run_reports_the_saved_models_figures_and_resumes_exactly(name, monkeypatch):
    metrics = run(name, "trainer.accelerator=cpu", "output=unbroken")
    model, task = hyenakit.load("unbroken/model"), build(name)
    for split, batches in {"val": task.val_batches, "test": task.test_batches}.items():
        parts = [answers(model, batches[i]) for i in range(len(batches))]
        logits, targets = map(torch.cat, zip(*parts, strict=True))
        loss, right = F.cross_entropy(logits, targets), logits.argmax(1) == targets
        assert metrics[f"{split}_loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert metrics[f"{split}_accuracy"] == pytest.approx(right.double().mean().item())
    with monkeypatch.context() as patch:
        signal_after(patch, "training_step", 4, signal.SIGTERM)
        with pytest.raises(SystemExit):
            run(name, "trainer.accelerator=cpu")
    assert run(name, "trainer.accelerator=cpu")["test_loss"] == metrics["test_loss"]
    assert_as_if_unbroken()


def test_accuracy_counts_each_question_of_each_split():
    """A model that looks its answers up, but for the first question of each row of the test."""
    task = build("mqar")
    tested = set(rows(task.test_batches))

    def look_up(batch):
        logits = F.one_hot(batch.targets.long(), 8192).float()
        logits[:, 0] *= tuple(batch.inputs[0].tolist()) not in tested
        return logits

    task.forward = look_up
    figures = task.figures(Mock(device="cpu", autocast=torch.no_grad))
    assert (figures["val_accuracy"], figures["test_accuracy"]) == (1, 3 / 4)


def test_long_recall_trains_on_every_value_and_weighs_the_answer_as_one_key():
    task = build("long_recall")
    batch = task.train_batches[0]
    task.model.eval()  # No dropout, though the task is training.
    ids = batch.inputs.long()
    following = torch.cat([ids[:, 1:], batch.targets], dim=1)
    losses = F.cross_entropy(task.model(ids).double().mT, following, reduction="none")
    is_value = (ids[:, 1:] >= 14) & (ids[:, 1:] < 28)
    want = (14 * losses[:, :-1][is_value].mean() + losses[:, -1].mean()) / 15
    got, weights = task.loss(batch), list(task.parameters())
    assert got.item() == pytest.approx(want.item(), rel=1e-5)
    ours, theirs = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, weights)]) for x in (got, want)
    )
    assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_a_step_can_be_a_cuda_graph(name):
    """Attention, since the convolutions' references read a mask on the host."""
    task, called = build(name, "model=transformer", "model.pattern=[attention]"), set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    batches = [task.train_batches[i] for i in range(6)]
    with Record():
        task.loss(batches[0]).backward()
    assert "embedding_dense_backward" in called
    assert not called & {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}
    assert len({tuple((x.shape, x.dtype) for x in batch) for batch in batches}) == 1
    assert shortcuts.captures(build(name), torch.device("cuda"), {})


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_cuda_graph_trains_as_eager_calls_do(name, monkeypatch):
    replay = Mock(side_effect=torch.cuda.CUDAGraph.replay)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replay(graph))
    eager = run(name, "model.d_model=64", "trainer.cuda_graph=false")
    replayed = run(name, "model.d_model=64", "output=graph")
    assert replay.call_count == 6 - graph.EAGER_CALLS
    assert replayed["test_loss"] == pytest.approx(eager["test_loss"], abs=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["hyena", "h3", "s4d", "attention", "hyena,attention"])
@pytest.mark.parametrize("name", NAMES)
def test_an_experiment_takes_other_mixers(name, pattern):
    assert math.isfinite(run(name, f"model.pattern=[{pattern}]")["test_loss"])


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("mqar", "data.test_path=text.txt", "leave data.test_path out"),
        ("mqar", "data.examples=1000000000", "lower data.examples"),
        ("long_recall", "+model.mixers.hyena.causal=false", "model.pattern to be causal"),
        ("listops", "finetune=head", "finetune does not apply to task=listops"),
        ("mqar", "task=next_token", "data.examples does not apply to task=next_token"),
    ],
)
def test_a_setting_that_does_not_suit_the_task_is_refused(name, override, message):
    with pytest.raises(InputError, match=message):
        build(name, override)
