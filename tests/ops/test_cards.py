"""Which kind of tiles each card is given."""

from types import SimpleNamespace

import pytest
import torch

from hyenakit.ops.runtime.cards import card


@pytest.mark.parametrize(
    ("major", "minor", "large_tiles", "tensor_memory"),
    [
        (8, 9, False, False),
        (9, 0, True, False),
        (10, 0, False, True),
        (10, 3, False, True),
        (11, 0, False, True),
        (12, 0, False, False),
    ],
)
def test_the_generation_decides(monkeypatch, major, minor, large_tiles, tensor_memory):
    sizes = {"shared_memory_per_block_optin": 227 * 1024, "multi_processor_count": 132}
    properties = SimpleNamespace(major=major, minor=minor, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    found = card(torch.device("cuda", 0))
    assert (found.large_tiles, found.tensor_memory) == (large_tiles, tensor_memory)
