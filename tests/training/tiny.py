"""A run small enough for a test."""

TEXT = b"the quick brown fox jumps over the lazy dog. " * 11
TINY = [
    "data.path=text.txt",
    "data.length=16",
    "data.batch_size=2",
    "model.d_model=16",
    "trainer.max_steps=2",
    "output=out",
]
