"""A config to the labelled rows to train, validate and test on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hyenakit.data import Vocabulary
from hyenakit.data.examples import Example, hold_out
from hyenakit.data.files import local_path
from hyenakit.data.formats.first_release import AS_RELEASED
from hyenakit.data.labelled import Columns, Labelled, Table, read_table, upper_case_bases
from hyenakit.data.labels import Classes, number_parser, parse_flag
from hyenakit.data.records import SPLIT_COLUMN, TEST, TRAIN, VAL
from hyenakit.data.terminal import counted
from hyenakit.data.tokens import Encoder
from hyenakit.errors import InputError
from hyenakit.models.model import Model
from hyenakit.training.config import schema
from hyenakit.training.tasks.regions import region_table, unused_split
from hyenakit.training.tasks.splits import PURPOSES, held_out_paths, sizes

UPPER_CASED = "lower-case bases are read in upper case, so give the trained model upper case too"


@dataclass(frozen=True)
class Tables:
    """`notes` are named rows for the report that opens a run. `test` may be empty."""

    train: list[Example]
    val: list[Example]
    test: list[Example]
    notes: dict[str, str]


def read_tables(config: schema.Data, model: Model, classes: Classes | None = None) -> Tables:
    """The labels of data.path are added to `classes`. Without it, labels are numbers.

    With `data.label_columns`, a label is a tuple: of numbers, or given `classes`, of 0 and 1.
    """
    if model.tokenizer is None:
        raise InputError("the model of init_from has no tokenizer; pass data.tokenizer")
    tables, doubts = _read(config)
    upper_cased = upper_case_bases(list(tables.values()), config.format == AS_RELEASED)
    own: Callable[[str], Any]
    others: Callable[[str], Any]
    own = others = number_parser({x for t in tables.values() for row in t.rows for x in row.labels})
    if classes is not None:
        own, others = (parse_flag,) * 2 if config.label_columns else (classes.add, classes.known)
    encoder = Encoder(Vocabulary(model.backbone.vocab_size, model.tokenizer))
    read = {
        split: _examples(table, encoder, own if split == TRAIN else others, config)
        for split, table in tables.items()
    }
    splits: dict[str, list[Example]] = {TRAIN: [], VAL: [], TEST: []} | read
    if config.split_column is not None:
        splits[TRAIN] = []
        for row, example in zip(tables[TRAIN].rows, read[TRAIN], strict=True):
            splits[str(row.split)].append(example)
        if not splits[TRAIN]:
            raise InputError(f"{tables[TRAIN].path} has no row in the split {TRAIN}")
    if not splits[VAL]:
        splits[TRAIN], splits[VAL] = _held_out(splits[TRAIN], config)
    if classes is not None and not config.label_columns:
        doubts += _unseen_classes(splits, config)
    notes = {
        "read": "; ".join(map(_summary, tables.values(), read.values())),
        "left out": "; ".join(note for table in tables.values() for note in table.left_out),
        "warning": " ".join(filter(None, [encoder.warning(), *doubts, *_leaks(splits)])),
        "data": sizes("rows", *splits.values()),
        "case": UPPER_CASED if upper_cased else "",
    }
    return Tables(splits[TRAIN], splits[VAL], splits[TEST], notes)


def _read(config: schema.Data) -> tuple[dict[str, Table], list[str]]:
    """The table of data.path as TRAIN, those of any other splits' files, and any warnings."""
    if config.path is None:
        raise InputError("data.path must name a CSV or TSV file of sequences and labels")
    labels = config.label_columns or [config.label_column]
    columns = Columns(config.sequence_column, labels, config.header, config.split_column)
    if config.regions is not None:
        table, doubts = region_table(config, columns)
    else:
        table, doubts = read_table(local_path(config.path), columns, config.format), []
    named, tables = {row.split for row in table.rows}, {TRAIN: table}
    if config.split_column is None and named & {VAL, TEST}:
        doubts.append(unused_split(table.path, SPLIT_COLUMN))
    for split, path in held_out_paths(config, named).items():
        tables[split] = read_table(local_path(path), replace(columns, split=None), config.format)
    return tables, doubts


def _examples(
    table: Table, encoder: Encoder, parse_label: Callable[[str], Any], config: schema.Data
) -> list[Example]:
    longest, length = 0, config.length

    def parse(row: Labelled) -> Example:
        nonlocal longest
        ids = encoder.encode_text(row.sequence)
        longest = max(longest, len(ids))
        if not 0 < len(ids) <= length:
            raise ValueError(f"{len(ids):,} tokens, not from 1 to data.length={length}")
        labels = tuple(map(parse_label, row.labels))
        return Example(ids.astype(encoder.dtype), labels if config.label_columns else labels[0])

    examples = list(table.parsed(parse))
    advice = f"The longest row has {longest:,} tokens, so set data.length={longest}"
    table.check(*[advice] * (longest > length))
    return examples


def _summary(table: Table, examples: list[Example]) -> str:
    tokens = counted(sum(len(example.ids) for example in examples), "token")
    return f"{table.path} as {table.format}, {counted(len(examples), 'row')}: {tokens}"


def _held_out(examples: list[Example], config: schema.Data) -> tuple[list[Example], list[Example]]:
    if config.fold * config.val_fraction >= 1:
        raise InputError(
            f"data.fold={config.fold} is past the last fold of "
            f"data.val_fraction={config.val_fraction}; folds count from 0"
        )
    train, val = hold_out(examples, config.val_fraction, config.fold, config.stratify)
    if not (train and val):
        raise InputError(
            f"{config.path} has too few distinct sequences: data.val_fraction="
            f"{config.val_fraction} leaves {len(train)} rows to train on and {len(val)} to validate"
        )
    return train, val


def _unseen_classes(splits: dict[str, list[Example]], config: schema.Data) -> list[str]:
    """Most often the column holds names, and not labels."""
    seen, held = {example.label for example in splits[TRAIN]}, splits[VAL] + splits[TEST]
    if not (count := sum(example.label not in seen for example in held)):
        return []
    in_a_bed = " In a BED file without a header, give its number." if config.regions else ""
    return [
        f"{count:,} of the {len(held):,} held-out rows have a class that no row to train on has. "
        f"Is data.label_column={config.label_column} the column of classes?{in_a_bed}"
    ]


def _leaks(splits: dict[str, list[Example]]) -> Iterator[str]:
    seen = {example.ids.tobytes() for example in splits[TRAIN]}
    for split in (VAL, TEST):
        if count := sum(example.ids.tobytes() in seen for example in splits[split]):
            yield (
                f"{count:,} of the {len(splits[split]):,} rows to {PURPOSES[split]} on have a "
                "sequence that is trained on too, which flatters their figures."
            )
