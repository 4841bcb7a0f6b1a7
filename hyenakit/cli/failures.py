"""Ending a command with one message, where the cause is not a bug. This imports nothing heavy."""

import errno
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

INTERRUPTED = "hyenakit: interrupted"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Of torch's failures to allocate, only those of its CUDA allocator have a type of their own.
NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|CUDA (error: )?out of memory|_ALLOC_FAILED|Cannot allocate memory"
    r"|std::bad_alloc|Storage size calculation overflowed|array is too big"
)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it. Libraries often fail again while they clean up."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    return any(isinstance(e, MemoryError) or NO_MEMORY.search(str(e)) for e in chain(error))


def full_disk(error: BaseException | None) -> str | None:
    """What the system said, if a write found no room. safetensors gives only the text."""
    reasons = [os.strerror(number) for number in NO_ROOM]
    for cause in chain(error):
        for reason in (reason for reason in reasons if reason in str(cause)):
            path = getattr(cause, "filename", None)
            return f"cannot write{f' to {path}' if path else ''}: {reason}"
    return None


@contextmanager
def threads_quiet_on_a_full_disk() -> Iterator[None]:
    """TensorBoard's writer prints its traceback, and then gives the same error to its caller."""
    usual = threading.excepthook
    threading.excepthook = lambda failure: full_disk(failure.exc_value) or usual(failure)
    try:
        yield
    finally:
        threading.excepthook = usual


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], object]) -> Iterator[None]:
    """A signal that our parent has told us to ignore stays ignored."""
    usual = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or usual in (signal.SIG_IGN, None):
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def leaving_on_ctrl_c() -> AbstractContextManager[None]:
    """Ctrl-C leaves at once. A KeyboardInterrupt inside an extension's set-up may abort Python."""

    def leave(number: int, _: Any) -> NoReturn:
        print(INTERRUPTED, file=sys.stderr, flush=True)
        os._exit(128 + number)

    return _handling(signal.SIGINT, leave)


def unwinding_on_sigterm() -> AbstractContextManager[None]:
    """SIGTERM exits through the `finally` blocks that remove unfinished files."""
    return _handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
