"""Tells a label that is the answer's class from one that judges the answer."""

import re
from collections import Counter
from collections.abc import Sequence

from truestep.data.formats.content import Completions, Content, prompt_of, turns_of
from truestep.data.formats.flags import truth

_OPENING = re.compile(r"\W*((?:yes|no|true|false)\b|(?:not )?\w+(?=[^\w ']|\s*$))")
"""A yes or a no, or any other first word that stands alone."""
_MOST_CLASSES = 10
_NEARLY_ALL = 0.9


def is_a_class(labelled: Sequence[tuple[Content, bool]]) -> bool:
    """Tell whether answers open in only a few ways, and the way gives the label."""
    counts = Counter((_opening(content), label) for content, label in labelled)
    if all(word == str(label).lower() for word, label in counts):
        return bool(counts)
    asked = {(repr(prompt_of(content)), label) for content, label in labelled}
    if sum((prompt, not label) in asked for prompt, label in asked) > (1 - _NEARLY_ALL) * len(asked):
        return False  # questions have a good and a bad answer
    if sum(count for (word, label), count in counts.items() if truth(word) == label) >= _NEARLY_ALL * len(labelled):
        is_few = True  # even if the rows are sorted by class, or are too few to repeat a word
    else:
        words, labels = (set(it) for it in zip(*counts, strict=True))
        is_few = len(labels) == 2 and len(words) <= min(_MOST_CLASSES, len(labelled) / 2)
    # Each label is checked apart, since any word predicts one that nearly all rows have.
    foretold: Counter[bool] = Counter()
    for (word, label), count in counts.items():
        foretold[label] += count if word and count > counts[word, not label] else 0
    totals = Counter(label for _, label in labelled)
    return is_few and all(foretold[label] >= _NEARLY_ALL * total for label, total in totals.items())


def _opening(content: Content) -> str:
    turns = turns_of(content)
    answer = turns[-1]["content"] if turns else content.completions[0] if isinstance(content, Completions) else ""
    return match[1] if (match := _OPENING.match(answer[:100].lower())) else ""
