"""Goes through a run's steps with its own sampler and splitter, and counts what the model would be given."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from typing import Any

import numpy as np
from transformers import TrainerControl

from truestep.data.examples import Example, TokenSequence
from truestep.data.sets import ExampleSet, Prepared
from truestep.engine.schedule import Schedule
from truestep.scoring.planner import SequenceBatch
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.sequences.splitter import SequenceSplitter

_MOST_OF_A_STREAM = 2000


@dataclass
class Counts:
    tokens: float = 0
    computed: float = 0
    """The tokens that go through the model, once prefixes are shared."""
    slowest: float = 0
    """Those of the busiest process of each step."""
    is_whole: bool = True
    """Whether every step was counted. If not, the totals are scaled up."""
    largest: dict[bool, SequenceBatch] = field(default_factory=dict)
    """The largest micro-batch, by whether it is alone in its step."""


@dataclass(frozen=True)
class Steps:
    """The examples of a run's steps. A prompt is given completions of `new_tokens`, which share nothing else."""

    examples: ExampleSet
    schedule: Schedule
    new_tokens: int = 0
    longest: int | None = None
    """The most tokens in a prompt with its completion."""

    def counted(self, splitter: SequenceSplitter, processes: int, most_examples: int) -> Counts:
        args, total = self.schedule.args, self.schedule.total_steps
        most_examples = most_examples if isinstance(self.examples, Prepared) else _MOST_OF_A_STREAM
        wanted = min(total, max(1, most_examples // args._step_size))
        counts = _counts(self._some(wanted), splitter, processes, args.per_device_train_batch_size)
        return _scaled(counts, total / wanted)

    def counted_for_evaluation(self, examples: ExampleSet, splitter: SequenceSplitter, most_examples: int) -> Counts:
        args: Any = self.schedule.args
        rows = examples.sample(most_examples if isinstance(examples, Prepared) else _MOST_OF_A_STREAM)
        answered, size = self.answered(rows, getattr(args, "_eval_group_size", 1)), args.per_device_eval_batch_size
        parts = (answered[start : start + 8 * size] for start in range(0, len(answered), 8 * size))
        return _scaled(_counts(parts, splitter, 1, size), (examples.count or len(rows)) / len(rows))

    def answered(self, rows: Sequence[Example], group_size: int) -> list[Example]:
        if not rows[0].is_prompt:
            return list(rows)
        rollouts: list[Example] = []
        for group, row in enumerate(rows):
            prompt = row.sequences[0].ids
            new = min(self.new_tokens, self.longest - len(prompt)) if self.longest else self.new_tokens
            for _ in range(group_size):
                ids = np.concatenate([prompt, np.full(max(1, new), -1 - len(rollouts))])
                sequence = TokenSequence(ids, np.arange(len(ids)) >= len(prompt))
                rollouts.append(Rollout((sequence,), row.origin, group=group, tokens=len(ids)))
        return rollouts

    def _some(self, wanted: int) -> Iterator[list[Example]]:
        """Yield that many steps: from all over the run or, of a stream, its first."""
        schedule, examples = self.schedule, self.examples
        args: Any = schedule.args
        sampler: Any = schedule.sampler
        size, repeats = args._step_size, args._stride[1]
        if isinstance(examples, Prepared):
            numbers = np.linspace(0, schedule.total_steps - 1, wanted).round().astype(int).tolist()
            draws = (
                (examples.fetch(sampler.indices(*divmod(first * repeats, schedule.steps_per_epoch))), list(its))
                for first, its in groupby(numbers, lambda it: it // repeats)
            )
        else:
            drawn = (it for epoch in count() for it, _ in examples.selections(getattr(sampler, "once", sampler), epoch))
            draws = ((it, list(range(repeats))) for it in drawn)

        def steps() -> Iterator[list[Example]]:
            for rows, its_numbers in draws:  # a generation batch serves several steps
                batch = self.answered(rows, getattr(args, "num_generations", 1))
                starts = (it % repeats % -(-len(batch) // size) * size for it in its_numbers)
                yield from (batch[start : start + size] for start in starts)

        return islice(steps(), wanted)


def evaluations_and_checkpoints(schedule: Schedule) -> tuple[int, int]:
    """Count them as the command makes them, which evaluates at the end if its last step has not."""
    args, state = schedule.args, schedule.first_state()
    evaluations, checkpoints, is_evaluated = int(args.eval_on_start), 0, False
    for step in range(1, state.max_steps + 1):
        state.global_step, state.epoch, control = step, step / schedule.steps_per_epoch, TrainerControl()
        schedule.after_step(state, control)
        if step % schedule.steps_per_epoch == 0 or control.should_training_stop:
            schedule.after_epoch(state, control)
        is_evaluated = control.should_evaluate
        evaluations, checkpoints = evaluations + is_evaluated, checkpoints + control.should_save
    return evaluations + (args.load_best_model_at_end or not is_evaluated), checkpoints


def _counts(steps: Iterable[list[Example]], splitter: SequenceSplitter, processes: int, batch_size: int) -> Counts:
    counts, sizes = Counts(), {True: 0, False: 0}
    for examples in steps:
        by_rank = []
        for places in splitter.planner.divide(examples, processes):
            batches = splitter([examples[it] for it in places], batch_size)
            by_rank.append(0)
            for batch in batches:
                size, is_alone = batch.inputs.size, len(batches) == 1
                counts.tokens, by_rank[-1] = counts.tokens + batch.tokens, by_rank[-1] + size
                if size > sizes[is_alone]:
                    sizes[is_alone], counts.largest[is_alone] = size, batch.inputs
        counts.computed, counts.slowest = counts.computed + sum(by_rank), counts.slowest + max(by_rank)
    return counts


def _scaled(counts: Counts, factor: float) -> Counts:
    return Counts(
        factor * counts.tokens, factor * counts.computed, factor * counts.slowest, factor == 1, counts.largest
    )
