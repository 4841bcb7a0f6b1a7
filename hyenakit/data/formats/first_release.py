"""How release 0.1.0 told formats apart. A run that it began must go on with the same data."""

import codecs
import json
import re

from hyenakit.data.files import Source
from hyenakit.data.formats import BINARY, READ, TEXT, Format
from hyenakit.data.formats.signatures import Head, is_binary

AS_RELEASED = "as-0.1.0"  # In place of a value of `data.format`. No user can set it.

UNREAD = rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03\x04|%PDF-\d"
SUFFIXED = [READ[name] for name in ("fasta", "fastq", "jsonl", "npy")]


def identify_as_released(source: Source) -> Format:
    named = next((format for format in SUFFIXED if format.is_named_by(source)), None)
    unread = re.match(UNREAD, source.head) or is_binary(Head(source.head))
    if unread and named is not READ["npy"]:
        return BINARY
    if named or READ["table"].is_named_by(source):
        return named or TEXT
    head = source.head.removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b">"):
        body = [line for line in map(bytes.strip, head.splitlines()) if line[:1] not in b">"]
        residues = sum(bool(re.fullmatch(rb"[A-Za-z*.-]+", line)) for line in body)
        return READ["fasta"] if residues > 0.75 * len(body) else TEXT
    if not re.match(rb'\{[^\r\n]*"text"\s*:', head):
        return TEXT
    try:
        return READ["jsonl"] if "text" in json.loads(head.splitlines()[0]) else TEXT
    except ValueError:
        return READ["jsonl"]
