"""Whole training steps: the presets, data path and loop of `hyenakit train`, on random tokens."""

import gc
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.suites import Row
from hyenakit.training import compose
from hyenakit.training.distributed.processes import find_processes
from hyenakit.training.engine.hardware import choose_hardware
from hyenakit.training.engine.loop import Loop, lightning_session
from hyenakit.training.reporting.speed import Throughput, peak_memory
from hyenakit.training.tasks.tokens import NextToken

MODELS = ("transformer", "h3", "hyena", "hybrid", "striped")
WITHOUT_ATTENTION = ("h3", "hyena")
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
SMALL_CARD_BYTES = 76 * 2**30  # An H100 has 79 GiB, and its driver and libraries take some.
COMPILING_BYTES = 10 * 2**30  # The GPU memory to allow each process while it compiles.


@dataclass(frozen=True)
class Case:
    """One compiled run. The first half of its steps are not timed."""

    model: str
    length: int
    vocabulary: int = 256
    backend: str = "auto"
    width: int = 768
    depth: int = 12
    tokens: int = 65536
    steps: int = 12
    checkpointed: bool = False
    memory_limit: int | None = None  # In bytes, to stand in for a smaller card.

    def overrides(self) -> list[str]:
        all_attention = self.model == "transformer" and self.backend == "auto"
        heads = f"model.mixers.attention.heads={max(self.width // 64, 1)}"
        return [
            f"model={self.model}",
            f"model.d_model={self.width}",
            f"model.depth={self.depth}",
            *([] if self.model in WITHOUT_ATTENTION else [heads]),
            f"data.length={self.length}",
            f"data.batch_size={self.tokens // self.length}",
            f"backend={'{attention:sdpa}' if all_attention else self.backend}",
            "optimizer.lr=0.0003",
            "trainer.precision=bf16-mixed",
            "trainer.compile=true",
            f"trainer.cuda_graph={torch.cuda.is_available()}",
            f"trainer.activation_checkpointing={self.checkpointed}",
            f"trainer.max_steps={self.steps}",
            f"trainer.val_check_interval={self.steps + 1}",
        ]


def measure_apart(cases: Sequence[Case]) -> Iterator[Row]:
    """Each in a process of its own, so that it inherits no memory or compiled code of another.

    Compiling takes most of the time, so the processes do it side by side. Then they take turns.
    """
    torch.cuda.empty_cache()  # What the other suites left.
    room = torch.cuda.mem_get_info()[1] // COMPILING_BYTES if torch.cuda.is_available() else None
    with ExitStack() as stack:
        processes: list[Executor] = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in cases
        ]
        with ThreadPoolExecutor(room) as threads:
            list(threads.map(lambda p, case: p.submit(warm_up, case).result(), processes, cases))
        for process, case in zip(processes, cases, strict=True):
            yield process.submit(measure, case).result()
            process.shutdown(wait=False)


def warm_up(case: Case) -> None:
    """One step compiles every block: the first, which has no branch to add, and a whole pattern."""
    pattern = compose(case.overrides()).model.pattern
    measure(replace(case, depth=min(case.depth, 1 + len(pattern)), steps=1))


def measure(case: Case) -> Row:
    """Train `case`, give its speed and peak memory, and leave the GPU free for the next."""
    row = _train(case)
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return row


def _train(case: Case) -> Row:
    if case.memory_limit is not None:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(case.memory_limit / total, 1.0))
    with TemporaryDirectory() as folder:
        config = compose([*case.overrides(), *_random_data(case, Path(folder))])
        processes, speed = find_processes(config), Throughput()
        hardware = choose_hardware(config.trainer, processes)
        loop = Loop(NextToken(config), hardware, processes)
        with lightning_session(), sdpa_kernel(CUDNN_FIRST, set_priority=True):
            loop.fit(loop.trainer(Path(folder), [speed]))
    if not all(parameter.isfinite().all() for parameter in loop.task.parameters()):
        raise RuntimeError(f"{case} diverged, so its time means nothing")
    return {
        "tokens per second": speed.tokens_per_second,
        "peak GiB": peak_memory(hardware.device)["peak_memory_gib"],
    }


def _random_data(case: Case, folder: Path) -> list[str]:
    ids = np.random.default_rng(0).integers(case.vocabulary, size=16 * case.tokens)
    np.save(folder / "ids.npy", ids)
    words = WordLevel({str(i): i for i in range(case.vocabulary)}, unk_token="0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return [f"data.path={folder / 'ids.npy'}", f"data.tokenizer={folder / 'tokenizer.json'}"]


def cases(length: int, vocabulary: int = 256, references: bool = False) -> list[Case]:
    """The Transformer comes first, and a reference before its fast twin."""
    return [
        Case(model, length, vocabulary, backend)
        for model in MODELS
        for backend in ("reference", "auto")
        if backend == "auto" or (references and model in WITHOUT_ATTENTION)
    ]


def compared(cases: Sequence[Case]) -> Iterator[Row]:
    speeds: dict[Case, float] = {}
    for case, figures in zip(cases, measure_apart(cases), strict=True):
        row: Row = {"length": case.length, "model": case.model, "backend": case.backend} | figures
        speeds[case] = row["tokens per second"]
        baselines = {
            "over the Transformer": replace(case, model="transformer"),
            "over the reference": replace(case, backend="reference"),
        }
        for column, baseline in baselines.items():
            if baseline != case and baseline in speeds:
                row[column] = f"**{speeds[case] / speeds[baseline]:.2f}x**"
        yield row


TRAINING = [*cases(2048, references=True), *cases(8192), *cases(65536)]
LARGE_VOCABULARY = cases(2048, vocabulary=50257)
MILLION = [
    Case(
        model,
        2**20,
        width=256,
        depth=8,
        tokens=2**20,
        steps=6,
        checkpointed=True,
        memory_limit=SMALL_CARD_BYTES,
    )
    for model in ("hyena", "h3")
]

SUITES = {
    "training": partial(compared, TRAINING),
    "training_large_vocabulary": partial(compared, LARGE_VOCABULARY),
    "million": partial(compared, MILLION),
}
