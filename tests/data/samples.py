"""Small files for the tests of readers, commands and training."""

import bz2
import gzip
import io
import json
import lzma

import pytest
from Bio import bgzf
from Bio.Seq import Seq
from Bio.SeqRecord import SeqRecord
from tokenizers import Tokenizer, models, pre_tokenizers

from hyenakit.data import Options, read_corpus
from hyenakit.data.files import ZSTD

# Enough words that an id does not fit in a byte.
WORDS = ["?", *(f"w{i}" for i in range(300)), "the", "quick", "brown", "fox"]


def write_tokenizer(path, words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return path


def write_json_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def contents(corpus):
    return [(corpus.name(i), corpus.records[i].tobytes()) for i in range(len(corpus.records))]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(path, content, **options):
    write(path.parent, {path.name: content})
    return contents(read_corpus(path, options=Options(**options)))


def _biopython(records, format):
    entries = [
        SeqRecord(Seq(text), name, name, "made up", annotations={"molecule_type": "DNA"})
        for name, text in records.items()
    ]
    for entry in entries:
        entry.letter_annotations["phred_quality"] = [31] * len(entry)  # "@", as a header starts.
    return "".join(entry.format(format) for entry in entries).encode()


def arrow_bytes(format, columns, **options):
    """Parquet, an Arrow stream or an Arrow file, in batches of two rows."""
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table, sink = pa.table(columns), io.BytesIO()
    writer = {"parquet": parquet.ParquetWriter, "arrow": pa.ipc.new_stream}
    with writer.get(format, pa.ipc.new_file)(sink, table.schema, **options) as file:
        for batch in table.to_batches(2):
            file.write_batch(batch)
    return sink.getvalue()


FORMATS = ("fasta", "fastq", "genbank", "embl", "jsonl", "parquet", "arrow", "feather")


def saved_as(format, records):
    """Named sequences, as that format's own library writes them."""
    if format == "jsonl":
        rows = (json.dumps({"id": name, "text": text}) + "\n" for name, text in records.items())
        return "".join(rows).encode()
    if format in ("parquet", "arrow", "feather"):
        return arrow_bytes(format, {"id": list(records), "text": list(records.values())})
    return _biopython(records, format)


def bgzip(data):
    sink = io.BytesIO()
    sink.close = lambda: None
    with bgzf.BgzfWriter(fileobj=sink) as file:
        file.write(data)
    return sink.getvalue()


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bgz": bgzip,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pytest.importorskip(ZSTD).compress(data),
}


def saved_dataset(columns, shards=1):
    """The files that `datasets` writes for `save_to_disk`."""
    names = [f"data-{i:05}-of-{shards:05}.arrow" for i in range(shards)]
    state = {"_data_files": [{"filename": name} for name in names], "_split": None}
    files = dict.fromkeys(names, arrow_bytes("arrow", columns))
    return files | {"state.json": json.dumps(state, indent=2), "dataset_info.json": "{}"}
