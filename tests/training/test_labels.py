"""task=classify and task=regress, from scratch and from a saved model."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from Bio.Seq import reverse_complement

import hyenakit
from hyenakit.cli import main
from hyenakit.errors import InputError
from hyenakit.models import SequenceClassifier
from hyenakit.training import compose, train
from hyenakit.training.tasks import TASKS
from tests.genomics.genomes import bases
from tests.models.builders import small_model
from tests.support import DEVICE, relative_error, shared
from tests.training.quick import run, task_of
from tests.training.test_run import ONE_BLOCK, checkpoint

SEQUENCES = ["".join(xs) for n in (3, 4, 5) for xs in itertools.product("AG", repeat=n)]
TRAIN, VAL = SEQUENCES[::2] + SEQUENCES[1::6], SEQUENCES[3::6]
TABLES = ["data.path=train.csv", "data.val_path=val.csv", "trainer.precision=32-true"]
LEARN = [*ONE_BLOCK, *TABLES, "trainer.max_steps=30", "data.batch_size=8", "optimizer.lr=0.02"]
CLOSE = 3e-2 if DEVICE == "cuda" else 1e-4  # The commands use bf16 on a GPU.


def richer(sequence):
    return "G" if 2 * sequence.count("G") > len(sequence) else "A"


def melting_point(sequence):
    return 3000 + 400 * sequence.count("G") / len(sequence)


def write_tables(label):
    for name, sequences in {"train.csv": TRAIN, "val.csv": VAL}.items():
        Path(name).write_text("sequence,label\n" + "".join(f"{s},{label(s)}\n" for s in sequences))


@torch.no_grad()
def predict(model, sequences):
    return torch.cat([model(torch.tensor([model.tokenizer.encode(s)])) for s in sequences])


def test_classify_learns_and_reports_what_the_saved_model_does():
    write_tables(richer)
    metrics = run("task=classify", *LEARN)
    model = hyenakit.load("out/model", dtype=torch.float64)
    logits, want = predict(model, VAL), torch.tensor([model.classes.index(richer(s)) for s in VAL])
    assert model.classes == ["A", "G"]
    assert metrics["val_accuracy"] == (logits.argmax(1) == want).double().mean().item() > 0.8
    assert metrics["val_loss"] == pytest.approx(F.cross_entropy(logits, want).item(), abs=1e-5)


def test_regress_learns_and_the_saved_model_predicts_in_the_labels_unit():
    write_tables(melting_point)
    metrics = run("task=regress", *LEARN)
    want = np.array([melting_point(s) for s in VAL])
    errors = predict(hyenakit.load("out/model", dtype=torch.float64), VAL)[:, 0].numpy() - want
    assert metrics["val_rmse"] == pytest.approx(np.mean(errors**2) ** 0.5, rel=1e-3)
    assert metrics["val_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert metrics["val_rmse"] < want.std() / 2
    assert metrics["val_pearson"] == pytest.approx(np.corrcoef(want + errors, want)[0, 1], rel=1e-4)


def write_columns(*labels):
    """One table, with a column for each label and one for the split."""
    splits = {"Train": TRAIN[4:], "valid": TRAIN[:4], "test": VAL}
    rows = [[x, *(f(x) for f in labels), split] for split in splits for x in splits[split]]
    header = ["sequence", *"ab"[: len(labels)], "split"]
    Path("all.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return ["data.path=all.csv", "data.val_path=null", "data.split_column=split"]


def predicted(capsys):
    """What `hyenakit predict` prints for the test rows."""
    Path("test.fa").write_text("".join(f">x\n{sequence}\n" for sequence in VAL))
    capsys.readouterr()
    assert main(["predict", "out/model", "test.fa"]) == 0
    return [line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()]


def test_several_classes_to_a_sequence(capsys):
    flags = [lambda x: richer(x) == "G", lambda x: f"{richer(x) == 'A' or 'AA' in x:e}"]
    metrics = run("task=classify", *LEARN, *write_columns(*flags), "data.label_columns=[a,b]")
    logits = predict(hyenakit.load("out/model", dtype=torch.float64), VAL)
    want = torch.tensor([[float(flag(x)) for flag in flags] for x in VAL]).double()
    assert metrics["test_accuracy"] == ((logits > 0) == want).double().mean().item() > 0.8
    loss = F.binary_cross_entropy_with_logits(logits, want)
    assert metrics["test_loss"] == pytest.approx(loss.item(), abs=1e-5)
    header, *rows = predicted(capsys)
    assert header == ["prediction", "a", "b"]
    assert [row[0] for row in rows] == [",".join(itertools.compress("ab", x > 0)) for x in logits]
    assert np.array(rows)[:, 1:].astype(float) == pytest.approx(logits.sigmoid().numpy(), abs=CLOSE)


def test_several_numbers_to_a_sequence_each_in_its_own_unit(capsys):
    values = [melting_point, lambda x: x.count("A") / len(x) / 1000]
    metrics = run("task=regress", *LEARN, *write_columns(*values), "data.label_columns=[a,b]")
    header, *rows = predicted(capsys)
    got, want = np.array(rows, float), np.array([[value(x) for value in values] for x in VAL])
    assert header == ["a", "b"]
    assert (np.abs(got - want).mean(0) < want.std(0) / 2).all()
    pearson = np.mean([np.corrcoef(x, y)[0, 1] for x, y in zip(got.T, want.T, strict=True)])
    assert metrics["test_pearson"] == pytest.approx(pearson, abs=CLOSE)


def test_a_rare_class_with_nothing_to_learn_shows_no_skill(capsys):
    rows = (f"{bases(12, row)},{int(row % 20 == 0)}\n" for row in range(2000))
    Path("rare.csv").write_text("sequence,label\n" + "".join(rows))
    keys = ["data.path=rare.csv", "data.val_fraction=0.5", "data.stratify=true", "data.length=12"]
    metrics = run("task=classify", *ONE_BLOCK, *keys, "data.batch_size=100", "trainer.max_steps=12")
    assert (metrics["val_accuracy"], metrics["val_mcc"]) == (0.95, 0)
    assert metrics["val_auroc"] == pytest.approx(0.5, abs=0.1)
    assert "mcc       0 in validation" in capsys.readouterr().out


def classifier(*overrides):
    return task_of("task=classify", *ONE_BLOCK, *overrides)


def sequences(tables):
    splits = tables.train, tables.val, tables.test
    return [[bytes(example.ids).decode() for example in split] for split in splits]


def test_a_column_of_splits_is_used_or_warned_of():
    *keys, split = "data.label_column=a", *write_columns(richer)
    tables = classifier(*keys, split).tables
    assert (sequences(tables), tables.notes["warning"]) == ([TRAIN[4:], TRAIN[:4], VAL], "")
    assert "data.split_column=split keeps them" in classifier(*keys).tables.notes["warning"]
    twice = classifier(*keys, "data.val_path=all.csv").tables
    assert "47 of the 47 rows to validate on have a sequence that is" in twice.notes["warning"]
    Path("all.csv").write_text(Path("all.csv").read_text().replace("valid", "train"))
    train, val, test = sequences(classifier(*keys, split).tables)
    assert (sorted(train + val), len(val), test) == (sorted(TRAIN), 4, VAL)


def test_the_regions_of_a_genome_are_labelled_by_their_bed_file():
    Path("g.fa").write_text(">chr1\nAACCggtTAC\n")
    rows = ["0 4 open 0 + train", "3 7 shut 0 - train", "8 10 open 0 . valid", "6 8 shut 0 . test"]
    Path("r.bed").write_text("".join(f"chr1 {row}\n" for row in rows))
    tables = classifier("data.path=g.fa", "data.regions=r.bed", "data.split_column=7").tables
    assert sequences(tables) == [["AACC", "ACCG"], ["AC"], ["TT"]]
    assert [example.label for example in tables.train + tables.test] == ["open", "shut", "shut"]
    assert "1 of the 2 held-out regions overlap" in tables.notes["warning"]


def test_rows_train_on_either_strand_with_their_own_labels():
    write_tables(richer)
    plain, both = (
        classifier(*TABLES, "data.batch_size=32", f"data.reverse_complement={x}") for x in (0, 1)
    )
    before, after = (
        [bytes(row).decode().rstrip("\0") for row in task.train_batches[0].inputs.tolist()]
        for task in (plain, both)
    )
    assert all(y in (x, reverse_complement(x)) for x, y in zip(before, after, strict=True))
    assert 8 < sum(x != y for x, y in zip(before, after, strict=True)) < 24
    assert torch.equal(plain.train_batches[0].targets, both.train_batches[0].targets)
    assert torch.equal(plain.val_batches[0].inputs, both.val_batches[0].inputs)


def test_soft_masked_bases_train_as_upper_case_ones_do_and_the_run_says_so(capsys):
    write_tables(melting_point)
    clean = run("task=regress", *ONE_BLOCK, *TABLES)
    assert "upper case" not in capsys.readouterr().out
    Path("train.csv").write_text(Path("train.csv").read_text().replace("AG", "ag"))
    masked = run("task=regress", *ONE_BLOCK, *TABLES, "output=masked")
    assert masked["val_loss"] == clean["val_loss"]
    assert "read in upper case" in capsys.readouterr().out


def test_hyenadna_imported_fine_tuned_saved_and_reloaded_predicts_the_same():
    write_tables(richer)
    folder = shared("golden/hyenadna-hf")
    overrides = ["task=classify", f"init_from={folder}", *TABLES]
    run(*overrides)
    imported, reloaded = hyenakit.load(folder), hyenakit.load("out/model")
    trained = task_of(*overrides)
    trained.model.load_state_dict(checkpoint()["model"])
    lower = [sequence.lower() for sequence in VAL]
    assert torch.equal(predict(reloaded, lower), predict(trained.model.eval(), VAL))
    tuned, original = (model.backbone.embedding.weight for model in (reloaded, imported))
    assert 0 < (tuned - original).abs().max() < 0.02  # Two steps of about 0.005.


@pytest.mark.parametrize(
    ("classes", "pool", "kept"), [("AG", None, True), ("AG", "mean", False), ("xy", None, False)]
)
def test_a_classifier_keeps_its_head_for_the_same_classes_and_pool(classes, pool, kept):
    write_tables(richer)
    start = SequenceClassifier(small_model(["se"]).backbone, 2, pool="last").cpu()
    start.classes = list(classes)
    start.save("start")
    model = task_of("task=classify", "init_from=start", f"pool={pool or 'null'}", *TABLES).model
    assert (torch.equal(model.head.weight, start.head.weight), model.pool) == (kept, pool or "last")
    assert relative_error(model.backbone.embedding.weight, start.backbone.embedding.weight) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=null", "data.path must name a CSV or TSV file"),
        ("data.length=4", "line 14: 5 tokens, not from 1 to data.length=4"),
        ("task=regress", "line 2: the label 'A' is not a finite number"),
        ("data.val_path=one.csv", "line 2: the label '7' is not in the training data"),
        ("data.path=one.csv data.val_path=one.csv", "has only the class '7'"),
        ("task=regress data.path=one.csv data.val_path=one.csv", "every label to train on"),
        ("data.path=one.csv data.val_path=null", "too few distinct sequences"),
        ("data.val_path=null data.fold=10", "past the last fold"),
        ("init_from=absent", "init_from: no model at absent"),
        ("init_from=bytes data.tokenizer=t.json", "bytes has its own tokenizer"),
        ("init_from=ids", "has no tokenizer"),
        ("data.split_column=sequence", "line 2: the split must be train, valid or test, got 'AAA'"),
        ("data.label_columns=[sequence,label]", "line 2: each of several labels must be 0 or 1"),
        ("data.label_column='[a,b]'", "Set data.sequence_column and data.label_columns"),
        ("data.label_columns=[label]", "two or more different names"),
        ("data.ignore_n=true", "data.ignore_n does not apply to task=classify"),
    ],
)
def test_bad_input_is_refused_before_training(overrides, message):
    write_tables(richer)
    Path("one.csv").write_text("sequence,label\nA,7\n")
    small_model(["se"]).save("bytes")
    small_model(["se"], vocab_size=9).save("ids")
    with pytest.raises(InputError, match=message):
        run("task=classify", *TABLES, *overrides.split())
    assert not Path("out").exists()


def test_a_bidirectional_model_needs_mixers_that_take_a_mask():
    write_tables(richer)
    own = ["+model.mixers.own._target_=torch.nn.Identity", "model.pattern=[own,hyena]"]
    with pytest.raises(InputError, match=r"model\.mixers\.own must take forward\(x, mask"):
        run("task=classify", *TABLES, *own, "+model.mixers.hyena.causal=false")


def test_a_model_with_a_mixer_of_your_own_is_fine_tuned_given_its_class():
    write_tables(richer)
    small_model(["own"], mixers={"own": torch.nn.LayerNorm}).save("start")
    overrides = ["task=classify", "init_from=start", *TABLES]
    with pytest.raises(InputError, match=r"pass \+model\.mixers\.own\._target_=CLASS"):
        run(*overrides)
    assert run(*overrides, "+model.mixers.own._target_=torch.nn.LayerNorm")["step"] == 2


def test_the_splice_experiment_beats_the_majority_class():
    data = f"data.path={shared('data/splice.data')}"
    metrics = train(compose(["experiment=splice", data, "trainer.max_steps=40"]))
    assert metrics["val_accuracy"] > 0.7


@pytest.mark.slow
def test_the_splice_experiment_beats_naive_bayes_on_distinct_sequences():
    right = []
    for fold in range(5):
        overrides = [f"data.path={shared('data/splice.data')}", f"data.fold={fold}"]
        config = compose(["experiment=splice", *overrides, f"output={fold}"])
        train(config)
        model, held_out = hyenakit.load(f"{fold}/model"), TASKS["classify"](config).tables.val
        labels = {bytes(example.ids).decode(): example.label for example in held_out}
        guesses = [model.classes[i] for i in predict(model, labels).argmax(1)]
        right.append(np.equal(guesses, list(labels.values())))
    print("right in each fold:", [f"{fold.sum()} of {len(fold)}" for fold in right])
    assert np.concatenate(right).mean() > 0.952


@pytest.mark.parametrize(("column", "warned"), [("id", True), ("label", False)])
def test_a_column_of_names_taken_for_classes_is_warned_of(column, warned):
    rows = (f"row{number},{s},{richer(s)}\n" for number, s in enumerate(SEQUENCES))
    Path("rows.csv").write_text("id,sequence,label\n" + "".join(rows))
    task = task_of("task=classify", "data.path=rows.csv", f"data.label_column={column}")
    held = len(task.tables.val)
    expected = f"{held} of the {held} held-out rows have a class that no row to train on has"
    assert task.describe_data()["warning"].partition(". ")[0] == expected * warned
