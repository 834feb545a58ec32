"""The reference's scores: each sequence's once, from the run's folder, the cache or the model."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.caches import cache_folder
from truestep.config.language_model import LanguageModelArguments
from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.distributed.base import Processes
from truestep.models.casts import keeping_casts
from truestep.models.modes import in_mode
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.parallel.placing import needs_all_ranks
from truestep.scoring.planner import Budget, SequenceBatch, budget_for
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


class ReferenceSettings(NamedTuple):
    """What a method lets its users decide about the reference. See `DPOConfig`."""

    noun: str = "example"
    """What messages call an example."""
    precompute: bool | None = None
    batch_size: int | None = None
    cache_dir: str | None = None
    sync_steps: int | None = None
    sync_share: float = 0.0

    @property
    def precomputes(self) -> bool:
        return self.precompute is not False and not self.sync_steps


class Reference:
    """A frozen model's log-probs, computed once. Every rank holds them all, since an example may fall to any."""

    def __init__(
        self,
        model: ReferenceModel,
        args: LanguageModelArguments,
        settings: ReferenceSettings,
        processes: Processes,
        change: Callable[[Scorer], Scorer] = lambda scorer: scorer,
    ) -> None:
        self.model, self.args, self.settings = model, args, settings
        self._processes, self._change = processes, change
        self._scores: Scores = {}
        self._runs_own: ScoreFolder | None = None
        self._limit: int | None = None
        """The most tokens in a micro-batch before sharing, once memory has run out."""

    def log_probs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Look up the log-prob of every trained token, in the order in which a `Scorer` gives them."""
        return torch.from_numpy(np.concatenate([self._scores[key_of(sequence)] for sequence in sequences]))

    def follow(self, policy: Scorer) -> None:
        """Drop the scores from before a change to the reference's hooks or layers."""
        if self.model.follow(policy):
            self.forget()

    def ensure(self, examples: Sequence[Example], processes: Processes) -> None:
        """Score the examples that are new. Each of the `processes` passes its own."""
        missing = self._missing(examples)
        if any(processes.gather("the reference's examples", bool(missing))):
            with self.model.present(), keeping_casts(unless=self.args._checkpoints_activations):
                scorer = self._change(self.model.scorer())
                scores = self._scores_of(scorer, self._plan(scorer, missing))
                self._add(self._processes.gather("the reference's scores", scores))

    def precompute(self, examples: Sequence[Example], bar: Bar) -> None:
        """Take the examples' scores from the cache, and compute and cache the others. Every rank passes them all."""
        if not (missing := self._missing(examples)):
            return
        folder = Path(self.settings.cache_dir or cache_folder()).expanduser() / "reference-v1"
        processes, cache = self._processes, ScoreFolder(folder / self.model.name_in_cache)
        wanted = {key_of(sequence) for sequence in sequences_of(missing)}
        self._add([processes.from_main("the reference's cache", lambda: self._read(cache, wanted))])
        cached, missing = len(missing) - len(self._missing(missing)), self._missing(missing)
        log.info(f"The reference: {len(missing):,} {self.settings.noun}s to score, {cached:,} from the cache.")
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
                self._write(cache, added)
                advance(sum(len(batch.examples) for batch in turn))

    def keep_in(self, folder: Path) -> None:
        """Take the scores that are in a run's folder, and put there all that are or will be used."""
        self._runs_own = ScoreFolder(folder)
        stored = self._processes.from_main("the run's reference scores", partial(self._read, self._runs_own))
        self._write(self._runs_own, {key: scores for key, scores in self._scores.items() if key not in stored})
        self._scores |= stored

    def forget(self) -> None:
        self._scores, self._runs_own = {}, None

    def _missing(self, examples: Iterable[Example]) -> list[Example]:
        by_keys = {tuple(map(key_of, it.sequences)): it for it in examples}
        return [it for keys, it in by_keys.items() if not all(key in self._scores for key in keys)]

    def _add(self, parts: list[Scores]) -> Scores:
        added = {key: scores for part in parts for key, scores in part.items() if key not in self._scores}
        self._scores |= added
        if self._runs_own:
            self._write(self._runs_own, added)
        return added

    def _read(self, folder: ScoreFolder, wanted: set[bytes] | None = None) -> Scores:
        return {} if self.model.runs_users_code else folder.read(wanted)

    def _write(self, folder: ScoreFolder, scores: Scores) -> None:
        """Store scores, unless they depend on a user's code, which a folder's name says nothing of."""
        if self._processes.is_main and not self.model.runs_users_code:
            folder.add(scores)

    def _plan(self, scorer: Scorer, examples: list[Example]) -> list[SequenceBatch]:
        args, plan = self.args, scorer.planner.plan
        if size := self.settings.batch_size:
            examples = sorted(examples, key=lambda it: sort_key(it.sequences[0].ids))  # neighbours share the most
            groups = (examples[start : start + size] for start in range(0, len(examples), size))
            return [batch for group in groups for batch in plan(group, _UNBOUNDED)]
        longest = max(map(len, sequences_of(examples)), default=0)
        widest = max((len(it.sequences) for it in examples), default=0)
        implied = _ROOM_WITHOUT_GRADIENTS * widest * args.per_device_train_batch_size * longest
        device = scorer.precision.device
        room = None if device.type == "cpu" else _ROOM_ON_A_GPU
        budget = budget_for(args.max_tokens_per_micro_batch, implied, longest, device, room)
        return plan(examples, Budget(budget.most))

    def _scores_of(self, scorer: Scorer, batches: Iterable[SequenceBatch]) -> Scores:
        scores: Scores = {}
        for batch in batches:
            sequences = batch.sequences
            if (log_probs := self._if_it_fits(scorer, batch)) is None:
                scores |= self._scores_of(scorer, batch.halves())
            elif log_probs.isnan().any() and len(batch.examples) > 1:  # it spreads to an example's neighbours
                scores |= self._scores_of(scorer, scorer.planner.plan(batch.examples, Budget(0)))
            else:
                parts = log_probs.split([sequence.trained_count for sequence in sequences])
                scores |= {key_of(it): part.numpy().copy() for it, part in zip(sequences, parts, strict=True)}
        return scores

    def _if_it_fits(self, scorer: Scorer, batch: SequenceBatch) -> Tensor | None:
        """Score a micro-batch, or return None if it must be halved for want of memory."""
        size, is_one = sum(map(len, batch.sequences)), len(batch.examples) == 1
        if self._limit and size > self._limit and not is_one:
            return None
        if (log_probs := unless_out_of_memory(partial(_log_probs, scorer, batch))) is None:
            if is_one or needs_all_ranks(scorer.model):
                reason = f"that is a single {self.settings.noun}" if is_one else "a pass under FSDP2 is not taken again"
                raise fatal(f"The reference's pass over {size:,} tokens", (), reason)
            self._limit = (size + 1) // 2
            log.warning(f"The reference ran out of memory. It goes on with at most {self._limit:,} tokens at a time.")
        return log_probs


def _log_probs(scorer: Scorer, batch: SequenceBatch) -> Tensor:
    with torch.no_grad(), in_mode(scorer.model, training=False), scorer.ready_for(batch):
        return scorer(batch, replace(scorer.head, detail=Detail.LOG_PROBS))[0].log_probs.cpu()
