"""Scoring rollouts without gradients, divided among the ranks: by the reference, or by the policy ahead of a step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from truestep.distributed.base import Processes
from truestep.models.casts import keeping_casts
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.parallel.placing import needs_all_ranks
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.scorer import Scorer
from truestep.tasks.policy.rollouts import ByToken, Rollout
from truestep.tasks.policy.splitter import RolloutSplitter, rollouts_of
from truestep.versions import is_checkpointing


class Rated(NamedTuple):
    log_probs: ByToken
    entropies: ByToken


def rated(
    rollouts: Sequence[Rollout],
    scorer: Scorer,
    temperature: float,
    splitter: RolloutSplitter,
    batch_size: int,
    processes: Processes,
) -> dict[Rollout, Rated]:
    """Score the rollouts that have a trained token. Every rank passes them all, and gets all the scores."""
    if not (rollouts := [it for it in rollouts if it.sequences]):
        return {}
    places = {rollouts[at]: at for at in scorer.planner.divide(rollouts, processes.size)[processes.rank]}
    batches = replace(splitter, planner=scorer.planner, routed=False).passes(list(places), batch_size)
    with torch.no_grad(), in_mode(scorer.model, training=False), keeping_casts(unless=is_checkpointing(scorer.model)):
        own = {places[it]: found for batch in batches for it, found in _rated(scorer, temperature, batch.inputs)}
    return {rollouts[at]: it for part in processes.gather("the scores of completions", own) for at, it in part.items()}


def _rated(scorer: Scorer, temperature: float, batch: SequenceBatch) -> Iterator[tuple[Rollout, Rated]]:
    if (scores := unless_out_of_memory(partial(_scores, scorer, temperature, batch))) is not None:
        rollouts = rollouts_of(batch.examples)
        parts = np.split(scores, np.cumsum([it.trained_count for it in rollouts])[:-1], axis=1)
        yield from ((rollout, Rated(*part)) for rollout, part in zip(rollouts, parts, strict=True))
    elif (halves := batch.halves()) and not needs_all_ranks(scorer.model):
        for half in halves:
            yield from _rated(scorer, temperature, half)
    else:
        reason = "a pass under FSDP2 is not taken again" if halves else "that is a single completion"
        raise fatal("Scoring completions", [it.origin for it in batch.examples], reason)


def _scores(scorer: Scorer, temperature: float, batch: SequenceBatch) -> ByToken:
    with scorer.ready_for(batch):
        scores, _ = scorer(batch, replace(scorer.head, temperature=temperature))
    return torch.stack([scores.log_probs, scores.entropies]).float().cpu().numpy()
