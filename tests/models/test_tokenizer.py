import pickle
from operator import length_hint

import pytest
import tokenizers
import torch

import hyenakit
from hyenakit.errors import InputError
from hyenakit.models import ByteTokenizer, JsonTokenizer
from hyenakit.models.tokenizer import decode_stream
from tests.models.builders import small_model, word_tokenizer


def test_a_json_tokenizer_adds_and_drops_nothing():
    tokenizer = word_tokenizer("thé", "vert")
    assert tokenizer.vocab_size == 4
    assert tokenizer.encode("vert thé noir thé") == [3, 2, 1, 2]
    assert tokenizer.decode(torch.tensor([0, 2, 3])) == "<s> thé vert"


def byte_level():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return JsonTokenizer(made.to_str())


@pytest.mark.parametrize("make", [ByteTokenizer, byte_level])
def test_a_stream_gives_whole_characters_as_their_ids_come(make):
    tokenizer = make()
    ids = iter(tokenizer.encode("é🧬 ok🧬")[:-1])
    pieces = decode_stream(tokenizer, ids)
    assert (next(pieces), length_hint(ids)) == ("é", 10)
    assert "".join(pieces) == "🧬 ok\ufffd"


def test_a_stream_keeps_spaces_and_goes_on_past_bytes_that_are_not_utf8():
    vocabulary, steps = {"▁a": 0, "▁": 1, "<0x68>": 2, "<0xFF>": 3}, tokenizers.decoders
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    pieces = decode_stream(JsonTokenizer(made.to_str()), [0, 1, 0, 2, 3, 0])
    assert "".join(pieces) == "a  ah\ufffd a"


def test_a_json_tokenizer_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(word_tokenizer("a", "b"))).encode("b a b") == [3, 2, 3]


def test_a_json_tokenizer_is_saved_with_its_model(tmp_path):
    model = small_model(["se"], vocab_size=4)
    model.tokenizer = word_tokenizer("thé", "vert")
    model.save(tmp_path)
    assert hyenakit.load(tmp_path).tokenizer.encode("vert thé thé") == [3, 2, 2]
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        hyenakit.load(tmp_path)


def test_another_kind_of_tokenizer_is_not_saved(tmp_path):
    model = small_model(["se"])
    model.tokenizer = "gpt2"
    with pytest.raises(TypeError, match="JsonTokenizer can be saved, got str"):
        model.save(tmp_path)


@pytest.mark.parametrize("contents", [b"", b'{"version": "1.0", "mod', b'{"a": 1}', b"\xff\xfe"])
def test_a_file_that_is_no_tokenizer_says_so(tmp_path, contents):
    (tmp_path / "vocab.json").write_bytes(contents)
    with pytest.raises(InputError, match=r"vocab\.json is truncated or is not a tokenizer\.json"):
        JsonTokenizer.from_file(tmp_path / "vocab.json")
