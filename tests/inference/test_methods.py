"""`generate`, `score` and `embed`, held to plain forward passes of each sequence alone."""

from functools import partial
from itertools import islice

import pytest
import torch

from hyenakit import layers
from hyenakit.inference import Sampler, chunks, stream_tokens
from hyenakit.inference.sampling import in_bulk
from hyenakit.models import SequenceClassifier
from tests.models.builders import MIXERS, POOLED, RunningMean, random_ids, small_model
from tests.support import DEVICE, relative_error

OWN = {"own": RunningMean, **MIXERS}
PATTERNS = [list(MIXERS), ["own", "h3"]]


def padded(ids):
    """Row 0 is padded on the left and row 1 on the right, with an id that does not exist."""
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, :3] = mask[1, -2:] = False
    return ids.masked_fill(~mask, -100), mask


def greedy(model, ids, count, context):
    for _ in range(count):
        ids = torch.cat([ids, model(ids[:, -context:])[:, -1:].argmax(-1)], 1)
    return ids


def test_advance_equals_one_forward_pass():
    model, ids = small_model(), random_ids()
    state, pieces = model.init_state(2, 9), []
    for chunk in ids.split([5, 1, 3], 1):
        logits, state = model.advance(chunk, state.clone())
        pieces.append(logits)
    assert relative_error(torch.cat(pieces, 1), model(ids)) < 1e-4


def test_a_mixer_without_a_state_is_named():
    with pytest.raises(TypeError, match="RunningMean has no init_state"):
        small_model(["own"], mixers=OWN).init_state(1)


@pytest.mark.parametrize(
    ("pattern", "context"),
    [(["h3", "attention", "mr", "s4d"], 99), (["hyena", "li"], 12), (["own", "h3"], 99)],
)
def test_greedy_generation_takes_the_best_token_given_what_fits(pattern, context):
    model, (ids, mask) = small_model(pattern, mixers=OWN), padded(random_ids(3, 5))
    got = model.generate(ids, 12, mask=mask, temperature=0)
    assert torch.equal(got[:, :5], ids)
    for row in range(3):
        want = greedy(model, ids[row, mask[row]][None], 12, context)
        assert torch.equal(got[row, 5:], want[0, -12:])
    assert torch.equal(model.generate(ids[2:], 12, temperature=0), got[2:])


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 4), ({"top_k": 3}, 3), ({"top_k": 9}, 4), ({"top_p": 0.75}, 2), ({"top_p": 0.01}, 1)],
    ids=str,
)
def test_samples_follow_the_tempered_softmax(options, kept):
    model = small_model(["se"], vocab_size=4)
    shares = torch.tensor([0.15, 0.5, 0.05, 0.3], device=DEVICE)
    model.head.register_forward_hook(lambda _, x, y: 0 * y + 0.4 * shares.log())
    prompt = random_ids(1, 2, vocab_size=4).expand(20_000, -1)
    drawn = model.generate(prompt, 1, temperature=0.4, **options)[:, -1]
    want = shares * (shares >= shares.topk(kept).values[-1])
    assert (drawn.bincount(minlength=4) / 20_000 - want / want.sum()).abs().max() < 0.015


@pytest.mark.parametrize("pattern", [["h3", "attention"], ["hyena"], ["masking"], ["own"]])
def test_the_samples_of_a_prompt_follow_one_another_and_it_is_read_once(pattern):
    model = small_model(pattern, mixers=OWN | {"masking": Masking})
    (ids, mask), read = padded(random_ids(2, 9)), []
    rows = [0, 0, 0, 1, 1, 1]
    model.backbone.embedding.register_forward_hook(lambda _, x, y: read.append(len(y)))
    got = model.generate(ids, 6, mask=mask, samples=3, seed=0)
    assert read[0] == (6 if pattern[0] in ("masking", "own") else 2)
    assert torch.equal(got, model.generate(ids[rows], 6, mask=mask[rows], seed=0))
    assert len(got.unique(dim=0)) == 6


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "top_p": 0.9}, {"temperature": 0}], ids=str)
def test_only_allowed_tokens_are_drawn(options):
    model, ids = small_model(["se"]), random_ids(1, 3)
    drawn = model.generate(ids, 1, allowed_tokens=b"TGCAA", samples=200, **options)[:, -1]
    best = sorted(b"ACGT", key=lambda token: -model(ids)[0, -1, token])
    assert set(drawn.tolist()) == set(best[: options.get("top_k", 1 if options else 4)])


