"""How much likelier a model finds each allele of a variant than the reference."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from hyenakit.data.tokens import Encoder, Vocabulary
from hyenakit.errors import InputError
from hyenakit.genomics.reference import Reference
from hyenakit.genomics.strands import check_a_token_a_base, reverse_complement
from hyenakit.genomics.vcf import MISSING, Variant, is_symbolic
from hyenakit.inference import chunks, record_features
from hyenakit.inference.forks import score_forks
from hyenakit.inference.records import CHUNKS_AHEAD
from hyenakit.models import LanguageModel

log = logging.getLogger(__name__)

WINDOW = 8192
ALLELES_AHEAD = 64
EARLY_VERDICT = 1000  # Alleles, after which a wrong assembly is reported without waiting.
ACGT = re.compile("[ACGT]+")


class Effect(NamedTuple):
    """A variant's figure in nats if `status` is "ok". Any other status says why it is None."""

    variant: Variant
    delta_log_likelihood: float | None
    status: str


class Pair(NamedTuple):
    """A window of the reference, and one of equal length with an allele in it."""

    ref: str
    alt: str


def score_variants(
    model: LanguageModel,
    reference: Reference,
    variants: Iterable[Variant],
    *,
    window: int | None = None,
    both_strands: bool = True,
    progress: Callable[[int], object] | None = None,
) -> Iterator[Effect]:
    """An `Effect` for each of any number of variants, in their order.

    The figure is the log-likelihood of a window with the allele in it, less that of the reference.
    A masked model gives the log-ratio of the two alleles at the hidden site.

    Args:
        window: its bases, of which half precede the allele. The default is 8,192, or the model's
            `max_length` if that is less.
        both_strands: average with the figure of the windows' reverse complements.
        progress: called with each number of variants that is done.
    """
    window = checked_window(model, window)
    if model.tokenizer is None:
        raise InputError("the model has no tokenizer, so it cannot read bases")
    if not model.backbone.causal:
        check_a_token_a_base(model, "scoring variants with a masked model")
        if model.tokenizer.vocab_size >= model.backbone.vocab_size:
            raise InputError("the model is bidirectional, but has no spare id to hide a base with")
    return _effects(model, reference, variants, window, both_strands, progress)


def checked_window(model: LanguageModel, window: int | None) -> int:
    limit = model.backbone.max_length
    if window is None:
        return min(WINDOW, limit or WINDOW)
    if window < 2 or window > (limit or window):
        most = "or more" if limit is None else f"to the model's max_length={limit}"
        raise InputError(f"the window must be from 2 {most}, got {window}")
    return window


def _effects(
    model: LanguageModel,
    reference: Reference,
    variants: Iterable[Variant],
    window: int,
    both_strands: bool,
    progress: Callable[[int], object] | None,
) -> Iterator[Effect]:
    causal, statuses = model.backbone.causal, Counter[str]()
    encoder = Encoder(Vocabulary(model.backbone.vocab_size, model.tokenizer))
    ahead = min(ALLELES_AHEAD, CHUNKS_AHEAD * chunks.default_chunk(window))
    for batch in _whole_sites(variants, ahead):
        verdicts = [_status(reference, variant, causal) for variant in batch]
        strands = {
            variant: _strands(_cut(reference, variant, window), both_strands)
            for variant, status in zip(batch, verdicts, strict=True)
            if status == "ok"
        }
        pairs = list(dict.fromkeys(pair for both in strands.values() for pair in both))
        figures = (_likelihood_ratios if causal else _masked_ratios)(model, encoder, pairs)
        for variant, status in zip(batch, verdicts, strict=True):
            statuses[status] += 1
            if statuses.total() == EARLY_VERDICT:
                _doubt_the_reference(statuses, "the first ")
            figure = fmean(figures[pair] for pair in strands[variant]) if status == "ok" else None
            yield Effect(variant, figure, status)
        if progress is not None:
            progress(len(batch))
    _doubt_the_reference(statuses, "")
    if encoder.unknown:
        log.warning("%s", encoder.warning())


