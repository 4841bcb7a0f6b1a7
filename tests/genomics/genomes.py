"""A made-up genome, and what a model makes of it, worked out the slow way in float64."""

import copy
import random
import textwrap
from pathlib import Path

import tokenizers
import torch
from Bio.Seq import reverse_complement

from hyenakit import set_backend
from hyenakit.models import JsonTokenizer
from tests.support import DEVICE


def bases(length, seed=0):
    return "".join(random.Random(seed).choices("ACGT", k=length))


GENOME = {"chr1": bases(200), "chr2": bases(9, 1), "chrM": bases(30, 2) + "NNRN" + bases(30, 3)}


def fasta(genome=GENOME, width=25):
    return "".join(f">{name} x\n{textwrap.fill(text, width)}\n" for name, text in genome.items())


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def exact(model):
    model = copy.deepcopy(model).double().requires_grad_(False)
    set_backend(model, "reference")
    return model


def as_ids(model, text):
    return torch.tensor([model.tokenizer.encode(text)], device=DEVICE)


def per_token(model, text):
    """The log-probability of each token after the first, from one forward pass."""
    ids = as_ids(model, text)
    return model(ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


def both_strands(model, text):
    return (per_token(model, text).sum() + per_token(model, reverse_complement(text)).sum()) / 2


def dna_tokenizer(*merges):
    """Ids from 1 for A, C, G, T, N and then each merged pair of bases."""
    tokens = ["[UNK]", *"ACGTN", *merges]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = tokenizers.models.BPE(vocabulary, [tuple(pair) for pair in merges], unk_token="[UNK]")
    return JsonTokenizer(tokenizers.Tokenizer(model).to_str())
