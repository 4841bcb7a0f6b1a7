import dataclasses
import importlib.util
import os
import sys
import threading

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.ops.convolutions")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_plans_from_other_tests():
    """Tests patch what no signature covers, such as the card and the tables of tiles."""
    from hyenakit.ops.runtime import planning

    planning.cache.clear()


@pytest.fixture
def own_kinds(tmp_path, monkeypatch):
    """The registry, which afterwards forgets the test's layers and the modules that they are in."""
    from hyenakit.layers.registry import KINDS

    before = dict(KINDS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield KINDS
    KINDS.clear()
    KINDS.update(before)
    for name, module in list(sys.modules.items()):
        if "." not in name and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _no_notice_of_compiling(monkeypatch):
    """What a command prints would depend on Triton's cache."""
    monkeypatch.setattr("hyenakit.ops.runtime.compiler._SECONDS_UNANNOUNCED", threading.TIMEOUT_MAX)


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    """Spare Triton's interpreter the needless work that takes most of its time.

    It patches `tl` on every call of a device function, where once per module and launch will do.
    And it tests integer arithmetic for overflow, only to discard the result outside debug mode.
    """
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        if fn.__module__ not in scopes:
            scopes[fn.__module__] = patch(fn)
        return scopes[fn.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()  # The previous launch undid its patches.
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