def _whole_sites(variants: Iterable[Variant], size: int) -> Iterator[list[Variant]]:
    """Runs of about `size`. A site's rows stay together, unless they would double it."""
    batch: list[Variant] = []
    for variant in variants:
        if len(batch) >= size and (variant[:2] != batch[-1][:2] or len(batch) >= 2 * size):
            yield batch
            batch = []
        batch.append(variant)
    yield batch


def _status(reference: Reference, variant: Variant, takes_indels: bool) -> str:
    start, ref, alt = variant.pos - 1, variant.ref.upper(), variant.alt.upper()
    if (contig := reference.find(variant.chrom)) is None:
        return "unknown_contig"
    if not 0 <= start <= reference.lengths[contig] - len(ref):
        return "outside_contig"
    if ACGT.fullmatch(ref) and reference.fetch(contig, start, start + len(ref)) != ref:
        return "ref_mismatch"
    if alt in (MISSING, ""):
        return "no_alt"
    if is_symbolic(variant):
        return "symbolic_allele"
    if not (ACGT.fullmatch(ref) and ACGT.fullmatch(alt)):
        return "not_acgt"
    return "ok" if takes_indels or len(ref) == len(alt) else "not_substitution"


def _cut(reference: Reference, variant: Variant, window: int) -> Pair:
    site = variant.pos - 1
    start, after = max(0, site - window // 2), site + len(variant.ref)
    ref = reference.fetch(variant.chrom, start, start + window)
    alt = ref[: site - start] + variant.alt.upper()
    alt += reference.fetch(variant.chrom, after, after + window - len(alt))
    length = min(len(ref), len(alt))  # With unequal lengths, any deletion would look good.
    return Pair(ref[:length], alt[:length])


def _strands(pair: Pair, both: bool) -> list[Pair]:
    return [pair, Pair(*map(reverse_complement, pair))] if both else [pair]


def _likelihood_ratios(
    model: LanguageModel, encoder: Encoder, pairs: list[Pair]
) -> dict[Pair, float]:
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    records = [encoder.encode_text(text).astype(encoder.dtype) for text in texts]
    scores = dict(zip(texts, score_forks(model, records), strict=True))
    return {pair: scores[pair.alt] - scores[pair.ref] for pair in pairs}


@torch.no_grad()
def _masked_ratios(model: LanguageModel, encoder: Encoder, pairs: list[Pair]) -> dict[Pair, float]:
    """The bases that differ are hidden together. Alleles that hide the same share a pass."""
    hidden: dict[bytes, list[tuple[Pair, np.ndarray, np.ndarray]]] = {}
    for pair in pairs:
        ref, alt = map(encoder.encode_text, pair)
        sites = np.flatnonzero(ref != alt)
        alleles = np.stack([ref[sites], alt[sites]], axis=1)
        ref[sites] = model.backbone.vocab_size - 1
        hidden.setdefault(ref.tobytes(), []).append((pair, sites, alleles))
    figures, device = {}, chunks.device_of(model)
    pieces = record_features(model, (np.frombuffer(ids, np.int64) for ids in hidden))
    for piece, sharing in zip(pieces, hidden.values(), strict=True):
        for pair, sites, alleles in sharing:
            logits = model.head(piece.x[sites].to(device)).cpu().double()
            of_ref, of_alt = logits.gather(1, torch.from_numpy(alleles)).sum(0).tolist()
            figures[pair] = of_alt - of_ref
    return figures


def _doubt_the_reference(statuses: Counter[str], which: str) -> None:
    total, unknown = statuses.total(), statuses["unknown_contig"]
    failed = statuses["ref_mismatch"] + statuses["outside_contig"]
    if 2 * failed > total - unknown:
        log.warning(
            f"REF does not match the reference in {failed:,} of {which}{total:,} alleles, so it is "
            "probably the wrong assembly. Then the other rows match only by chance."
        )
    if 2 * unknown > total:
        log.warning(
            f"The reference lacks the contig of {unknown:,} of {which}{total:,} alleles. "
            "It names its contigs otherwise, or is probably the wrong assembly."
        )
