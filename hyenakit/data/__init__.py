"""Files to tokens to batches."""

from hyenakit.data.batches import RandomBatches, SequentialBatches
from hyenakit.data.corpus import Corpus, read_corpus, standard_library

__all__ = ["Corpus", "RandomBatches", "SequentialBatches", "read_corpus", "standard_library"]
