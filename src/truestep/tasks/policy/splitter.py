"""Cutting a step's rollouts into micro-batches: groups stay whole, and those without a gradient get no pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.data.step_shards import Step
from truestep.objective import MicroBatch, StepShard, Sums
from truestep.scoring.planner import Budget, SequenceBatch
from truestep.tasks.policy.rollouts import Rollout
from truestep.tasks.sequences.splitter import SequenceSplitter

_ON_A_CPU = 2048  # tokens in a pass, unless the batch size implies more
_STAND_IN = TokenSequence(np.arange(8), np.arange(8) >= 6)


@dataclass(frozen=True)
class RolloutSplitter(SequenceSplitter):
    """Each micro-batch also counts its rollouts' `shares` of the divisor, and their `uncertain_tokens`."""

    def __call__(self, examples: Sequence[Any], batch_size: int) -> list[MicroBatch]:
        rollouts: Sequence[Rollout] = examples
        batches = self.passes([it for it in rollouts if it.needs_pass], batch_size)
        if idle := [it for it in rollouts if not it.needs_pass]:
            counted = self._counted(SequenceBatch(self.planner.layout, idle))
            batches.append(replace(counted, tokens=sum(it.tokens for it in idle), size=0, known=Sums({})))
        batches += [MicroBatch(None, {}, 0, known=it.figures) for it in rollouts if it.figures]
        for rollout in (it for it in rollouts if it.stands_in):
            # A few tokens, times 0, give the weights a gradient of zeros, with which the optimizer still takes a step.
            [few] = self.planner.plan([Example((_STAND_IN,), rollout.origin)], Budget(0), routed=self.routed)
            batches.append(MicroBatch(replace(few, is_filler=True), {}, 0, origins=[rollout.origin]))
        return batches

    def passes(self, rollouts: Sequence[Rollout], batch_size: int) -> list[MicroBatch]:
        """Plan whole groups where they fit, so that no prompt is read twice."""
        if not rollouts:
            return []
        planner = self.planner
        budget = self.budget(max(map(len, sequences_of(rollouts))), batch_size)
        most = min(budget.most, planner.row_limit or budget.most)
        members: dict[Example, list[Rollout]] = {}
        for _, found in groupby(rollouts, attrgetter("group")):
            whole = Example(tuple(sequences_of(group := list(found))), group[0].origin)
            fits = planner.layout == "tree" and SequenceBatch("tree", [whole], self.routed).size <= most
            members |= {whole: group} if fits else {it: [it] for it in group}
        batches = planner.plan(list(members), budget, routed=self.routed)
        return [
            self._counted(replace(it, examples=[r for unit in it.examples for r in members[unit]])) for it in batches
        ]

    def budget(self, longest: int, batch_size: int) -> Budget:
        """Take as many tokens as there is room for, since each further pass reads the shared prefix again."""
        if self.token_budget or self.device.type != "cpu":
            return Budget(super().budget(longest, batch_size).most)
        most = max(batch_size * longest, _ON_A_CPU)
        return Budget(min(most, self.room or most))

    def halves(self, batch: MicroBatch) -> list[MicroBatch]:
        return [] if batch.known else super().halves(batch)

    def shard(self, step: Step, batch_size: int) -> StepShard:
        rollouts: list[Rollout] = step.fetch_all()
        busy, idle = ([at for at, it in enumerate(rollouts) if it.needs_pass == kind] for kind in (True, False))
        own = self.planner.divide([rollouts[at] for at in busy], step.parts)[step.part] if busy else []
        places = sorted([busy[at] for at in own] + (idle if step.part == 0 else []))
        return StepShard(places, self([rollouts[at] for at in places], batch_size))

    def _counted(self, batch: SequenceBatch) -> MicroBatch:
        counted, rollouts = super()._counted(batch), rollouts_of(batch.examples)
        uncertain = (it.trained_count if it.is_uncertain is None else int(it.is_uncertain.sum()) for it in rollouts)
        more = {"shares": sum(it.share for it in rollouts), "uncertain_tokens": sum(uncertain)}
        return replace(counted, counts={**counted.counts, **more})


def rollouts_of(examples: Sequence[Example]) -> list[Rollout]:
    return [it for it in examples if isinstance(it, Rollout)]
