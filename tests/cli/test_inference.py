"""`hyenakit generate`, `score` and `embed`."""

import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hyenakit
from hyenakit.cli import main
from hyenakit.data.terminal import printable
from hyenakit.inference import chunks
from hyenakit.models.tokenizer import JsonTokenizer
from tests.data.samples import WORDS, write_json_lines, write_tokenizer
from tests.models.builders import POOLED, small_model, word_tokenizer
from tests.support import DEVICE, PeakMemory, shared

# With chunks of 16 tokens, the first three share a batch and the fourth is streamed.
RECORDS = {"a": "ACGTN", "b": "G", "c": "TTG", "long": "GATTACA" * 7, "e": "CA"}
CLOSE = 3e-2 if DEVICE == "cuda" else 1e-5  # The commands use bf16 on a GPU.
BIDIRECTIONAL = {"hyena": partial(hyenakit.layers.Hyena, max_length=64, causal=False)}


@pytest.fixture(autouse=True)
def _files(workspace, monkeypatch):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 16)
    Path("a.fa").write_text("".join(f">{name} x\n{text}\n" for name, text in RECORDS.items()))
    small_model(["h3", "attention"]).save("model")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        out, err = capsys.readouterr()
        assert all(
            line.startswith(("hyenakit: read ", "hyenakit: warning: ")) for line in err.splitlines()
        )
        return out

    return run


def table(out):
    return list(csv.reader(out.splitlines(), delimiter="\t"))


def exact(folder="model"):
    return hyenakit.load(folder, dtype=torch.float64).requires_grad_(False)


def as_ids(text):
    return torch.tensor([list(text.encode())])


@pytest.mark.parametrize(("mixer", "window"), [("h3", None), ("h3", 20), ("hyena", 12)])
def test_score_sums_the_log_probabilities_of_each_record(command, mixer, window):
    small_model([mixer, "attention"]).save("model")
    options = ["--window", str(window)] if window else []
    header, *rows = table(command("score", "model", "a.fa", *options))
    assert header == ["name", "tokens", "log_likelihood"]
    model = exact()
    for row, (name, text) in zip(rows, RECORDS.items(), strict=True):
        ids = as_ids(text)
        logits = torch.cat([model(part)[0] for part in ids.split(window or len(text), dim=1)])
        want = logits.log_softmax(-1)[:-1].gather(1, ids[0, 1:, None]).sum().item()
        assert row[:2] == [name, str(len(text) - 1)]
        assert float(row[2]) == pytest.approx(want, rel=CLOSE)


def test_an_h3_file_takes_its_heads_and_tokenizer(command, capsys):
    path = str(shared("golden/h3-lm/model.pt"))
    golden = load_file(shared("golden/h3-lm/expected.safetensors"))
    ids, logits = golden["input_ids"][0], golden["logits"][0].double()
    tokenizer = word_tokenizer(*(f"w{i}" for i in range(2, logits.shape[1])))
    Path("words.json").write_text(tokenizer.definition)
    Path("a.txt").write_text(tokenizer.decode(ids))
    out = command("score", path, "a.txt", "--heads", "4", "--tokenizer", "words.json")
    want = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).sum().item()
    assert float(table(out)[1][2]) == pytest.approx(want, rel=CLOSE)
    assert main(["score", path, "a.txt"]) == 2
    assert "pass --heads" in capsys.readouterr().err


def test_score_opens_a_renamed_evo_2_file(command, capsys):
    Path("mine.pt").symlink_to(shared("golden/evo2-lm/evo2_7b.pt"))
    expected = load_file(shared("golden/evo2-lm/expected.safetensors"))
    Path("a.fa").write_bytes(b">a\n" + bytes(expected["input_ids"][0].tolist()))
    _, (_, tokens, total, *_) = table(command("score", "mine.pt", "a.fa", "--rotary-scale", "128"))
    assert float(total) / int(tokens) == pytest.approx(expected["score"].item(), rel=CLOSE)
    assert main(["score", "mine.pt", "a.fa"]) == 2
    assert "pass --rotary-scale" in capsys.readouterr().err
    Path("short.fa").write_text(">a\nAC\n")
    assert main(["score", str(Path("mine.pt").rename("evo2_40b.pt")), "short.fa"]) == 0
    assert capsys.readouterr().err.startswith("hyenakit: warning: evo2_40b.pt: Evo 2's 1B, 20B")


