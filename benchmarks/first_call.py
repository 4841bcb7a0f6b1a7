"""The first minute: new processes, with nothing in Triton's or the compiler's cache."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hyenakit import layers

WIDTH, BATCH, LENGTH = 768, 8, 2048
RAGGED = (197, 333, 401, 650, 777, 1001, 1234, 1500, 1789, 2045)
# The layer, its lengths, and the keyword that it gets.
CASES = {
    "H3": ("H3", [LENGTH], None),
    "Hyena": ("Hyena", [LENGTH], None),
    "Hyena with a mask": ("Hyena", [LENGTH], "mask"),
    "Hyena with segments": ("Hyena", [LENGTH], "segments"),
    "Hyena at ten ragged lengths": ("Hyena", RAGGED, None),
}


def seconds_to_first_gradients(case: str) -> float:
    name, lengths, keyword = CASES[case]
    settings = {"max_length": LENGTH} if name == "Hyena" else {}
    layer = getattr(layers, name)(WIDTH, **settings).cuda()
    inputs = [torch.randn(BATCH, n, WIDTH, device="cuda", requires_grad=True) for n in lengths]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for x in inputs:
        options = {keyword: x.new_ones(x.shape[:2], dtype=torch.int64)} if keyword else {}
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x, **options)
        y.sum().backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _from_empty_caches(folder: str, *arguments: str) -> str:
    names = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"
    environment = os.environ | dict.fromkeys(names, folder)
    return subprocess.check_output([sys.executable, "-m", *arguments], env=environment, text=True)


def first_calls() -> Iterator[dict[str, Any]]:
    for case in CASES:
        with TemporaryDirectory() as folder:
            yield {"layer": case, "seconds": float(_from_empty_caches(folder, __name__, case))}


def first_run() -> Iterator[dict[str, Any]]:
    with TemporaryDirectory() as folder:
        start, output = time.perf_counter(), Path(folder, "run")
        _from_empty_caches(folder, "hyenakit", "train", f"output={output}")
        seconds = time.perf_counter() - start
        metrics = json.loads((output / "metrics.json").read_text())
    kernels = ", ".join(f"`{op}`" for op, name in metrics["backends"].items() if "triton" in name)
    yield {
        "seconds": seconds,
        "tokens per second": metrics["tokens_per_second"],
        "on Triton": kernels,
    }


SUITES = {"first_call": first_calls, "first_run": first_run}

if __name__ == "__main__":
    print(seconds_to_first_gradients(sys.argv[1]))
