from collections import defaultdict

import pytest

from hyenakit.ops.runtime.cards import Card
from tests.ops.convolutions import OPS


# The scope keeps each op's tests together, so that fewer workers compile the same kernels.
@pytest.fixture(params=OPS, scope="module")
def op(request):
    return request.param


@pytest.fixture
def small_card(monkeypatch):
    """Make the kernels take their tiles for a card with 99 KB of shared memory."""
    asked = []
    monkeypatch.setattr(Card, "large_tiles", property(lambda card: bool(asked.append(card))))
    yield
    assert asked, "no tile depended on the card"


@pytest.fixture
def variants(monkeypatch):
    """The compiled variants of each kernel that the test launches."""
    from triton.runtime.jit import JITFunction

    launch, seen = JITFunction.run, defaultdict(set)

    def spy(kernel, *args, **kwargs):
        compiled = launch(kernel, *args, **kwargs)
        if not hasattr(compiled, "result"):  # A plan asks again once it has compiled.
            seen[compiled.name].add(compiled.hash)
        return compiled

    monkeypatch.setattr(JITFunction, "run", spy)
    return seen
