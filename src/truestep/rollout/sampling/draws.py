"""Draws a token by random numbers that depend only on a completion's key and the token's place in it.

The draw is an exponential race, which is the Gumbel-max trick without logarithms of the weights. Rounding flips it
only where the two fastest are nearly level. An inverse CDF would flip whenever rounding moves any earlier token's
weight by more than the drawn one has. A race of the whole vocabulary would take a random number for each token, so
there are two small ones: among blocks of tokens by their total weight, and then within the winning block.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_BLOCK = 256
_NUMBERS_A_TOKEN = 2**20  # more than a block and the blocks of any vocabulary
# SplitMix64's (Steele et al. 2014), as signed numbers. Integer products wrap around alike on every device.
_INCREMENT, _FIRST, _SECOND = (it - 2**64 for it in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def seeds_of(keys: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    digests = (hashlib.blake2b(np.array(key, dtype="<u8").tobytes(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), dtype="<i8").astype(np.int64)


def random_bits(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return [seeds, counters] of 64 bits: the output of SplitMix64 from each seed after so many calls."""

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))  # `>>` repeats the sign

    return folded(folded(folded(seeds[:, None] + counters * _INCREMENT, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)


def draw(weights: Tensor, seeds: Tensor, place: Tensor) -> Tensor:
    """Pick a column of each row, with a chance in proportion to its weight. `place` counts the tokens drawn before."""
    rows, size = weights.shape
    blocks = (functional.pad(weights, (0, -size % _BLOCK)) if size % _BLOCK else weights).view(rows, -1, _BLOCK)
    counters = torch.arange(_BLOCK + blocks.shape[1], device=weights.device) + place * _NUMBERS_A_TOKEN
    # A rare token wins by a very short time, so it is near 0 that the times need their digits.
    uniform = random_bits(seeds, counters).bitwise_or_(1).bitwise_and_(2**63 - 1).float().mul_(2.0**-63)
    times = uniform.clamp_(max=1 - 2**-24).neg_().log1p_().neg_()
    block = (blocks.sum(dim=2) / times[:, _BLOCK:]).argmax(dim=1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (inside / times[:, :_BLOCK]).argmax(dim=1)