@pytest.mark.parametrize("pattern", [["se"], ["own"]])
def test_logits_that_are_not_finite_are_an_error(pattern):
    model = small_model(pattern, mixers=OWN)
    model.head.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        model.generate(random_ids(), 12, top_p=0.9)


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    model, ids = small_model(["h3"]), random_ids()
    first, other = (model.generate(ids, 5, seed=seed) for seed in (1, 2))
    torch.manual_seed(3)
    assert torch.equal(model.generate(ids, 5, seed=1), first)
    assert not torch.equal(first, other)
    after = random_ids()
    torch.manual_seed(3)
    assert torch.equal(random_ids(), after)


def test_rows_repeat_the_stop_token_until_all_have_drawn_it():
    model, ids = small_model(["se"], vocab_size=4), random_ids(3, 2, vocab_size=4)
    free, stopped = (model.generate(ids, 60, seed=0, stop_token=t)[:, 2:] for t in (None, 3))
    ends = [row.index(3) for row in free.tolist()]
    assert len(set(ends)) > 1
    for row, got, end in zip(free.tolist(), stopped.tolist(), ends, strict=True):
        assert got == row[:end] + [3] * (max(ends) + 1 - end)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (0, {}, "at least one token"),
        (2, {"mask": torch.zeros(1, 2, device=DEVICE)}, "at least one token"),
        (13, {}, "13 tokens, past max_length=12"),
        (2, {"max_new_tokens": -1}, "max_new_tokens"),
        (2, {"temperature": -1.0}, "temperature"),
        (2, {"top_k": 0}, "top_k"),
        (2, {"top_p": 0}, "top_p"),
        (2, {"stop_token": 256}, "stop_token"),
        (2, {"samples": 0}, "samples"),
        (2, {"allowed_tokens": []}, "allowed_tokens"),
        (2, {"allowed_tokens": [3, 256]}, "allowed_tokens"),
    ],
)
def test_generate_refuses_bad_arguments(length, options, message):
    with pytest.raises(ValueError, match=message):
        small_model(["hyena"]).generate(random_ids(1, length), **{"max_new_tokens": 1} | options)


