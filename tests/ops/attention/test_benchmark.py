"""The benchmark compares like with like."""

import torch
from torch.nn.attention.flex_attention import create_mask

from benchmarks import attention
from tests.ops.attention.oracle import visibility
from tests.support import DEVICE, TOLERANCE


def test_there_are_48_shapes():
    assert len(set(attention.SHAPES)) == 48


def test_sdpa_computes_the_same_thing():
    problem = attention.Problem((2, 40, 2, 16), DEVICE)
    peers = problem.sdpa_peers(causal=True)
    assert peers
    for attend in peers.values():
        assert 0 < problem.error(attend, causal=True) < TOLERANCE[torch.float16]


def test_flex_attention_gets_the_same_masks():
    length = attention.WINDOW + 30
    for options, visible in attention.masks((1, length, 1, 16), DEVICE).values():
        [segments] = options.get("segments", [None])
        want = visibility(
            length, length, options["causal"], options.get("window"), segments, length
        )
        assert torch.equal(create_mask(visible, 1, 1, length, length, DEVICE)[0, 0], want)
        assert not want[-1, 0]
