import pickle

import pytest
import torch

import hyenakit
from hyenakit.errors import InputError
from hyenakit.models import JsonTokenizer
from tests.models.builders import small_model, word_tokenizer


def test_a_json_tokenizer_adds_and_drops_nothing():
    tokenizer = word_tokenizer("thé", "vert")
    assert tokenizer.vocab_size == 4
    assert tokenizer.encode("vert thé noir thé") == [3, 2, 1, 2]
    assert tokenizer.decode(torch.tensor([0, 2, 3])) == "<s> thé vert"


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
