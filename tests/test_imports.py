import subprocess
import sys

from tests.support import ROOT


def test_importing_the_library_leaves_out_training_triton_and_cuda():
    script = """
import sys, torch, hyenakit
hyenakit.ops.fft_conv, hyenakit.layers.H3, hyenakit.models.LanguageModel
hyenakit.load, hyenakit.set_backend, hyenakit.param_groups
heavy = {"lightning", "hydra", "omegaconf", "triton"}
print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized())
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout == "[] False\n", result.stderr
