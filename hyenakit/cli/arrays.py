"""New files of results. Embeddings go to .npy or .npz, a few rows at a time."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from hyenakit.atomic import replacing
from hyenakit.data import Corpus
from hyenakit.errors import InputError

# Names that promise a format which we do not write.
OTHER_SUFFIXES = ".csv .tsv .txt .json .jsonl .parquet .pt .pth .pkl .safetensors .h5 .hdf5 .gz"


def check_output(path: Path) -> None:
    if path.suffix.lower() in OTHER_SUFFIXES.split():
        raise InputError(f"cannot write {path.suffix} files, such as {path}; name it .npy or .npz")
    check_new(path)


def check_new(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"cannot write to {path}: File exists")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A place to write what becomes `path` once it is whole."""
    try:
        with replacing(path) as partial:
            yield partial
            check_new(path)  # Another command may have written it meanwhile.
    except BrokenPipeError:  # Of stdout.
        raise
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error


@contextmanager
def array_writer(
    path: Path, shape: tuple[int, int], corpus: Corpus
) -> Iterator[Callable[[Tensor], object]]:
    """A function that appends float32 rows. The file appears once they are all there."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    with (
        new_file(path) as partial,
        _npz(partial, corpus) if _is_npz(path) else partial.open("wb") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda x: file.write(x.float().numpy().tobytes())


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


@contextmanager
def _npz(path: Path, corpus: Corpus) -> Iterator[IO[bytes]]:
    """An archive with the records' names and lengths, open at its array of embeddings."""
    with path.open("wb") as file:
        names = [corpus.name(record) for record in range(len(corpus.records))]
        np.savez(file, names=np.array(names), tokens=np.diff(corpus.records.offsets))
    with (
        zipfile.ZipFile(path, "a") as archive,
        archive.open("embeddings.npy", "w", force_zip64=True) as member,
    ):
        yield member
