"""`hyenakit predict`."""

import csv
from pathlib import Path

import pytest
import torch

from hyenakit.cli import main
from hyenakit.inference import chunks
from hyenakit.models import SequenceClassifier
from tests.genomics.genomes import as_ids, exact
from tests.models.builders import small_model
from tests.support import DEVICE

RECORDS = {"a": "ACGTN", "b": "G", "long": "GATTACA" * 7}
FILES = {
    "a.fa": "".join(f">{name}\n{text}\n" for name, text in RECORDS.items()),
    "a.csv": "id;sequence;label\n" + "".join(f"{k};{v.lower()};1\n" for k, v in RECORDS.items()),
}
CLOSE = 3e-2 if DEVICE == "cuda" else 1e-5  # The commands use bf16 on a GPU.


@pytest.fixture
def predicted(capsys, monkeypatch):
    """The command's header and rows, and the outputs of `forward` in float64."""
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 16)

    def run(file, contents, texts, outputs, classes=None, pool="mean"):
        model = SequenceClassifier(small_model(["se"]).backbone, outputs, pool=pool)
        model.classes = classes
        model.save("model")
        Path(file).write_text(contents)
        assert main(["predict", "model", file]) == 0
        header, *rows = csv.reader(capsys.readouterr().out.splitlines(), delimiter="\t")
        wide = exact(model)
        return header, rows, torch.cat([wide(as_ids(wide, text)) for text in texts]).cpu()

    return run


@pytest.mark.parametrize(("file", "pool"), [("a.fa", "mean"), ("a.csv", "last")])
def test_classes(predicted, file, pool):
    header, rows, want = predicted(file, FILES[file], RECORDS.values(), 3, ["-1", "=x", "y"], pool)
    assert header == ["name", "prediction", "-1", "'=x", "y"]
    for row, name, logits in zip(rows, RECORDS, want, strict=True):
        assert row[:2] == [name, header[2 + logits.argmax()]]
        assert [*map(float, row[2:])] == pytest.approx(logits.softmax(0).tolist(), abs=CLOSE)


@pytest.mark.parametrize("columns", [["prediction"], ["output_0", "output_1"]])
def test_numbers_for_words_that_only_look_like_bases(predicted, columns):
    texts = ["cat", "lovely film", "poor"]
    header, rows, want = predicted("a.tsv", "\n".join(["sequence", *texts]), texts, len(columns))
    assert header == ["name", *columns]
    got = [float(cell) for row in rows for cell in row[1:]]
    assert got == pytest.approx(want.flatten().tolist(), abs=CLOSE)


def test_what_has_no_prediction(capsys):
    Path("a.fa").write_text(">a\nAC\n>empty\n")
    small_model(["se"]).save("language")
    SequenceClassifier(small_model(["se"]).backbone, 1).save("labels")
    assert main(["predict", "language", "a.fa"]) == main(["predict", "labels", "a.fa"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "task=classify" in err
    assert "empty in a.fa has no tokens" in err
