"""Which files under a path hold its data, and in what format."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from hyenakit.data.files import RUN_MARK, Source, opened, reading, unpacked_name
from hyenakit.data.formats import (
    AUTO,
    ID_DTYPES,
    JSON_LINES,
    READ,
    TABLE,
    TEXT,
    Format,
    identify,
)
from hyenakit.data.formats.first_release import AS_RELEASED, identify_as_released
from hyenakit.data.formats.signatures import Head

# What comes with a download of records, by its name in lower case.
METADATA = re.compile(
    r"(readme|licen[cs]e|manifest|(md5|sha\d+)?(check)?sums?|md5)(\.(md|txt|rst))?"
    r"|.*\.(json|ya?ml|csv|tsv|md5|sha256|amb|ann)"
    r"|.*(assembly_(report|stats|status)|annotation_hashes|fcs_report)\.txt"  # NCBI's.
)
REPORTS = ("assembly_data_report.jsonl", "data_report.jsonl", "sequence_report.jsonl")  # NCBI's.
STRAY_SHARE = 0.01  # Of a folder's bytes. Less plain text than this is notes and scripts.
BESIDE_PARQUET = ("_metadata", "_common_metadata", "_SUCCESS")  # From Spark and Dask.
SAVED_DATASET, SAVED_SPLITS = "state.json", "dataset_dict.json"
SHARD = re.compile(r"([a-z_]+)-\d{5}-of-\d{5}\b")  # As on the Hugging Face Hub, by its split.
NOT_TRAIN = "not in the train split"


def walk(
    folder: Path, exclude: Collection[str] = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """The files under a folder that are neither hidden nor a run's output, in name order."""
    if folder.resolve() in ancestors:  # A link has led back to where we came from.
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in exclude:
            continue
        if not path.is_dir():
            yield path
        elif not (path / RUN_MARK).exists():
            yield from walk(path, exclude, (*ancestors, folder.resolve()))


def files_of(path: Path) -> list[Path]:
    with reading(path):
        return list(walk(path)) if path.is_dir() else [path]


def sources(
    root: Path, files: list[Path], name: str, column: str, notes: list[str]
) -> Iterator[tuple[Source, Format]]:
    """Each of the `files` of `root` that is to be read, open, given `data.format` and a column.

    What is left out, of a folder or by a reader, is described in `notes`.
    """
    chosen = _choose(files, name, column, notes) if root.is_dir() else {}
    for file in chosen if root.is_dir() else files:
        with opened(file, column, name == AS_RELEASED) as source:
            yield source, chosen.get(file) or _format_of(source, name)
        notes += source.left_out


def _format_of(source: Source, name: str) -> Format:
    """The format of a file that the user has named, given `data.format`."""
    if name == AS_RELEASED:
        return identify_as_released(source)
    return _identified(source) if name == AUTO else READ[name]


def _identified(source: Source) -> Format:
    """A spreadsheet saves its tab-separated tables as .txt. A column that the user names tells."""
    format = identify(source)
    return TABLE if format is TEXT and source.column != "text" and _has_column(source) else format


def _has_column(source: Source) -> bool:
    cell = rf'(?i)(^|[,;|\t{{])\s*"?{re.escape(source.column)}"?\s*($|[,;|\t:])'
    return bool(re.search(cell, "".join(Head(source.head).lines[:1])))


def _choose(files: list[Path], name: str, column: str, notes: list[str]) -> dict[Path, Format]:
    everything = name in ("text", AS_RELEASED)
    left_out = {} if everything else _held_out_shards(files) | _beside_saved_datasets(files)
    left_out |= {file: "not a file" for file in files if not file.is_file()}
    found = {}
    for file in (file for file in files if file not in left_out):
        with opened(file, column, name == AS_RELEASED) as source:
            found[file] = _format_of(source, name) if everything else _in_a_folder(source, name)
    metadata = {
        file
        for file, format in found.items()
        if file.name in REPORTS + BESIDE_PARQUET
        or (format is TEXT and METADATA.fullmatch(str(unpacked_name(file))))
    }
    sizes = {
        file: file.stat().st_size for file, f in found.items() if f.read and file not in metadata
    }
    texts = {file for file in sizes if found[file] is TEXT}
    has_records = len(texts) < len(sizes)
    if sum(map(sizes.__getitem__, texts)) < STRAY_SHARE * sum(sizes.values()):
        metadata |= texts
    for file, format in found.items():
        if file in metadata and has_records and not everything:
            left_out[file] = "metadata"
        elif format.read is None or format is not READ.get(name, format):
            left_out[file] = format.title
    notes += _described({file: left_out[file] for file in files if file in left_out})
    return {file: format for file, format in found.items() if file not in left_out}


def _in_a_folder(source: Source, name: str) -> Format:
    """A stated format is that of the files which have its suffix, or could be anything."""
    format, stated = _identified(source), READ.get(name)
    if stated and stated.is_named_by(source):
        return stated
    if stated and format in (TEXT, TABLE) and name not in ID_DTYPES:
        return TEXT if METADATA.fullmatch(str(unpacked_name(source.path))) else stated
    if not stated and format in (TABLE, JSON_LINES) and not JSON_LINES.is_named_by(source):
        # A log or a table among texts is one more text, unless it has the column.
        return format if _has_column(source) else TEXT
    return format


def _held_out_shards(files: list[Path]) -> dict[Path, str]:
    splits = {file: shard[1] for file in files if (shard := SHARD.match(file.name))}
    if not any(split.startswith("train") for split in splits.values()):
        return {}
    held_out = ("test", "val", "dev")
    return {file: NOT_TRAIN for file, split in splits.items() if split.startswith(held_out)}


def _beside_saved_datasets(files: list[Path]) -> dict[Path, str]:
    """What `save_to_disk` of `datasets` leaves beside the rows: other splits, and its caches."""
    left_out: dict[Path, str] = {}
    for index in (file for file in files if file.name in (SAVED_DATASET, SAVED_SPLITS)):
        try:
            with reading(index):
                listed = json.loads(index.read_bytes())
            if index.name == SAVED_DATASET:
                kept, why = [shard["filename"] for shard in listed["_data_files"]], "metadata"
            else:
                kept, why = listed["splits"], NOT_TRAIN
                kept = ["train"] if len(kept) > 1 else kept
        except (ValueError, LookupError, TypeError):  # Some other program's file of that name.
            continue
        for name in kept if index.name == SAVED_DATASET else ():
            with reading(index.parent / name):
                (index.parent / name).stat()  # A missing shard would pass unseen.
        for file in (file for file in files if file.is_relative_to(index.parent)):
            its_own = file.suffix in (".arrow", ".json")
            if its_own and file.relative_to(index.parent).parts[0] not in kept:
                left_out.setdefault(file, "metadata" if file == index else why)
    return left_out


def _described(left_out: dict[Path, str], shown: int = 3) -> list[str]:
    """A phrase for each reason."""
    by_reason: dict[str, list[str]] = {}
    for file, reason in left_out.items():
        by_reason.setdefault(reason, []).append(str(file))
    return [
        ", ".join(files[:shown])
        + (f" and {len(files) - shown:,} more" if len(files) > shown else "")
        + f": {reason}"
        for reason, files in by_reason.items()
    ]
