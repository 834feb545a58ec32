"""One of the models that are compared: it reads the rows with its own tokenizer, and scores and answers them."""

import gc
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TrainerState

from truestep.comparing.reading import READERS
from truestep.comparing.rows import Row
from truestep.config.language_model import LanguageModelArguments
from truestep.config.sampling import SamplingArguments
from truestep.data.encoding.prompts import PromptEncoder
from truestep.data.encoding.statistics import DataStatistics
from truestep.data.encoding.tokenizer_calls import Batcher, Ids
from truestep.data.examples import Example, TokenSequence, sequences_of
from truestep.data.formats.labels import LABEL
from truestep.data.reading.tables import Table
from truestep.data.rows import RowError, row_count
from truestep.data.sets import Use
from truestep.distributed.joining import join
from truestep.errors import InputError
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.models.precision import Precision
from truestep.parallel.placing import place
from truestep.rollout.records import Attempt
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.classifiers import scalar_head
from truestep.scoring.planner import SequenceBatch, budget_for
from truestep.scoring.scorer import Scorer
from truestep.tasks.base import Context
from truestep.tasks.policy.advantages import weighted_sum
from truestep.tasks.policy.rewards import Rewards
from truestep.tasks.rewards.objective import ranks_of
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.sequences.tokenising import Tokenised
from truestep.tracking.progress import Display

log = logging.getLogger(__name__)

_TOKENS_IN_A_PASS, _PROMPTS_AT_A_TIME = 8192, 256


class Rated(NamedTuple):
    """A sequence of a row, with what a model made of it."""

    sequence: TokenSequence
    rank: int
    """How many answers are better: 0 for a text, a chosen answer or a thumb up."""
    scores: NDArray[np.float32]
    """The log-probs of the trained tokens, or else the one reward."""
    hits: int = 0
    """The trained tokens that were the model's likeliest."""


@dataclass
class Outcome:
    """What one model made of one row."""

    rated: list[Rated] = field(default_factory=list)
    attempt: Attempt | None = None
    answer: str | None = None
    is_truncated: bool = False
    rewards: dict[str, float] = field(default_factory=dict)


