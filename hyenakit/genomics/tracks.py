"""The log-probability of each base, and its bedGraph."""

from collections.abc import Iterable, Iterator
from itertools import tee
from typing import IO, NamedTuple

import numpy as np

from hyenakit.data.terminal import printable
from hyenakit.genomics.regions import Region
from hyenakit.genomics.strands import check_a_token_a_base, other_strand
from hyenakit.inference.records import Progress, Record, token_arrays, token_scores
from hyenakit.models import LanguageModel

LINES_AT_ONCE = 2**16


class Track(NamedTuple):
    """A record's score, and each base's float32 log-probability: NaN if nothing precedes it."""

    log_likelihood: float
    per_base: np.ndarray


def score_tracks(
    model: LanguageModel,
    records: Iterable[Record],
    *,
    window: int | None = None,
    both_strands: bool = False,
    progress: Progress = None,
) -> Iterator[Track]:
    """A `Track` for each record. The arguments are as in `inference.score_records`.

    For `per_base`, windows overlap by half, so that a base has half a window before it wherever
    the record does. With `both_strands` it is the mean over those strands that give a figure.
    """
    check_a_token_a_base(model, "a track")
    arrays = token_arrays(model, records)
    if not both_strands:
        return _tracks(model, arrays, window, progress)
    turned = other_strand(model)
    tracks = _tracks(model, (x for ids in arrays for x in (ids, turned(ids))), window, progress)
    return map(_averaged, tracks, tracks)


def write_bedgraph(file: IO[str], region: Region, per_base: np.ndarray) -> None:
    """A line for each base of a region that has a figure, in the order of the contig."""
    contig = "_".join(printable(region.contig).split())
    values = per_base[::-1] if region.strand == "-" else per_base
    for offset in range(0, len(values), LINES_AT_ONCE):
        part = values[offset : offset + LINES_AT_ONCE]
        known = np.flatnonzero(~np.isnan(part))
        rows = zip((region.start + offset + known).tolist(), part[known].tolist(), strict=True)
        file.writelines(f"{contig}\t{at}\t{at + 1}\t{value:.7g}\n" for at, value in rows)


def _tracks(
    model: LanguageModel, records: Iterable[np.ndarray], window: int | None, progress: Progress
) -> Iterator[Track]:
    """The windows of `score` are read, and then those that straddle their borders."""
    half = (window or 0) // 2

    def passes(ids: np.ndarray) -> list[np.ndarray]:
        return [ids, ids[half:]] if window and half and len(ids) > window + 1 else [ids]

    ahead, behind = tee(map(passes, records))
    every = (ids for parts in ahead for ids in parts)
    results = token_scores(model, every, window=window, progress=progress)
    for parts in behind:
        scores = next(results)
        total = float(scores.sum(dtype=np.float64))
        if window and len(parts) == 2:
            straddling = next(results)
            for start in range(window, len(scores), window):
                scores[start : start + half] = straddling[start - half : start]
        yield Track(total, np.insert(scores, 0, np.nan)[: len(parts[0])])


def _averaged(forward: Track, reverse: Track) -> Track:
    one, other = forward.per_base, reverse.per_base[::-1]
    mean = (one + other) / 2
    mean[:1], mean[-1:] = other[:1], one[-1:]
    return Track((forward.log_likelihood + reverse.log_likelihood) / 2, mean)
