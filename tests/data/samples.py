"""Small files for the tests of readers, commands and training."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers

# Enough words that an id does not fit in a byte.
WORDS = ["?", *(f"w{i}" for i in range(300)), "the", "quick", "brown", "fox"]


def write_tokenizer(path, words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return path


def write_json_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
