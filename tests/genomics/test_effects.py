import gc
from functools import partial
from statistics import fmean

import pytest
from Bio.Seq import reverse_complement

from hyenakit import layers
from hyenakit.errors import InputError
from hyenakit.genomics import Effect, Reference, Variant, effects, read_variants, score_variants
from hyenakit.inference import chunks
from tests.genomics.genomes import (
    GENOME,
    as_ids,
    bases,
    dna_tokenizer,
    exact,
    fasta,
    per_token,
    write,
)
from tests.models.builders import MIXERS, RunningMean, small_model
from tests.support import PeakMemory

G = GENOME["chr1"]
OTHER = {"A": "CGT", "C": "AGT", "G": "ACT", "T": "ACG"}
KINDS = MIXERS | {"own": RunningMean, "full": partial(layers.Attention, heads=2)}


def swap(index, which=0):
    return OTHER[G[index]][which]


# POS, REF, ALT, and the two windows of 12 bases, cut by hand.
BY_HAND = [
    *((101, G[100], b, G[94:106], G[94:100] + b + G[101:106]) for b in OTHER[G[100]]),
    (101, G[100], G[100] + "TT", G[94:106], G[94:101] + "TT" + G[101:104]),
    (101, G[100:104], G[100], G[94:106], G[94:101] + G[104:109]),
    (51, G[50:52], swap(50) + swap(51), G[44:56], G[44:50] + swap(50) + swap(51) + G[52:56]),
    (51, G[50:53], swap(50) + "A", G[44:56], G[44:50] + swap(50) + "A" + G[53:57]),
    (51, G[50], G[50] + "CA" * 20, G[44:56], G[44:51] + "CACAC"),  # Longer than the window.
    (51, G[50:90], G[50], G[44:56], G[44:51] + G[90:95]),
    (1, G[0], swap(0), G[:12], swap(0) + G[1:12]),  # The contig's start.
    (1, G[:3], G[2], G[:12], G[2:14]),
    (3, G[2], G[2] + "GG", G[:12], G[:3] + "GG" + G[3:10]),
    (200, G[199], swap(199), G[193:], G[193:199] + swap(199)),  # Its end.
    (197, G[196], G[196] + "TT", G[190:], G[190:197] + "TT" + G[197]),
    (197, G[196:199], G[196], G[190:198], G[190:197] + G[199]),
    (197, G[196], swap(196), G[190:], G[190:196] + swap(196) + G[197:]),
]
VARIANTS = [Variant("chr1", pos, ".", ref, alt) for pos, ref, alt, *_ in BY_HAND]


@pytest.fixture
def reference():
    with Reference(write("genome.fa", fasta())) as reference:
        yield reference


def figures(*arguments, **options):
    return [effect.delta_log_likelihood for effect in score_variants(*arguments, **options)]


def by_hand(score, strands):
    turns = [str, reverse_complement][:strands]
    return [fmean(score(f(alt)) - score(f(ref)) for f in turns) for *_, ref, alt in BY_HAND]


@pytest.mark.parametrize(
    ("pattern", "strands"),
    [(["hyena", "attention"], 2), (["h3", "li"], 1), (["se", "own"], 2)],
    ids=["both strands", "one strand", "no state"],
)
def test_it_equals_score_on_windows_cut_by_hand(reference, pattern, strands):
    model = small_model(pattern, mixers=KINDS)
    got = figures(model, reference, VARIANTS, window=12, both_strands=strands == 2)
    wide = exact(model)
    assert got == pytest.approx(by_hand(lambda x: per_token(wide, x).sum(), strands), abs=2e-5)
    want = by_hand(lambda text: model.score(as_ids(model, text)).double().sum().item(), strands)
    assert got == pytest.approx(want, abs=2e-5)
    assert min(map(abs, got)) > 1e-3


@pytest.mark.parametrize("chunk", [8, 40])
def test_any_size_of_batch_and_tokens_of_several_bases(reference, monkeypatch, chunk):
    monkeypatch.setattr(chunks, "TOKENS_IN_A_CHUNK", chunk)
    model = small_model(["full"], mixers=KINDS, vocab_size=8)
    model.tokenizer = dna_tokenizer("AC", "GG")
    wide = exact(model)
    want = by_hand(lambda text: per_token(wide, text).sum(), 2)
    assert figures(model, reference, VARIANTS, window=12) == pytest.approx(want, abs=2e-5)


def test_an_odd_window_and_a_contig_shorter_than_it(reference):
    model, short = small_model(["se"]), GENOME["chr2"]
    variants = [VARIANTS[0], Variant("2", 5, ".", short[4:6].lower(), short[4].lower())]
    pairs = [(G[94:107], G[94:100] + swap(100) + G[101:107]), (short[:8], short[:5] + short[6:])]
    wide = exact(model)
    want = [(per_token(wide, alt) - per_token(wide, ref)).sum().item() for ref, alt in pairs]
    got = figures(model, reference, variants, window=13, both_strands=False)
    assert got == pytest.approx(want, abs=2e-5)


