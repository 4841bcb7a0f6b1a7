"""The two strands of DNA."""

import re
from itertools import product

from Bio.Data.IUPACData import ambiguous_dna_complement

from hyenakit.errors import InputError
from hyenakit.models.model import Model

PAIRS = ambiguous_dna_complement | {"-": "-", ".": "."}
PAIRS |= {base.lower(): other.lower() for base, other in PAIRS.items()}
NOT_DNA = re.compile(f"[^{re.escape(''.join(PAIRS))}]")
COMPLEMENT = str.maketrans(PAIRS)


def reverse_complement(bases: str) -> str:
    """The other strand of DNA, from its own start. IUPAC's codes and letter case are kept."""
    if stray := NOT_DNA.search(bases):
        raise InputError(f"{stray[0]!r} is not a base of DNA, so there is no other strand")
    return bases.translate(COMPLEMENT)[::-1]


def has_a_token_a_base(model: Model) -> bool:
    """Whether the tokenizer leaves bases apart, as one of k-mers or merges does not."""
    probe = "".join(map("".join, product("ACGT", repeat=3)))
    return model.tokenizer is not None and len(model.tokenizer.encode(probe)) == len(probe)


def check_a_token_a_base(model: Model, purpose: str) -> None:
    if not has_a_token_a_base(model):
        raise InputError(f"{purpose} needs a tokenizer that gives each base a token of its own")
