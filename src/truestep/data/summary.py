"""What a dataset has become, for the report and for telling whether it has changed."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.data.examples import Example, sequences_of


def summarise(examples: Sequence[Example], counts: dict[str, int]) -> dict[str, Any]:
    """`counts` are of rows: `rows`, `cut_rows`, `dropped_rows` and the like."""
    sequences, hasher = sequences_of(examples), hashlib.blake2b(digest_size=16)
    for sequence in sequences:
        hasher.update(len(sequence).to_bytes(4, "little") + sequence.ids.tobytes() + sequence.trained.tobytes())
    lengths = np.array([len(sequence) for sequence in sequences])
    width = -(-int(lengths.max()) // 24)
    return counts | {
        "examples": len(examples),
        "tokens": int(lengths.sum()),
        "trained_tokens": sum(sequence.trained_count for sequence in sequences),
        "lengths": {"bin_width": width, "counts": np.bincount((lengths - 1) // width).tolist()},
        "fingerprint": hasher.hexdigest(),
    }
