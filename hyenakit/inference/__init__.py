"""Running a trained model: over records of any number and length, or one new token at a time."""

from hyenakit.inference.decoding import stream_tokens
from hyenakit.inference.records import (
    Piece,
    embed_records,
    predict_records,
    record_features,
    score_records,
)
from hyenakit.inference.sampling import Sampler

__all__ = [
    "Piece",
    "Sampler",
    "embed_records",
    "predict_records",
    "record_features",
    "score_records",
    "stream_tokens",
]
