"""Many records through a model: batched by length, with the results in the records' order.

A record is a text, which the model's tokenizer encodes, or one sequence of token ids. Records are
read a few chunks ahead, so there may be any number of them, and each stays on the host until its
turn. With `window`, a record is cut into runs of that many tokens that share no context.
`progress` is called with each number of tokens that has been run.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hyenakit.inference import chunks
from hyenakit.layers.checks import check_counts

if TYPE_CHECKING:
    from hyenakit.models import Backbone, LanguageModel, SequenceClassifier
    from hyenakit.models.model import Model

ROWS_IN_A_BATCH = 64
CHUNKS_AHEAD, WINDOWS_AHEAD = 4, 4096

Record = str | Sequence[int] | np.ndarray | Tensor
Progress = Callable[[int], object] | None


class Piece(NamedTuple):
    """The (positions, d_model) features `x` of record number `record`, from position `start` on."""

    record: int
    start: int
    x: Tensor


class Span(NamedTuple):
    """A run of the `tokens` of one record."""

    record: int
    tokens: np.ndarray
    start: int
    length: int

    def ids(self, shift: int = 0) -> np.ndarray:
        return self.tokens[self.start + shift :][: self.length]


Reduction = Callable[[list[Span], Tensor], Iterable[Any]]
"""From a batch and its features, padded on the right with anything, to a result for each row."""


@torch.no_grad()
def score_records(
    model: "LanguageModel",
    records: Iterable[Record],
    *,
    window: int | None = None,
    progress: Progress = None,
) -> Iterator[float]:
    """Each record's log-likelihood in nats: the sum, in float64, over all tokens but its first.

    Args:
        records: texts or sequences of token ids, of any number and length.
        window: cut each record into runs of this many tokens that share no context.
        progress: called with each number of tokens that has been run.
    """
    model._check_causal("score")

    def sums(batch: list[Span], x: Tensor) -> list[float]:
        return _next_token_scores(model, batch, x).sum(1, dtype=torch.float64).tolist()

    for results in _by_record(_run(model, records, sums, window, None, progress)):
        yield sum(score for _, score in results)


@torch.no_grad()
def token_scores(
    model: "LanguageModel",
    records: Iterable[Record],
    *,
    window: int | None = None,
    progress: Progress = None,
) -> Iterator[np.ndarray]:
    """For each record, the float32 log-probabilities that `score_records` adds up."""
    model._check_causal("score")

    def rows(batch: list[Span], x: Tensor) -> list[np.ndarray]:
        scores = _next_token_scores(model, batch, x).cpu().numpy()
        return [row[: len(span.ids(shift=1))] for span, row in zip(batch, scores, strict=True)]

    for results in _by_record(_run(model, records, rows, window, None, progress)):
        yield np.concatenate([scores for _, scores in results])


def _next_token_scores(model: "LanguageModel", batch: list[Span], x: Tensor) -> Tensor:
    """Zero where no token follows."""
    targets = padded([span.ids(shift=1) for span in batch], x.device)
    scores = chunks.log_probabilities(
        model.head, model.backbone.vocab_size, x[:, : targets.shape[1]], targets.clamp(min=0)
    )
    return scores.masked_fill(targets < 0, 0)


@torch.no_grad()
def embed_records(
    model: "Model",
    records: Iterable[Record],
    *,
    pool: str = "mean",
    layer: int | None = None,
    window: int | None = None,
    progress: Progress = None,
) -> Iterator[Tensor]:
    """Each record's float32 (d_model,) vector, on the CPU: its tokens' "mean", "last" or "max".

    `layer` is as in `model.embed`, and the rest as in `score_records`.
    """
    chunks.check_pool(pool)

    def vectors(batch: list[Span], x: Tensor) -> Tensor:
        if empty := [span.record for span in batch if span.length == 0]:
            raise ValueError(f"record {empty[0]} has no tokens to pool")
        lengths = torch.tensor([span.length for span in batch], device=x.device)
        real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return chunks.pooled([(slice(None), x.where(real[..., None], 0))], real, pool).cpu()

    for results in _by_record(_run(model, records, vectors, window, layer, progress)):
        mean, peak = torch.zeros((), dtype=torch.float64), torch.tensor(-torch.inf)
        for span, vector in results:
            mean = mean + vector.double() * (span.length / len(span.tokens))
            peak = peak.maximum(vector)
        yield {"mean": mean.float(), "last": vector, "max": peak}[pool]


@torch.no_grad()
def predict_records(
    model: "SequenceClassifier",
    records: Iterable[Record],
    *,
    window: int | None = None,
    progress: Progress = None,
) -> Iterator[Tensor]:
    """Each record's float32 (outputs,), on the CPU: the logits of classes, or predicted values.

    The arguments are as in `score_records`.
    """
    device = chunks.device_of(model)
    for vector in embed_records(model, records, pool=model.pool, window=window, progress=progress):
        yield model._of_pooled(vector[None].to(device))[0].float().cpu()


@torch.no_grad()
def record_features(
    model: "Model",
    records: Iterable[Record],
    *,
    layer: int | None = None,
    window: int | None = None,
    progress: Progress = None,
) -> Iterator[Piece]:
    """Every token's features, in order and on the CPU. A long record comes in several pieces.

    The arguments are as in `embed_records`.
    """

    def rows(batch: list[Span], x: Tensor) -> list[Tensor]:
        return [row[: span.length] for span, row in zip(batch, x.cpu(), strict=True)]

    for span, x in _run(model, records, rows, window, layer, progress):
        yield Piece(span.record, span.start, x)


def _by_record(results: Iterable[tuple[Span, Any]]) -> Iterator[Iterator[tuple[Span, Any]]]:
    return (group for _, group in groupby(results, key=lambda result: result[0].record))


def _run(
    model: "Model",
    records: Iterable[Record],
    reduce: Reduction,
    window: int | None,
    layer: int | None,
    progress: Progress,
) -> Iterator[tuple[Span, Any]]:
    """The spans that make up the records, in order, each with its result."""

    def results(batch: list[Span], x: Tensor) -> Iterable[Any]:
        reduced = reduce(batch, x)
        if progress is not None:
            progress(sum(span.length for span in batch))
        return reduced

    for ahead in _read_ahead(_windows(model, records, window)):
        done: dict[int, Any] = {}
        for indices in _batches([span.length for span in ahead]):
            batch = [ahead[i] for i in indices]
            done.update(zip(indices, results(batch, _together(model.backbone, batch, layer))))  # noqa: B905
        for i, span in enumerate(ahead):
            if i in done:
                yield span, done.pop(i)
                continue
            for here, x in chunks.features(model.backbone, span.ids()[None], layer=layer):
                part = span._replace(start=span.start + here.start, length=x.shape[1])
                yield from zip([part], results([part], x), strict=True)


def _windows(model: "Model", records: Iterable[Record], window: int | None) -> Iterator[Span]:
    """What the model reads as one sequence each. An empty record has one empty window."""
    if window is not None:
        check_counts(window=window)
    limit = model.backbone.max_length
    for index, tokens in enumerate(token_arrays(model, records)):
        size = min(window or len(tokens), len(tokens))
        if limit is not None and size > limit:
            raise ValueError(
                f"record {index} has {len(tokens):,} tokens, past the model's max_length={limit}; "
                f"pass window={limit} to read it in windows"
            )
        for start in range(0, len(tokens) or 1, size or 1):
            yield Span(index, tokens, start, min(size, len(tokens) - start))


def token_arrays(model: "Model", records: Iterable[Record]) -> Iterator[np.ndarray]:
    """The checked ids of each record."""
    if isinstance(records, str):
        raise TypeError("records must be a list or other iterable of records; for one, pass [text]")
    return (_tokens(model, index, record) for index, record in enumerate(records))


def _tokens(model: "Model", index: int, record: Record) -> np.ndarray:
    if isinstance(record, str):
        if model.tokenizer is None:
            raise ValueError(f"record {index} is text, but the model has no tokenizer; pass ids")
        record = model.tokenizer.encode(record)
    tokens = np.asarray(record.cpu() if isinstance(record, Tensor) else record)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ValueError(
            f"record {index} must be a text or one sequence of integer ids, "
            f"got {tokens.dtype} of shape {tokens.shape}"
        )
    vocab_size = model.backbone.vocab_size
    if tokens.size and not 0 <= int(tokens.min()) <= int(tokens.max()) < vocab_size:
        raise ValueError(f"record {index} has an id that is not from 0 to {vocab_size - 1}")
    return tokens if tokens.size else tokens.astype(np.int64)


def _read_ahead(windows: Iterable[Span]) -> Iterator[list[Span]]:
    ahead, tokens = [], 0
    for window in windows:
        ahead.append(window)
        tokens += window.length
        if tokens >= CHUNKS_AHEAD * chunks.TOKENS_IN_A_CHUNK or len(ahead) == WINDOWS_AHEAD:
            yield ahead
            ahead, tokens = [], 0
    yield ahead


def _batches(lengths: list[int]) -> list[list[int]]:
    """The indices of the windows that fit in a chunk, in batches that are at most half padding."""
    batches: list[list[int]] = []
    room = longest = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if lengths[index] > chunks.TOKENS_IN_A_CHUNK:
            continue
        if room == 0 or 2 * lengths[index] < longest:
            longest = lengths[index]
            room = min(ROWS_IN_A_BATCH, chunks.default_chunk(longest))
            batches.append([])
        batches[-1].append(index)
        room -= 1
    return batches


def _together(backbone: "Backbone", batch: list[Span], layer: int | None) -> Tensor:
    ids = padded([span.ids() for span in batch], chunks.device_of(backbone))
    even = all(span.length == batch[0].length for span in batch)
    # Padding at the end reaches no causal mixer.
    mask = None if even or backbone.causal else ids >= 0
    return chunks.whole(backbone, ids.clamp(min=0), mask, layer)


def padded(rows: list[np.ndarray], device: torch.device) -> Tensor:
    """The rows, with -1 after the end of each."""
    tensors = [chunks.as_tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1).to(device)
