"""The benchmarks compare like with like, and write what they measured."""

import pytest
import torch

from benchmarks import peers, report, swiglu
from benchmarks.__main__ import SUITES
from tests.support import ROOT, TOLERANCE

SHAPE = (2, 4, 100)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(peers.fft_problem, ()), (peers.modal_problem, ()), (peers.fir_problem, (7,))],
)
def test_peers_compute_the_same_thing(make, arguments):
    with torch.compiler.set_stance("force_eager"):
        problem = make(SHAPE, *arguments, device="cpu", backend="reference")
        for name, peer in problem.peers.items():
            assert 0 < problem.error(name) < TOLERANCE[torch.bfloat16]
            grads = peer.with_backward(torch.ones(SHAPE, dtype=torch.bfloat16))()
            assert all(grad.abs().sum() > 0 for grad in grads)


def test_a_table_replaces_only_its_own_section(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n")
    rows = [{"peer": "x", "ms": 1234.5}, {"peer": "y", "ms": 0.5, "error": 0.00251}]
    report.replace_section(page, "a", report.table(rows))
    assert page.read_text().splitlines() == [
        "<!-- a -->",
        "| peer | ms | error |",
        "| --- | --- | --- |",
        "| x | 1,234 |  |",
        "| y | 0.500 | 2.5e-03 |",
        "<!-- end -->",
        "<!-- b -->",
        "kept",
        "<!-- end -->",
    ]


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_has_its_section_in_the_docs(suite):
    assert f"<!-- {suite} -->\n" in (ROOT / "docs" / "performance.md").read_text("utf-8")


@pytest.mark.parametrize("autocast", [False, True])
def test_the_swiglu_benchmark_compares_like_with_like(autocast):
    with torch.compiler.set_stance("force_eager"):
        problem = swiglu.swiglu_problem((43, 32, 48), autocast, "cpu", backends=["auto"])
        assert set(problem.peers) == {"eager", "torch.compile", "hyenakit auto"}
        for name, peer in problem.peers.items():
            assert 0 < problem.error(name) < 2 * TOLERANCE[problem.grad.dtype]
            assert all(grad.abs().sum() > 0 for grad in peer.with_backward(problem.grad)())