def test_what_precedes_a_site_is_read_once_on_each_strand(reference, monkeypatch):
    monkeypatch.setattr(effects, "ALLELES_AHEAD", 2)
    model, seen = small_model(["se"]), []
    model.backbone.embedding.register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    variants = [Variant("1", i + 1, ".", G[i], b) for i in (70, 100, 130) for b in OTHER[G[i]]]
    figures(model, reference, variants, window=64)
    # Of 63 inputs, the 30 that precede the site's neighbour on both strands are shared by four.
    assert sum(seen) == 3 * 2 * (30 + 4 * 33)


def test_a_row_without_a_figure_says_why(reference, caplog):
    rows = {
        ("chr1", 101, G[100], swap(100)): "ok",
        ("chr1", 101, G[100], G[100]): "ok",
        ("chr9", 101, G[100], "A"): "unknown_contig",
        ("chr1", 0, "A", "C"): "outside_contig",
        ("chr1", 200, G[199] + "A", "C"): "outside_contig",
        ("chr1", 101, swap(100), G[100]): "ref_mismatch",
        ("chr1", 101, G[100], "."): "no_alt",
        **{
            ("chr1", 101, G[100], alt): "symbolic_allele"
            for alt in ["<DEL>", "<*>", "*", "G]chr2:5]", "[2:5[G", "G.", "G]x"]
        },
        ("chr1", 101, G[100], "N"): "not_acgt",
        ("chr1", 101, "-", "A"): "not_acgt",
        ("MT", 31, "N", "A"): "not_acgt",
        ("MT", 30, GENOME["chrM"][29], "AA"): "ok",
    }
    variants = [Variant(chrom, pos, ".", ref, alt) for chrom, pos, ref, alt in rows]
    results = list(score_variants(small_model(["se"]), reference, variants, window=12))
    assert [(x.variant, x.status) for x in results] == [*zip(variants, rows.values(), strict=True)]
    assert all((x.delta_log_likelihood is None) == (x.status != "ok") for x in results)
    assert results[1].delta_log_likelihood == 0
    assert not caplog.text


def test_a_wrong_assembly_is_reported_early_and_at_the_end(reference, caplog, monkeypatch):
    monkeypatch.setattr(effects, "EARLY_VERDICT", 10)
    model, other = small_model(["se"]), bases(40, seed=9)
    variants = [Variant("chr1", i + 1, ".", base, "AA") for i, base in enumerate(other)]
    figures(model, reference, variants, window=4)
    wrong = [base != G[i] for i, base in enumerate(other)]
    assert f"in {sum(wrong[:10])} of the first 10 alleles" in caplog.messages[0]
    assert f"in {sum(wrong)} of 40 alleles, so it is probably the wrong ass" in caplog.messages[1]
    figures(model, reference, [Variant("NC_000001.11", 1, ".", "A", "C")])
    assert "lacks the contig of 1 of 1" in caplog.messages[2]


def masked_model(vocab_size=257):
    model = small_model(
        ["both"], mixers={"both": partial(MIXERS["hyena"], causal=False)}, vocab_size=vocab_size
    )
    model.tokenizer = small_model(["se"]).tokenizer
    return model


def test_a_masked_model_gives_the_log_ratio_at_the_site(reference):
    model = masked_model()
    wide = exact(model)

    def ratio(ref, alt):
        ref, alt = as_ids(wide, ref), as_ids(wide, alt)
        logs = wide(ref.masked_fill(ref != alt, 256))[0].log_softmax(-1)
        return (logs.gather(1, alt.T) - logs.gather(1, ref.T)).sum().item()

    results = score_variants(model, reference, VARIANTS)  # The window is its max_length, 12.
    for (variant, figure, status), (*_, ref, alt) in zip(results, BY_HAND, strict=True):
        if len(variant.ref) == len(variant.alt):
            want = fmean([ratio(ref, alt), ratio(*map(reverse_complement, (ref, alt)))])
            assert (figure, status) == (pytest.approx(want, abs=2e-5), "ok")
        else:
            assert (figure, status) == (None, "not_substitution")


def test_models_and_windows_that_cannot_be_used(reference):
    merging = masked_model()
    merging.tokenizer = dna_tokenizer("AC")
    for model, window, message in [
        (small_model(["hyena"]), 13, "max_length=12, got 13"),
        (small_model(["se"]), 1, "2 or more"),
        (small_model(["se"], vocab_size=9), 8, "no tokenizer"),
        (masked_model(256), 8, "no spare id"),
        (merging, 8, "a token of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            score_variants(model, reference, [], window=window)


def test_ten_times_the_variants_take_ten_times_the_work_and_no_more_memory(reference, monkeypatch):
    monkeypatch.setattr(effects, "ALLELES_AHEAD", 12)
    model, tokens = small_model(["full"], mixers=KINDS), []
    model.backbone.embedding.register_forward_hook(lambda _, x, y: tokens.append(x[0].numel()))
    rows = (f"1\t{i + 1}\t.\t{G[i]}\t{','.join(OTHER[G[i]])}\n" for i in range(80, 120))
    variants = read_variants(write("v.vcf", "".join(rows)))
    costs = []
    with PeakMemory() as tensors:
        for done, _ in enumerate(score_variants(model, reference, variants, window=64), start=1):
            if done in (12, 120):
                gc.collect()
                held = sum(type(x) in (Variant, Effect, effects.Pair) for x in gc.get_objects())
                costs.append((sum(tokens), tensors.peak, held))
    (work, peak, held), tenfold = costs
    assert tenfold == (10 * work, peak, pytest.approx(held, abs=1))