def test_an_empty_record_keeps_its_row(command):
    write_json_lines(Path("a.jsonl"), ["", "x" * 20, "", "x"])
    rows = table(command("score", "model", "a.jsonl"))[1:]
    assert [row[1] for row in rows] == ["0", "19", "0", "0"]
    assert [float(row[2]) == 0 for row in rows] == [True, False, True, True]


def test_scoring_a_longer_record_takes_no_more_memory(command, monkeypatch):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", 512)
    small_model(["h3"]).save("model")
    peaks = []
    for length in (1536, 4096):
        Path("a.fa").write_text(">a\n" + "A" * length)
        with PeakMemory() as memory:
            command("score", "model", "a.fa")
        peaks.append(memory.peak)
    assert peaks[1] <= peaks[0]


def test_names_stay_text_on_one_line(command):
    names = ["=1+1", "a\tb\nc", "\x1b[2J", '"quoted', "[bold]é"]
    rows = (json.dumps({"name": name, "text": "ab"}) for name in names)
    Path("a.jsonl").write_text("\n".join(rows))
    got = [name for name, _, _ in table(command("score", "model", "a.jsonl"))[1:]]
    assert got == ["'=1+1", r"a\tb\nc", r"\x1b[2J", '"quoted', "[bold]é"]


@pytest.mark.parametrize(
    ("pool", "causal"), [*((pool, True) for pool in (*POOLED, "none")), ("mean", False)]
)
def test_embed_saves_what_each_record_gives_alone(command, pool, causal):
    if not causal:
        small_model(["hyena"], mixers=BIDIRECTIONAL).save("model")
    out = command("embed", "model", "a.fa", "-o", "out.npy", "--pool", pool)
    assert table(out) == [["name", "tokens"], *([k, str(len(v))] for k, v in RECORDS.items())]
    rows = (lambda x: x) if pool == "none" else lambda x: POOLED[pool](x)[None]
    backbone = exact().backbone
    want = torch.cat([rows(backbone(as_ids(text))[0]) for text in RECORDS.values()])
    got = torch.from_numpy(np.load("out.npy"))
    torch.testing.assert_close(got, want.float(), atol=5 * CLOSE, rtol=0)


