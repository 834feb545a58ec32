"""The reference's scores: each sequence's once, from the run's folder, the cache or the model."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truestep.caches import cache_folder
from truestep.config.dpo import DPOConfig
from truestep.data.examples import TokenSequence
from truestep.distributed.base import Processes
from truestep.models.casts import keeping_casts
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.parallel.shards import shards_of
from truestep.scoring.planner import Budget, Group, SequenceBatch, budget_for
from truestep.scoring.reference.models import ReferenceModel
from truestep.scoring.reference.score_files import ScoreFolder, Scores, key_of
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import Detail
from truestep.scoring.tree import sort_key

log = logging.getLogger(__name__)

Bar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
_ROOM_WITHOUT_GRADIENTS = 4  # times the tokens of a training pass, which keeps every layer's activations
_ROOM_ON_A_GPU = 8192  # tokens
_UNBOUNDED = Budget(2**62)


class Reference:
    """Every process holds all scores, since a pair may fall to any of them."""

    def __init__(
        self,
        model: ReferenceModel,
        args: DPOConfig,
        processes: Processes,
        change: Callable[[Scorer], Scorer] = lambda scorer: scorer,
    ) -> None:
        self.model, self.args = model, args
        self._processes, self._change = processes, change
        self._scores: Scores = {}
        self._runs_own: ScoreFolder | None = None
        self._limit: int | None = None
        """On a micro-batch's tokens before sharing, once memory has run out."""

    def log_probs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        return torch.from_numpy(np.concatenate([self._scores[key_of(sequence)] for sequence in sequences]))

    def ensure(self, pairs: Sequence[Group], processes: Processes) -> None:
        """Each of the `processes` scores those of its own pairs that are new."""
        missing = self._missing(pairs)
        if any(processes.gather("the reference's pairs", bool(missing))):
            with self.model.present(), keeping_casts(unless=self.args._checkpoints_activations):
                scorer = self._change(self.model.scorer())
                scores = self._scores_of(scorer, self._plan(scorer, missing))
                self._add(self._processes.gather("the reference's scores", scores))

    def precompute(self, pairs: Sequence[Group], bar: Bar) -> None:
        """Every process is given all the pairs."""
        if not (missing := self._missing(pairs)):
            return
        processes, cache = self._processes, ScoreFolder(self._cache_folder / self.model.name_in_cache)
        wanted = {key_of(sequence) for pair in missing for sequence in pair}
        self._add([processes.from_main("the reference's cache", lambda: cache.read(wanted))])
        cached, missing = len(missing) - len(self._missing(missing)), self._missing(missing)
        log.info(f"The reference: {len(missing):,} pairs to score, {cached:,} from the cache.")
        if not missing:
            return
        with (
            self.model.present(),
            keeping_casts(unless=self.args._checkpoints_activations),
            bar("reference", len(missing)) as advance,
        ):
            self.model.check()
            batches = self._plan(scorer := self.model.scorer(), missing)
            for start in range(0, len(batches), processes.size):
                turn = batches[start : start + processes.size]
                own = self._scores_of(scorer, turn[processes.rank : processes.rank + 1])
                added = self._add(processes.gather("the reference's scores", own))
                if processes.is_main:
                    cache.add(added)
                advance(sum(len(batch.sequences) for batch in turn) // 2)

    def keep_in(self, folder: Path) -> None:
        """Take the scores that are in a run's folder, and put there all that are or will be used."""
        self._runs_own = ScoreFolder(folder)
        stored = self._processes.from_main("the run's reference scores", self._runs_own.read)
        if self._processes.is_main:
            self._runs_own.add({key: scores for key, scores in self._scores.items() if key not in stored})
        self._scores |= stored

    def forget(self) -> None:
        self._scores, self._runs_own = {}, None

    @property
    def _cache_folder(self) -> Path:
        return Path(self.args.ref_cache_dir or cache_folder()).expanduser() / "reference-v1"

    def _missing(self, pairs: Iterable[Group]) -> list[Group]:
        by_keys = {tuple(map(key_of, pair)): pair for pair in pairs}
        return [pair for keys, pair in by_keys.items() if not all(key in self._scores for key in keys)]

    def _add(self, parts: list[Scores]) -> Scores:
        added = {key: scores for part in parts for key, scores in part.items() if key not in self._scores}
        self._scores |= added
        if self._runs_own and self._processes.is_main:
            self._runs_own.add(added)
        return added

    def _plan(self, scorer: Scorer, pairs: list[Group]) -> list[SequenceBatch]:
        args, plan = self.args, scorer.planner.plan
        if size := args.precompute_ref_batch_size:
            pairs = sorted(pairs, key=lambda pair: sort_key(pair[0].ids))  # neighbours share the most
            return [it for start in range(0, len(pairs), size) for it in plan(pairs[start : start + size], _UNBOUNDED)]
        longest = max((len(sequence) for pair in pairs for sequence in pair), default=0)
        implied = _ROOM_WITHOUT_GRADIENTS * 2 * args.per_device_train_batch_size * longest
        device = scorer.precision.device
        room = None if device.type == "cpu" else _ROOM_ON_A_GPU
        budget = budget_for(args.max_tokens_per_micro_batch, implied, longest, device, room)
        return plan(pairs, Budget(budget.most))

    def _scores_of(self, scorer: Scorer, batches: Iterable[SequenceBatch]) -> Scores:
        scores: Scores = {}
        for batch in batches:
            sequences = batch.sequences
            if (log_probs := self._if_it_fits(scorer, batch)) is None:
                middle = len(sequences) // 4 * 2
                scores |= self._scores_of(scorer, [batch.part(0, middle), batch.part(middle, len(sequences))])
            elif log_probs.isnan().any() and len(sequences) > 2:  # it spreads to a pair's neighbours
                pairs = list(zip(sequences[::2], sequences[1::2], strict=True))
                scores |= self._scores_of(scorer, scorer.planner.plan(pairs, Budget(0)))
            else:
                parts = log_probs.split([sequence.trained_count for sequence in sequences])
                scores |= {key_of(it): part.numpy().copy() for it, part in zip(sequences, parts, strict=True)}
        return scores

    def _if_it_fits(self, scorer: Scorer, batch: SequenceBatch) -> Tensor | None:
        """The log-probs of a micro-batch, or None if it must be halved for want of memory."""
        size, is_one_pair = sum(map(len, batch.sequences)), len(batch.sequences) <= 2
        if self._limit and size > self._limit and not is_one_pair:
            return None
        if (log_probs := unless_out_of_memory(partial(_log_probs, scorer, batch))) is None:
            if is_one_pair or shards_of(scorer.model):
                reason = "that is a single pair" if is_one_pair else "a pass under FSDP2 is not taken again"
                raise fatal(f"The reference's pass over {size:,} tokens", (), reason)
            self._limit = (size + 1) // 2
            log.warning(f"The reference ran out of memory. It goes on with at most {self._limit:,} tokens at a time.")
        return log_probs


def _log_probs(scorer: Scorer, batch: SequenceBatch) -> Tensor:
    with torch.no_grad(), in_mode(scorer, training=False), scorer.ready_for(batch):
        return scorer(batch, Detail.LOG_PROBS)[0].log_probs.cpu()