@pytest.mark.parametrize(("pattern", "chunk"), [(0, None), (0, 1), (0, 4), (1, None)])
def test_scores_and_features_are_those_of_each_row_alone(pattern, chunk, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_AT_ONCE", 5 * 256)
    model, (ids, mask) = small_model(PATTERNS[pattern], mixers=OWN), padded(random_ids(3, 9))
    scores = model.score(ids, mask=mask, chunk=chunk)
    x = model.embed(ids, mask=mask, chunk=chunk)
    vectors = {pool: model.embed(ids, mask=mask, chunk=chunk, pool=pool) for pool in chunks.POOLS}
    scored = mask[:, :-1] & mask[:, 1:]
    assert not scores[~scored].any()
    assert not x[~mask].any()
    for row in range(3):
        alone = ids[row, mask[row]]
        want = model(alone[None])[0].double().log_softmax(-1)[range(len(alone) - 1), alone[1:]]
        assert relative_error(scores[row, scored[row]], want) < 1e-4
        want = model.backbone(alone[None])[0]
        assert relative_error(x[row, mask[row]], want) < 1e-4
        for pool, got in vectors.items():
            assert relative_error(got[row], POOLED[pool](want)) < 1e-4


@pytest.mark.parametrize("chunk", [None, 1, 4])
@pytest.mark.parametrize("pattern", [list(MIXERS), ["masking", "h3"]], ids=["ours", "own-state"])
def test_a_gap_in_a_mask_ends_a_document(pattern, chunk):
    model = small_model(pattern, mixers=MIXERS | {"masking": Masking}, learned_positions=9)
    ids, want = random_ids(2, 9), torch.zeros(2, 9, 8, device=DEVICE)
    mask = torch.tensor([[1, 1, 0, 1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 0, 1, 1, 0]], device=DEVICE)
    for row, start, stop in [(0, 0, 2), (0, 3, 5), (0, 7, 9), (1, 1, 5), (1, 6, 8)]:
        want[row, start:stop] = model.backbone(ids[row, None, start:stop])[0]
    assert relative_error(model.embed(ids, mask=mask, chunk=chunk), want) < 1e-4
    scores = model.head(want).log_softmax(-1)[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    scores = scores * mask[:, :-1] * mask[:, 1:]
    assert relative_error(model.score(ids, mask=mask, chunk=chunk), scores) < 1e-4
    classifier = SequenceClassifier(model.backbone, 2)
    means = want.sum(1) / mask.sum(1, keepdim=True)
    assert relative_error(classifier(ids, mask=mask), classifier.head(means)) < 1e-4


class Masking(layers.HyenaSE):
    """Its state cannot be reset."""

    def init_state(self, batch, max_length):
        return [super().init_state(batch, max_length)]

    def advance(self, x, state, mask=None):
        y, inner = super().advance(x, state[0], mask=mask)
        return y, [inner]


def test_tokens_stream_one_by_one_from_any_sampler():
    model, ids = small_model(["h3"]), random_ids()
    tokens = stream_tokens(model, ids, 10**9, sample=lambda logits: logits.argmax(1, keepdim=True))
    got = torch.cat([ids, *islice(tokens, 4)], 1)
    assert torch.is_grad_enabled()
    assert torch.equal(got, greedy(model, ids, 4, 99))


@pytest.mark.parametrize(
    ("tokens", "shapes"), [(8, [(1, 8), (1, 1)] * 3), (20, [(2, 9), (1, 9)])], ids=["long", "many"]
)
def test_a_large_input_is_cut_by_rows_and_then_by_positions(monkeypatch, tokens, shapes):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", tokens)
    model, ids, seen = small_model(["h3"]), random_ids(3, 10), []
    want = -torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], reduction="none")
    assert relative_error(model.embed(ids, pool="mean"), model.backbone(ids).mean(1)) < 1e-4
    model.backbone.embedding.register_forward_hook(lambda _, x, y: seen.append(y.shape[:2]))
    assert relative_error(model.score(ids), want) < 1e-4
    assert seen == shapes


def test_a_temperature_below_the_range_of_float32_is_greedy():
    model, ids = small_model(["se"]), random_ids()
    cold, greedy = (model.generate(ids, 2, temperature=t) for t in (1e-50, 0))
    assert torch.equal(cold, greedy)


@pytest.mark.parametrize("length", [0, 1])
def test_too_few_tokens_have_no_scores(length):
    assert small_model().score(random_ids(2, length)).shape == (2, 0)


def test_a_bidirectional_model_neither_scores_nor_generates():
    mixers = {"both": partial(layers.Attention, heads=2, causal=False)}
    model, ids = small_model(["both"], mixers=mixers), random_ids()
    with pytest.raises(ValueError, match="score needs a causal model"):
        model.score(ids)
    with pytest.raises(ValueError, match="generate needs a causal model"):
        model.generate(ids, 1)
    assert torch.equal(model.embed(ids, chunk=2), model.backbone(ids))


def test_noise_drawn_in_bulk_is_fresh_for_each_token_and_row():
    shares, count = torch.tensor([0.5, 0.3, 0.2], device=DEVICE), 3000
    sample = in_bulk(Sampler())
    ids = torch.cat([sample(shares.log().expand(2, -1)) for _ in range(count)], 1)
    for pairs in (
        3 * ids[0] + ids[1],
        3 * ids[0, 1:] + ids[0, :-1],
        3 * ids[0, 64:] + ids[0, :-64],
    ):
        assert (pairs.bincount() / len(pairs) - shares.outer(shares).flatten()).abs().max() < 0.03
