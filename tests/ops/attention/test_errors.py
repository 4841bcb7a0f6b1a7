"""Bad arguments get an error that names them."""

import math

import pytest
import torch

from hyenakit import ops


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.zeros(2, 5, 8)),
        ("q", torch.zeros(2, 5, 4, 8, dtype=torch.int64)),
        ("q", torch.zeros(2, 5, 4, 0)),
        ("k", torch.zeros(2, 5, 3, 8)),
        ("k", torch.zeros(2, 5, 4, 7)),
        ("k", torch.zeros(2, 5, 4, 8, device="meta")),
        ("v", torch.zeros(2, 6, 4, 8)),
        ("causal", "yes"),
        ("window", 0),
        ("window", 2.5),
        ("window", (3, 0)),
        ("bias", torch.zeros(3, 5, 5)),
        ("bias", torch.zeros(1, 1, 1, 5, 5)),
        ("bias", torch.zeros(5, 5, dtype=torch.int64)),
        ("bias", torch.zeros(5, 5, device="meta")),
        ("segments", torch.zeros(2, 5)),
        ("segments", torch.zeros(2, 5, dtype=torch.bool)),
        ("segments", torch.zeros(5, dtype=torch.int64)),
        ("key_lengths", torch.zeros(3, dtype=torch.int64)),
        ("dropout", 1.0),
        ("scale", math.nan),
    ],
)
def test_errors_name_the_argument(name, value):
    arguments = {name: torch.zeros(2, 5, 4, 8) for name in "qkv"} | {name: value}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ops.attention(**arguments)
