"""A run's reward functions and reward models. Each rank scores whole groups, and all get the whole table."""

import logging
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase

from truestep.config.grpo import GRPOConfig
from truestep.data.sets import ExampleSet
from truestep.distributed.agreement import digest, require_same
from truestep.errors import CollectError, InputError
from truestep.models.kinds import described
from truestep.models.loading import ModelSource
from truestep.parallel.placing import needs_all_ranks
from truestep.randomness import random_state, seeded
from truestep.rollout.records import Attempt, Judged
from truestep.rollout.reward_calls import KEYWORDS, Call, EventLoop, Fault, RewardFunction, decoded, name_of
from truestep.rollout.reward_faults import told
from truestep.rollout.reward_names import RewardFinder
from truestep.rollout.reward_parts import Part, extra_columns, mean_metrics
from truestep.tasks.base import Context
from truestep.tasks.policy.reward_models import RewardModel
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tracking.run_files import as_json

log = logging.getLogger(__name__)

_NOT_PASSED = ("prompt", *KEYWORDS)


class _Batch(NamedTuple):
    attempts: list[Attempt]
    lists: dict[str, list[Any]]
    """What the functions are given, with an entry for each completion."""
    group_size: int


class Rewards:
    """Checks the functions at once, and loads reward models only in `set_up`."""

    def __init__(self, reward_funcs: object, reward_processing_classes: object, context: Context, lm: CausalLM) -> None:
        self._context, self._lm, self._loop = context, lm, EventLoop()
        given, weights = list(map(RewardFinder(), _listed(reward_funcs))), context.trainer.args.reward_weights
        if not given:
            raise InputError("There is no reward. Pass reward_funcs: a function, a reward model, or a list of them.")
        classes = _listed(reward_processing_classes) or [None] * len(given)
        for name, values in (("reward_weights", weights), ("reward_processing_classes", classes)):
            if values is not None and len(values) != len(given):
                raise InputError(f"{name} must have one entry for each of {len(given)} rewards, not {len(values)}.")
        self._judges = [self._judge(*it) for it in zip(given, classes, strict=True)]
        self.names: list[str] = []
        for judge in self._judges:
            numbered = (f"{judge.name}_{number}" for number in range(2, len(given) + 1))
            judge.name = next(it for it in (judge.name, *numbered) if it not in self.names)
            self.names.append(judge.name)
        self.functions = given
        """A script may replace a function in it, as to mend one."""
        self.processing_classes = [getattr(it, "processing_class", None) for it in self._judges]
        require_same(context.processes, "rewards", {"reward_funcs": self.names})
        self._columns: dict[str, None] = {}
        """Those that any row is known to have."""
        self._drawing: set[int] = set()
        """The functions that draw from the global random generators, and so are given the whole batch."""
        self._warned: set[str] = set()

    @property
    def model_sources(self) -> list[ModelSource]:
        return [it._source for it in self._judges if isinstance(it, RewardModel)]

    def expect(self, examples: ExampleSet, name: str, *, may_gain_columns: bool = False) -> None:
        """Note a dataset's columns, and check that the functions need no others, unless a `rollout_func` adds some."""
        keys = [key for it in examples.sample(1) for key in it.source]  # each row has all columns
        if hidden := [key for key in keys if key in KEYWORDS]:
            log.warning(f"{name}: reward functions are given their own {hidden[0]!r}, not the column. Rename it.")
        self._columns |= (columns := _passed(keys))
        if not may_gain_columns and (lack := self._lack_among(columns)):
            raise InputError(f"{name}: {lack}")
        for judge in self._judges:
            if isinstance(judge, RewardFunction) and not may_gain_columns:
                judge.check(examples)

    def set_up(self, place: Callable[[nn.Module], None]) -> None:
        for at, judge in enumerate(self._judges):
            if isinstance(judge, RewardModel):
                judge.set_up(place)
                self.functions[at] = judge.model

    def score(self, attempts: list[Attempt], group_size: int) -> Judged:
        """Score a generation batch. If a function fails on any rank, all raise a `CollectError`."""
        self._take_replacements()
        columns = self._columns | _passed(key for it in attempts for key in it.row)
        if lack := self._lack_among(columns):
            raise CollectError(f"{attempts[0].origin}: {lack}")
        lists = {name: [it.row.get(name) for it in attempts] for name in columns}
        lists["prompts"] = [it.row["prompt"] for it in attempts]
        lists["completion_ids"] = [it.completion_ids.tolist() for it in attempts]
        parses = isinstance(self._context.trainer.args, GRPOConfig)  # as in TRL, RLOO does not
        lists["completions"] = [decoded(it, self._lm.tokenizer, parses=parses) for it in attempts]
        batch = _Batch(attempts, lists, group_size)

        parts = self._gathered(batch, range(len(self._judges)))
        if drawing := [at for at, its in parts.items() if at not in self._drawing and any(it.has_drawn for it in its)]:
            self._drawing.update(drawing)
            names = ", ".join(self.names[at] for at in drawing)
            log.info(f"{names} draws from a global random generator, so one process calls it with all completions.")
            parts |= self._gathered(batch, drawing)
        rewards = np.array([[value for it in its for value in it.rewards] for its in parts.values()], np.float64)
        named = list(zip(self.names, parts.values(), strict=True))
        metrics, extra = mean_metrics(named, self._warned), extra_columns(named, self._warned)
        return Judged(rewards.T.copy(), lists["completions"], metrics, extra)

    def _judge(self, given: Any, processing_class: object) -> RewardFunction | RewardModel:
        if _is_a_model(given):
            return RewardModel(given, processing_class, self._context, self._lm.tokenising.day or date.today())
        if not callable(given) or isinstance(given, PreTrainedTokenizerBase | nn.DataParallel) or _is_a_pipeline(given):
            raise InputError(f"reward_funcs takes functions, reward models and their names, not {described(given)}.")
        if processing_class is not None:
            log.info(f"reward_processing_classes has no effect on {name_of(given)}, which is no reward model.")
        return RewardFunction(given, name_of(given))

    def _take_replacements(self) -> None:
        if len(self.functions) != len(self._judges):
            raise CollectError(
                f"reward_funcs must keep its {len(self._judges)} entries. For more, build a new trainer."
            )
        for at, (given, judge) in enumerate(zip(self.functions, self._judges, strict=True)):
            if given is not (judge.model if isinstance(judge, RewardModel) else judge.function):
                if _is_a_model(given) or not callable(given):
                    raise CollectError(f"Only a function can replace reward_funcs[{at}] once the trainer is built.")
                self._judges[at] = RewardFunction(given, judge.name)
                self._drawing.discard(at)

    def _lack_among(self, columns: Mapping[str, None]) -> str | None:
        lacks = ((it.name, it.lack_among(columns)) for it in self._judges if isinstance(it, RewardFunction))
        return next((f"the reward function {name!r} {lack}" for name, lack in lacks if lack), None)

    def _gathered(self, batch: _Batch, places: Sequence[int]) -> dict[int, list[Part]]:
        """Call those functions on this rank's groups, and return each one's parts in the order of the ranks."""
        processes, spans = self._context.processes, {at: self._span(batch, at) for at in places}
        calls, drawn, parts = {at: Call() for at in places}, set(), {}
        for at in (it for it in places if spans[it]):
            with self._alone_with(at), self._seeded(at, spans[at]):
                before = digest(random_state())
                calls[at] = self._start(batch, at, spans[at])
                if processes.size > 1 and digest(random_state()) != before:
                    drawn.add(at)
        with processes.busy():
            with self._seeded(len(self._judges), spans[places[0]]):
                self._loop.finish((calls[at], len(spans[at])) for at in places)
            failed = next((at for at in places if calls[at].fault), None)
            for at, call in calls.items():
                failure = self._failure(batch, at, spans[at], call) if at == failed else None
                error = call.fault.error if failure and call.fault else None
                trace = "".join(traceback.format_exception(error)) if error else ""
                parts[at] = Part(call.rewards, call.metrics, as_json(call.extra), failure, trace, at in drawn)
        by_rank = processes.gather("the rewards", parts)
        for at in places:
            for rank, part in ((rank, it[at]) for rank, it in enumerate(by_rank) if it[at].failure):
                raised, fault = CollectError(part.failure), calls[at].fault
                if rank != processes.rank and part.trace:
                    raised.add_note(f"On rank {rank}: {part.trace}")
                raise raised from (fault.error if fault and rank == processes.rank else None)
        return {at: [it[at] for it in by_rank] for at in places}

    def _span(self, batch: _Batch, at: int) -> range:
        """Choose the completions that this rank gives a function."""
        processes, count, size = self._context.processes, len(batch.attempts), batch.group_size
        if at in self._drawing:
            return range(count if at % processes.size == processes.rank else 0)
        start, stop = (-(-(count // size) * rank // processes.size) for rank in (processes.rank, processes.rank + 1))
        return range(start * size, stop * size)

    def _alone_with(self, at: int) -> AbstractContextManager[None]:
        """Have the other ranks wait however long it takes, unless they lend this one their shards."""
        judge = self._judges[at]
        is_sharded = isinstance(judge, RewardModel) and needs_all_ranks(judge.model)
        return nullcontext() if is_sharded else self._context.processes.busy()

    def _seeded(self, at: int, span: range) -> AbstractContextManager[None]:
        return seeded(self._context.trainer.args.seed, self._context.callbacks.state.global_step, at, span.start)

    def _start(self, batch: _Batch, at: int, span: range) -> Call:
        judge, lists = self._judges[at], {name: it[span.start : span.stop] for name, it in batch.lists.items()}
        if isinstance(judge, RewardModel):
            return judge.call(batch.attempts[span.start : span.stop], lists["completions"])
        return judge.start(lists, self._context.callbacks.state)

    def _failure(self, batch: _Batch, at: int, span: range, call: Call) -> str:
        def retry(part: range) -> Fault | None:
            with self._seeded(at, part):
                self._loop.finish([(again := self._start(batch, at, part), len(part))])
            return again.fault

        assert call.fault
        kind = "model" if isinstance(self._judges[at], RewardModel) else "function"
        story = told(call.fault, span, retry, batch.attempts, batch.lists["completions"], batch.group_size)
        return f"The reward {kind} {self.names[at]!r} {story}"


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _is_a_model(given: object) -> bool:
    return isinstance(given, str | os.PathLike) or (isinstance(given, nn.Module) and hasattr(given, "config"))


def _passed(keys: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(key for key in keys if isinstance(key, str) and key not in _NOT_PASSED)


def _is_a_pipeline(given: object) -> bool:
    return type(given).__module__.startswith("transformers.pipelines")  # which takes seconds to import