def test_an_interrupted_embed_leaves_no_file(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(chunks, "features", interrupt)
    assert main(["embed", "model", "a.fa", "-o", "out.npy"]) == 130
    assert not Path("out.npy").exists()


def test_greedy_generation_takes_the_likeliest_tokens_until_the_stop(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # bf16 may reorder close ones.
    model = small_model(["h3"], vocab_size=len(WORDS))
    model.tokenizer = JsonTokenizer.from_file(write_tokenizer(Path("tokenizer.json")))
    model.save("words")
    model, ids = exact("words"), [301, 304]
    for _ in range(4):
        ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    generate = partial(command, "generate", "words", "--prompt", "the fox", "-n", "4")
    for greedy in (["--temperature", "0"], ["--top-k", "1"], ["--top-p", "1e-6"]):
        assert generate(*greedy).split() == [WORDS[i] for i in ids]
    stopped = generate("--top-k", "1", "--stop-token", str(ids[4]))
    assert stopped.split() == [WORDS[i] for i in ids[: ids.index(ids[4], 2)]]


def test_a_seed_decides_the_text_which_is_safe_to_print(command):
    generate = partial(command, "generate", "model", "--prompt", "\x1b[2Jé", "-n", "8")
    first = generate("--seed", "1")
    assert first == generate("--seed", "1") != generate("--seed", "2")
    assert generate() != generate()
    assert first.startswith(r"\x1b[2Jé")
    assert first == printable(first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score absent a.fa", "no model at absent"),
        ("score . a.fa", "did you mean model?"),
        ("score model absent\x1b.fa", r"absent\x1b.fa does not exist"),
        ("score model bad.fa", "line 4: '7' is not a residue"),
        (
            "score short a.fa",
            "long has 49 tokens, past the model's max_length=12; pass --window 12",
        ),
        ("score short a.fa --window 13", "pass --window 12"),
        ("score both a.fa", "both is bidirectional"),
        ("score model a.fa --heads 4", "--heads does not apply to a hyenakit folder"),
        ("score ids a.fa", "the model has no tokenizer"),
        ("embed model gap.fa -o out.npy", "b in gap.fa has no tokens to pool"),
        ("embed model a.fa -o a.fa", "cannot write to a.fa: File exists"),
        ("embed model a.fa -o absent/out.npy", "cannot write to absent/out.npy"),
        ("generate ids --prompt a", "ids has no tokenizer"),
        ("generate model --prompt=", "--prompt must hold at least one token"),
        ("generate model --prompt \udce9", "--prompt is not UTF-8"),
        ("generate short --prompt thirteenbytes", "13 tokens, past the model's max_length=12"),
        ("generate model --prompt a --top-p 2", "top_p must be above 0 and at most 1"),
        ("generate model --prompt a --stop-token 256", "--stop-token must be from 0 to 255"),
    ],
)
def test_bad_input_gets_a_short_error_and_changes_no_file(arguments, message, capsys):
    models = {
        "short": partial(small_model, ["hyena"]),
        "both": partial(small_model, ["hyena"], mixers=BIDIRECTIONAL),
        "ids": partial(small_model, ["se"], vocab_size=4),
    }
    for name in models.keys() & arguments.split():
        models[name]().save(name)
    Path("bad.fa").write_text(">a\nAC\n>b\nA7\n")
    Path("gap.fa").write_text(">a\nAC\n>b\n")
    before = {path: path.stat().st_size for path in Path().iterdir()}
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, message in err, len(err) < 200) == ("", True, True), err
    assert {path: path.stat().st_size for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "option"), [("generate", "--prompt"), ("score", "--window"), ("embed", "--pool")]
)
def test_help(name, option, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert option in capsys.readouterr().out


def test_a_classifier_embeds_like_its_backbone_but_neither_generates_nor_scores(command, capsys):
    hyenakit.models.SequenceClassifier(hyenakit.load("model").backbone, 2).save("classifier")
    for folder in ("model", "classifier"):
        command("embed", folder, "a.fa", "-o", f"{folder}.npy")
    assert np.array_equal(np.load("classifier.npy"), np.load("model.npy"))
    for arguments in (["generate", "classifier", "--prompt=A"], ["score", "classifier", "a.fa"]):
        assert main(arguments) == 2
        assert "classifier is a SequenceClassifier" in capsys.readouterr().err


def test_generate_prints_each_token_before_it_draws_the_next(capsys, monkeypatch):
    printed = []

    def draw(*_, **__):
        for token in b"a\r\nb\r":
            yield torch.tensor([[token]])
            printed.append(capsys.readouterr().out)

    monkeypatch.setattr("hyenakit.cli.generate.stream_tokens", draw)
    assert main(["generate", "model", "--prompt=A"]) == 0
    assert [*printed, capsys.readouterr().out] == ["Aa", "", "\n", "b", "", "\\r\n"]


def test_generate_draws_no_id_past_the_tokenizer(capsys):
    """Decoding any of the 3,840 padding ids would fail."""
    model = small_model(["se"], vocab_size=4096)
    model.tokenizer = hyenakit.models.ByteTokenizer()
    model.save("padded")
    assert main(["generate", "padded", "--prompt=A", "-n", "6", "--seed=0"]) == 0
    assert capsys.readouterr().out.startswith("A")
