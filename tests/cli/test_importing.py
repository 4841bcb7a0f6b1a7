"""`--import`, and a config that names a user's layers."""

from pathlib import Path

import numpy as np
import pytest

import hyenakit
from hyenakit.cli import main
from tests.training.tiny import TINY

pytestmark = pytest.mark.usefixtures("workspace", "own_kinds")

MODULE = """
import torch, hyenakit

@hyenakit.register_layer(name="echo")
class Echo(torch.nn.Module):
    def __init__(self, d_model, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return self.gain * x.cumsum(1)
"""


@pytest.mark.parametrize("module", ["mine", "mine.py", "lib/mine.py", "lib.mine"])
def test_every_command_takes_a_registered_layer(module, capsys):
    Path("lib").mkdir()
    Path("lib/mine.py" if "lib" in module else "mine.py").write_text(MODULE)
    Path("a.txt").write_text("abc")
    flag = ["--import", module]
    assert main(["train", *TINY, *flag, "model.pattern=[echo]", "model.depth=2"]) == 0
    assert main(["generate", "out/model", "--prompt=a", "-n", "2", *flag]) == 0
    assert main(["score", *flag, "out/model", "a.txt"]) == 0
    assert main(["embed", "out/model", "a.txt", "-o", "a.npy", "--layer", "-2", *flag]) == 0
    model = hyenakit.load("out/model")
    [want] = hyenakit.inference.embed_records(model, ["abc"], layer=0)
    np.testing.assert_allclose(np.load("a.npy")[0], want, atol=0.05)
    assert main(["embed", "out/model", "a.txt", "-o", "b.npy", "--layer", "2", *flag]) == 2
    assert "--layer must be from -2 to 1, got 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "message"),
    [
        *((name, "no such module") for name in ["absent", "absent.py", "a.b", "", ".a", "a/b"]),
        ("json.py", "another module is named json"),
    ],
)
def test_a_module_that_cannot_be_imported_is_named(module, message, capsys):
    Path("json.py").touch()
    assert main(["score", "--import", module, "model", "a.txt"]) == 2
    assert f"--import {module}: {message}" in capsys.readouterr().err


def test_a_fault_in_the_users_module_keeps_its_traceback():
    Path("faulty.py").write_text("import a_missing_dependency")
    with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
        main(["score", "--import", "faulty", "model", "a.txt"])
