"""The student's own answers to a step's prompts, as examples to distil on."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.config.distillation import DistillationConfig
from truestep.data.examples import Example, TokenSequence
from truestep.objective import MicroBatch, Sums
from truestep.rollout.records import Attempt, Completion, Groups, Judged
from truestep.tasks.policy import figures
from truestep.tasks.sequences.splitter import SequenceSplitter


@dataclass(frozen=True, eq=False)
class _WithFigures(Example):
    """The first example of a step, which carries the metrics of all its completions."""

    figures: Sums | None = None


@dataclass(frozen=True)
class SplitterWithFigures(SequenceSplitter):
    """Hands the completions' metrics to the step, in a micro-batch that gets no pass."""

    def __call__(self, examples: Sequence[Example], batch_size: int) -> list[MicroBatch]:
        known = [MicroBatch(None, {}, 0, known=it.figures) for it in examples if isinstance(it, _WithFigures)]
        return super().__call__(examples, batch_size) + known

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        return [] if batch.known else super().halves(batch)


def within(args: DistillationConfig, rows: Sequence[Example], limit: int | None) -> DistillationConfig:
    """Return settings that sample no more than the shortest prompt has room for, in `limit` tokens."""
    if limit:
        args, room = copy.copy(args), limit - min(len(it.sequences[0]) for it in rows)
        args.max_completion_length = min(args.max_completion_length or room, room)
    return args


def cut(completion: Completion, row: Example, limit: int | None) -> Completion:
    """End a completion where it and its prompt have `limit` tokens."""
    if not limit or len(completion.ids) <= (room := limit - len(row.sequences[0])):
        return completion
    return Completion(completion.ids[:room], completion.log_probs[:room], completion.entropies[:room], True)


def answered(rows: Sequence[Example], completions: Sequence[Completion]) -> list[Example]:
    """Put each completion after its prompt, as the tokens to train."""
    examples = []
    for row, completion in zip(rows, completions, strict=True):
        [prompt] = row.sequences
        ids = np.concatenate([prompt.ids, completion.ids])
        sequence = TokenSequence(ids, np.arange(len(ids)) >= len(prompt)).weighted(float(prompt.weights_or_ones[0]))
        examples.append(replace(row, sequences=(sequence,), source=None))
    sums = figures.of_lengths([len(it.ids) for it in completions], [it.is_truncated for it in completions])
    return [_WithFigures(**vars(examples[0]), figures=sums), *examples[1:]]


def as_groups(
    rows: Sequence[Example], completions: Sequence[Completion], tokenizer: Any, step: int, *, training: bool
) -> Groups:
    """Describe the completions for the user, each as a group of its own with no reward."""
    pairs = list(zip(rows, completions, strict=True))
    attempts = [Attempt(row.origin, row.source or {}, row.sequences[0].ids, it.ids) for row, it in pairs]
    texts = tokenizer.batch_decode([it.ids.tolist() for it in completions], skip_special_tokens=True)
    judged, unknown = Judged(np.empty((len(rows), 0)), texts, {}, {}), np.full(len(rows), np.nan)
    return Groups(step, training, 1, attempts, judged, [], unknown, unknown, [it.is_truncated for it in completions])
