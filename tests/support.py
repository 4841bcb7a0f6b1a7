"""What every test module shares: the device, the accuracy limits and the public data."""

import os
from pathlib import Path

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("HYENAKIT_TEST_DATA", ROOT.parent / "shared"))

# Relative error of outputs against float64. Gradients get twice as much.
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1.5e-3, torch.float32: 1e-5}


def shared(name):
    """The path of a public test file; skips the test where it is missing."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name} from the public test data")
    return SHARED / name


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = (x.detach().to(want.device, torch.complex128) for x in (got, want))
    return ((got - want).norm() / want.norm().clamp(min=1e-300)).item()
