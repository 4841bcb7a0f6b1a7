"""Files to records to tokens to batches. Internal: the names here may change."""

from hyenakit.data.batches import RandomBatches, SequentialBatches, Split
from hyenakit.data.corpus import Corpus, Options, read_corpus, standard_library
from hyenakit.data.tokens import Vocabulary

__all__ = [
    "Corpus",
    "Options",
    "RandomBatches",
    "SequentialBatches",
    "Split",
    "Vocabulary",
    "read_corpus",
    "standard_library",
]
