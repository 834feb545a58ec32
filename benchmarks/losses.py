"""Whether two libraries did the same work, going by their losses."""

import math

LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}


def loss_gap(ours, theirs):
    """The largest difference at any step. A NaN counts as infinite, since `max` would pass over it."""
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)