class Subject:
    """Reads a model's config and tokenizer at once. Its weights are in memory only during `evaluate`."""

    def __init__(self, name: str, flag: str, method: str, args: LanguageModelArguments, precision: Precision) -> None:
        self.name, self.method, self.args, self._role, self._precision = name, method, args, flag[2:], precision
        self.lm, self._display = CausalLM(name, None, args, precision, as_classifier=method == "reward"), Display()
        if self.lm.tokenising.virtual_tokens:
            raise InputError(f"{flag} {name!r} is an adapter with virtual tokens, which only `trainer.evaluate` takes.")
        self.outcomes: dict[int, Outcome] = defaultdict(Outcome)
        """By the row's number."""
        self.examples: Tokenised
        self._rewards: Rewards | None = None

    @property
    def statistics(self) -> DataStatistics:
        """What became of the rows that it has read."""
        assert self.examples.statistics
        return self.examples.statistics

    def tokenised(self, table: Table, use: Use = "eval") -> Tokenised:
        return READERS[self.method].tokenised(self.lm.tokenising, self.args, table, "--data", use)

    def read(self, table: Table, reward_funcs: Sequence[str]) -> None:
        """Tokenise the rows, and check that the reward functions can read them."""
        self.examples = self.tokenised(table)
        if reward_funcs:
            host: Any = SimpleNamespace(args=self.args, state=TrainerState())  # all that rewards read of a trainer
            context = Context(host, join(), self._precision, self._display, host)
            self._rewards = Rewards(list(reward_funcs), None, context, self.lm)
            self._rewards.expect(self.examples, table.name)

    def evaluate(self, rows: Mapping[int, Row], sampling: SamplingArguments | None) -> None:
        """Score the rows, and with `sampling` answer them. Any reward model is loaded once this one is gone."""
        self._run_the_model([it for it in self.examples.items if it.row in rows], rows, sampling)
        self._free()
        if self._rewards:
            self._judge(self._rewards)
            self._rewards = None
            self._free()

    def _run_the_model(
        self, examples: list[Example], rows: Mapping[int, Row], sampling: SamplingArguments | None
    ) -> None:
        with self._display.tidy():
            model: Any = self.lm.load().requires_grad_(False).eval()
        self.lm.make_ready(model, [])
        self._place(model)
        scorer = self.lm.prober.probed(model, self._role, rows=lambda: [it.ids for it in sequences_of(examples[:4])])
        if self.method != "grpo":
            self._score(scorer, examples)
        if sampling:
            self._answer(scorer, self._attempts(examples, rows), sampling)

    def _score(self, scorer: Scorer, examples: list[Example]) -> None:
        longest = max(map(len, sequences_of(examples)), default=0)
        budget = budget_for(None, max(_TOKENS_IN_A_PASS, longest), longest, self._precision.device)
        batches = scorer.planner.plan(examples, budget, reads_every_token=self.method == "reward")
        found: dict[Example, list[Rated]] = {}
        with self._display.counter(f"scoring the {self._role}", len(examples)) as advance, torch.no_grad():
            for example, rated in self._passes(scorer, batches):
                found[example] = rated
                advance(1)
        for example in examples:  # in their order, which the planner has not kept
            self.outcomes[example.row].rated += found[example]

    def _passes(self, scorer: Scorer, batches: Iterable[SequenceBatch]) -> Iterator[tuple[Example, list[Rated]]]:
        """Halve a batch that does not fit, or that has a NaN, which spreads to a row's neighbours."""
        for batch in batches:
            scores = unless_out_of_memory(partial(self._pass, scorer, batch))
            if len(batch.examples) > 1 and (scores is None or not all(np.isfinite(it).all() for it, _ in scores)):
                yield from self._passes(scorer, batch.halves())
            elif scores is None:
                raise fatal(f"Scoring the {self._role}", [batch.examples[0].origin], "that is a single row")
            else:
                left = iter(scores)
                for it in batch.examples:
                    yield it, [Rated(*one, *next(left)) for one in zip(it.sequences, self._ranks(it), strict=True)]

    def _pass(self, scorer: Scorer, batch: SequenceBatch) -> list[tuple[NDArray[np.float32], int]]:
        with scorer.ready_for(batch):
            if self.method == "reward":
                rewards = scorer(batch, scalar_head(scorer.model, scorer.head.module))[0].rewards
                return [(it, 0) for it in rewards.float().cpu().numpy()[:, None]]
            scores, _ = scorer(batch, scorer.head)
        both = torch.stack([scores.log_probs.float(), scores.is_top.float()]).cpu()
        return [
            (it.numpy(), int(hits.sum())) for it, hits in both.split([it.trained_count for it in batch.sequences], 1)
        ]

    def _ranks(self, example: Example) -> Sequence[int]:
        if self.method in ("dpo", "reward"):
            return ranks_of(example)
        return [int(self.method == "kto" and not example.fields[LABEL])] * len(example.sequences)

    def _attempts(self, examples: list[Example], rows: Mapping[int, Row]) -> dict[int, tuple[Ids, Mapping[str, Any]]]:
        """Give each row's prompt as the model gets it at inference, with the columns for any reward function."""
        if self.method == "grpo":
            return {it.row: (it.sequences[0].ids, it.source or {}) for it in examples}
        tokenizer, tokenising = self.lm.tokenizer, self.lm.tokenising
        found: dict[int, tuple[Ids, Mapping[str, Any]]] = {}
        encoder, batcher = PromptEncoder(tokenizer, as_chat=self.args.as_chat, day=tokenising.day), Batcher(tokenizer)
        numbers = dict.fromkeys(it.row for it in examples)
        for number in numbers:
            if (prompt := rows[number].prompt) and not prompt.images:
                try:
                    [[sequence]] = batcher.carry_out([encoder.plan(prompt)])
                except RowError:
                    continue
                if 0 < len(sequence) < (tokenising.positions or np.inf):
                    found[number] = sequence.ids, {}
        if lacking := len(numbers) - len(found):
            log.warning(
                f"{self.name} does not answer {row_count(lacking)} with an image, no prompt, or too long a one."
            )
        return found

    def _answer(
        self, scorer: Scorer, prompts: dict[int, tuple[Ids, Mapping[str, Any]]], sampling: SamplingArguments
    ) -> None:
        sampler, tokenizer, numbers = PolicySampler(join()), self.lm.tokenizer, list(prompts)
        origins = {it.row: it.origin for it in self.examples.items}
        with self._display.counter(f"the {self._role} answers", len(numbers)) as advance:
            for start in range(0, len(numbers), _PROMPTS_AT_A_TIME):
                part = numbers[start : start + _PROMPTS_AT_A_TIME]
                written = sampler.sample(
                    scorer, [prompts[it][0] for it in part], [(it,) for it in part], sampling, tokenizer
                )
                for number, completion in zip(part, written, strict=True):
                    outcome, (ids, columns) = self.outcomes[number], prompts[number]
                    outcome.attempt = Attempt(origins[number], columns, ids, completion.ids)
                    outcome.answer = tokenizer.decode(completion.ids.tolist(), skip_special_tokens=True)
                    outcome.is_truncated = completion.is_truncated
                advance(len(part))
        if cut := sum(it.is_truncated for it in self.outcomes.values()):
            most = sampling.max_completion_length
            log.warning(
                f"{cut:,} of the {len(numbers):,} answers of {self.name} were cut off (--max_new_tokens {most})."
            )

    def _judge(self, rewards: Rewards) -> None:
        with self._display.tidy():
            rewards.set_up(self._place)
        table = rewards.score([it.attempt for it in self.outcomes.values() if it.attempt], 1).rewards
        totals = weighted_sum(table, np.array(getattr(self.args, "reward_weights", None) or [1.0] * len(rewards.names)))
        names = ["reward", *(f"rewards/{it}" for it in rewards.names if len(rewards.names) > 1)]
        for outcome, total, own in zip(self.outcomes.values(), totals.tolist(), table.tolist(), strict=True):
            outcome.rewards = {name: it for name, it in zip(names, [total, *own], strict=False) if not np.isnan(it)}

    def _place(self, model: torch.nn.Module) -> None:
        place(model, join(), self._precision.device, in_shards=False)

    def _free(self) -> None:
        gc.collect()  # a model with hooks is in a cycle
        if self._precision.device.type == "cuda":
            torch.cuda.empty_cache()
