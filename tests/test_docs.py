"""The examples of each page run, in order, and do what the page says. Its links lead somewhere."""

import gzip
import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hyenakit
from hyenakit import training
from hyenakit.cli import main
from hyenakit.models import SequenceClassifier
from hyenakit.ops.runtime.dispatch import OPS
from hyenakit.training import compose
from hyenakit.training.config.schema import check_ranges
from hyenakit.training.config.sweeps import sweep
from tests.models.builders import small_model
from tests.support import ROOT, relative_error

PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each `hyenakit` command in a page's shell blocks."""
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"hyenakit ([^>\n]+)", script)]


@pytest.fixture
def run_examples(tmp_path, monkeypatch, own_kinds):
    monkeypatch.chdir(tmp_path)
    for op in OPS.values():
        monkeypatch.setattr(op, "backends", dict(op.backends))

    def run(page, which=slice(None)):
        names = {}
        exec("\n".join(blocks(page, "python")[which]), names)
        return names

    return run


def test_readme(run_examples, capsys):
    assert run_examples("README.md")["y"].shape == (4, 256, 1024)
    assert capsys.readouterr().out.startswith("fft_conv runs on reference")


def test_layers(run_examples):
    assert run_examples("docs/layers.md")["y"].shape == (4, 1024, 256)


@pytest.mark.slow
def test_layers_inside_a_transformers_model(tmp_path):
    """It gets filters that the checkpoint lacks, and keeps those that it has."""
    transformers = pytest.importorskip("transformers")
    names = {"transformers": transformers, "hyenakit": hyenakit, "__name__": __name__}
    exec(blocks("docs/layers.md", "py")[0], names)
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model = names["MyModel"].from_pretrained(tmp_path)
    assert model.extra(torch.randn(1, 9, 8)).isfinite().all()
    assert (model.extra.ssm.log_decay == math.log(0.5)).all()
    model.save_pretrained(tmp_path)
    again = names["MyModel"].from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_ops(run_examples, capsys):
    names = run_examples("docs/ops.md")
    assert capsys.readouterr().out.startswith("modal_conv runs on reference")
    whole, _ = names["ops"].modal_conv(names["u"], names["log_poles"], names["residues"])
    assert relative_error(torch.cat([names["first"], names["second"]], -1), whole) < 1e-5
    assert names["y"].shape == names["u"].shape


def test_attention(run_examples):
    names = run_examples("docs/attention.md")
    assert names["out"].shape == (2, 1, 8, 64)
    explanation = names["ops"].explain("attention", *(names[x] for x in "qkv"), causal=True)
    assert str(explanation).startswith("attention runs on sdpa")


def test_swiglu(run_examples):
    assert run_examples("docs/swiglu.md")["z"].shape == (4, 256, 32)


def test_models(run_examples, capsys):
    names = run_examples("docs/models.md")
    assert capsys.readouterr().out.startswith("def main(")
    assert names["model"](names["ids"]).shape == (1, 9, 256)


def test_contributing(run_examples):
    assert run_examples("CONTRIBUTING.md")["passed"][-3:] == ["packing", "streaming", "state"]


@pytest.mark.slow
def test_importing(run_examples, capsys):
    """The second example needs the published H3 weights."""
    run_examples("docs/importing.md", slice(1))
    assert capsys.readouterr().out.startswith("The capital of France is")
    assert Path("smollm2/model.safetensors").exists()


@pytest.mark.slow
def test_integrations(run_examples, capsys):
    pytest.importorskip("transformers", minversion="5.27")
    small_model(["h3", "attention"]).save("runs/first/model")
    names = run_examples("docs/integrations.md")
    assert capsys.readouterr().out.count("def main(") == 2
    assert names["text"] == names["ours"].generate(names["ids"], 20, temperature=0)[0].tolist()


def test_the_readmes_commands(tmp_path, monkeypatch, capsys):
    """On a short text and for one step, in place of the standard library and the default."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "train.py", ".")
    Path("text.txt").write_text("def main(): pass\n" * 200)
    train, generate, score = commands("README.md")
    assert main([*train, "data.path=text.txt", "trainer.max_steps=1", "model.depth=1"]) == 0
    capsys.readouterr()
    assert main([*generate, "-n", "2"]) == main(score) == 0
    text, *_, row = capsys.readouterr().out.splitlines()
    assert text.startswith("def main(")
    assert row.startswith(f"train.py\t{Path('train.py').stat().st_size - 1}\t-")


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in ("book", "dna"):
        small_model(["se"]).save(f"runs/{run}/model")
    Path("genes.fasta").write_text(">a\nACGT\n>b\nGG\n")
    Path("genome.fasta.gz").write_bytes(gzip.compress(b">c\nGATTACA\n"))
    assert [main(arguments) for arguments in commands("docs/commands.md")] == [0, 0, 0]
    assert np.load("genes.npy").shape == (2, 8)


@pytest.mark.parametrize(
    "page", ["training", "data", "scaling", "tasks", "synthetic", "experiments"]
)
def test_training_commands_make_a_valid_config(page):
    lines = [line for line in commands(f"docs/{page}.md") if line[0] == "train"]
    for _, *words in lines:
        overrides = words[2:] if words[:1] == ["--import"] else words
        if words[:1] == ["-m"]:
            assert sweep(words[1:])
        elif words[:1] == ["--cfg"]:
            assert main(["train", *words]) == 0
        elif not {"--help", "experiment=NAME"} & set(overrides):
            check_ranges(compose(overrides))
    assert len(lines) >= 3


def test_training_from_python(run_examples, monkeypatch):
    """For one step, in place of the default."""
    Path("book.txt").write_text("Once upon a time. " * 20)
    brief = ["trainer.max_steps=1", "model.depth=1"]
    monkeypatch.setattr(training, "compose", lambda overrides: compose([*overrides, *brief]))
    assert run_examples("docs/training.md")["metrics"]["step"] == 1


def test_predicting(run_examples, capsys):
    model = SequenceClassifier(small_model(["se"]).backbone, 2)
    model.classes = ["promoter", "other"]
    model.save("runs/labels/model")
    run_examples("docs/tasks.md")
    assert capsys.readouterr().out.split()[-1] in model.classes


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
