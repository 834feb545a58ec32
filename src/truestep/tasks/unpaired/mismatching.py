"""The sequences on which KTO estimates the KL divergence: each prompt of a step with another row's answer."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from truestep.data.encoding.recipe import Truncation
from truestep.data.examples import Example, TokenSequence


def partners(step: Sequence[Example], *, as_drawn: bool) -> dict[int, int]:
    """Map the place of each row to that of the row whose answer its prompt gets: the one before it, in a ring.

    An answer to the same prompt is no mismatch. So unless the ring is to stay `as_drawn`, such neighbours are parted by
    taking every prompt's first row, then every second row, and so on. A row still after its own prompt gets none.
    """
    ring = list(range(len(step)))
    prompts = [place if as_drawn else _prompt(it.sequences[0]).tobytes() for place, it in enumerate(step)]
    if any(prompts[place] == prompts[place - 1] for place in ring):
        ring.sort(key=occurrences(prompts).__getitem__)
    neighbours = ((place, ring[number - 1]) for number, place in enumerate(ring))
    return {place: before for place, before in neighbours if prompts[place] != prompts[before]}


def mismatched(asked: Example, answered: Example, cut: Truncation) -> Example:
    """Join one row's prompt and another's answer. That may have room here for tokens that its own prompt left none."""
    prompt, other = _prompt(asked.sequences[0]), answered.sequences[0]
    start, more = other.targets[0], np.array(answered.fields.get("cut_off", ()), dtype=np.int32)
    ids = np.concatenate([prompt, other.ids[start:], more])
    trained = np.concatenate([np.zeros(len(prompt), dtype=bool), other.trained[start:], np.ones(len(more), dtype=bool)])
    return Example((cut(TokenSequence(ids, trained)),), asked.origin)


def occurrences(keys: Sequence[object]) -> list[int]:
    """Count for each key how often it has come before."""
    seen, counts = Counter[object](), []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return counts


def _prompt(sequence: TokenSequence) -> np.ndarray:
    return sequence.ids[: sequence.targets[0]]
