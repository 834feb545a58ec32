"""A classifier with one label as a reward: its texts are tokenised and scored as `RewardTrainer` does."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.encoding.tokenizer_calls import Batcher, Plan
from truestep.data.encoding.whole_texts import WholeTexts
from truestep.data.examples import Example
from truestep.data.formats.content import Completions
from truestep.data.formats.messages import messages
from truestep.data.formats.tools import template_arguments
from truestep.data.rows import RowError
from truestep.errors import InputError
from truestep.models.adapters import virtual_tokens
from truestep.models.classifiers import check_pad_token
from truestep.models.frozen import frozen_weights, hold_in_bf16
from truestep.models.loading import ModelSource
from truestep.models.modes import in_mode
from truestep.models.options import loading_options
from truestep.models.out_of_memory import fatal, unless_out_of_memory
from truestep.models.parts import tokenizer_of
from truestep.parallel.placing import between_steps, multiplied_weights, needs_all_ranks
from truestep.rollout.records import Attempt
from truestep.rollout.reward_calls import Call, Fault
from truestep.scoring.classifiers import probe_classifier, scalar_head
from truestep.scoring.effects import effects_of
from truestep.scoring.planner import SequenceBatch, budget_for
from truestep.scoring.scorer import Scorer
from truestep.tasks.base import Context
from truestep.tracking.report import read_record

log = logging.getLogger(__name__)

_TOKENS_IN_A_PASS = 8192  # at most
_OF_THE_POLICY = ("revision", "subfolder", "ignore_mismatched_sizes")


class RewardModel:
    """Reads the config and the tokenizer at once, and the weights only in `set_up`."""

    def __init__(self, given: Any, processing_class: Any, context: Context, day: date | None) -> None:
        self._context, args = context, context.trainer.args
        options = loading_options(args.model_init_kwargs, args, None, context.precision.device)
        options = {name: it for name, it in options.items() if name not in _OF_THE_POLICY}
        self._source = source = ModelSource(
            given, "reward model", options, args.trust_remote_code, as_classifier=True, may_get_a_head=False
        )
        self.name = Path(source.name).name or type(given).__name__
        self.model = given
        classes = [*(source.config.architectures or ()), *getattr(source.config, "auto_map", ())]
        if classes and not (source.is_loaded or source.adapter or "SequenceClassification" in str(classes)):
            raise InputError(
                f"reward model {source.name!r} is a {classes[0]}, so its rewards would come from a random head. "
                "Train it with RewardTrainer first."
            )
        self.processing_class = source.tokenizer() if processing_class is None else processing_class
        self._tokenizer = tokenizer = tokenizer_of(self.processing_class)
        if not hasattr(tokenizer, "apply_chat_template"):
            raise InputError(f"reward model {self.name!r} has no tokenizer. Pass one in reward_processing_classes.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        with suppress(InputError, KeyError, TypeError, ValueError):  # which its template printed in training
            day = date.fromisoformat(read_record(Path(source.name))["template_date"]) if source.name else day
        self._encoder = WholeTexts(tokenizer, as_chat=None if tokenizer.chat_template else False, day=day)
        self._batcher, self._has_warned = Batcher(tokenizer), False
        self._scorer: Scorer

    def set_up(self, place: Callable[[nn.Module], None]) -> None:
        source, args, precision = self._source, self._context.trainer.args, self._context.precision
        rounds = precision.autocast_dtype == torch.bfloat16 and source.may_be_rounded
        with self._context.display.tidy():
            self.model = model = source.load_deferred() if rounds or args._is_sharded else source.load()
        if virtual_tokens(model):
            raise InputError(
                f"reward model {self.name!r} has an adapter that adds virtual tokens, which cannot be run."
            )
        if self._tokenizer.pad_token_id is not None:  # a decoder scores the last token that is not this one
            model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        check_pad_token(model, self._tokenizer)
        if rounds:  # only those weights that its training has rounded too, and so not the head
            inner = multiplied_weights(model, with_experts=args._is_sharded)
            weights = frozen_weights(model) if source.adapter else [it for it in inner if len(it) > 1]
            hold_in_bf16(model, weights)
        place(model)
        with between_steps(model):
            layout = "padded" if args.layout == "padded" else "auto"
            effects = effects_of(model, precision)
            self._scorer = probe_classifier(model, precision, layout, f"reward model {self.name}", effects=effects)

    def call(self, attempts: Sequence[Attempt], completions: Sequence[Any]) -> Call:
        """Score each completion with its prompt. Equal texts are scored once, so that rounding cannot part them."""
        plans, keys, distinct = [], [], dict[bytes, Example]()
        for place, (attempt, completion) in enumerate(zip(attempts, completions, strict=True)):
            try:
                plans.append(self._plan(attempt, completion))
            except RowError as error:
                return Call(fault=Fault(f"cannot read a text: {error}", place=place))
        for place, [sequence] in enumerate(self._batcher.carry_out(plans)):
            example = Example((sequence,), attempts[place].origin)
            try:
                self._source.check_fits([example])
            except InputError as error:
                cause = str(error).removeprefix(f"{example.origin}: ").partition(". Set max_length")[0].rstrip(".")
                return Call(fault=Fault(f"cannot read a text: {cause}", place=place))
            keys.append(key := sequence.ids.tobytes())
            distinct.setdefault(key, example)

        found, call = self._rewards(list(distinct.values())), Call()
        call.take([found[distinct[key]] for key in keys], len(keys))
        return call

    def _plan(self, attempt: Attempt, completion: Any) -> Plan:
        if isinstance(completion, str):
            return self._encoder.plan(Completions(attempt.row["prompt"], (completion,), {}))
        if not (self._tokenizer.chat_template or self._has_warned):
            log.warning(f"The reward model {self.name} has no chat template, so it reads dialogues as plain text.")
            self._has_warned = True
        arguments = (self._context.trainer.args.chat_template_kwargs or {}) | template_arguments(attempt.row)
        return self._encoder.plan(Completions(messages(attempt.row, "prompt"), (completion,), arguments))

    def _rewards(self, examples: list[Example]) -> dict[Example, float]:
        scorer, asked = self._scorer, self._context.trainer.args.max_tokens_per_micro_batch
        longest = max(len(it.sequences[0]) for it in examples)
        budget = budget_for(asked, _TOKENS_IN_A_PASS, longest, scorer.precision.device)
        with between_steps(self.model), torch.no_grad(), in_mode(self.model, training=False):
            parts = list(self._passes(scorer.planner.plan(examples, budget, reads_every_token=True)))
        rewards = torch.cat([it for _, it in parts]).tolist()
        found = dict(zip((it for batch, _ in parts for it in batch.examples), rewards, strict=True))
        if len(examples) > 1:  # a NaN spreads to its neighbours in a pass
            for example in [it for it in examples if not math.isfinite(found[it])]:
                found |= self._rewards([example])
        return found

    def _passes(self, batches: Iterable[SequenceBatch]) -> Iterator[tuple[SequenceBatch, Tensor]]:
        for batch in batches:
            if (rewards := unless_out_of_memory(partial(self._pass, batch))) is not None:
                yield batch, rewards
            elif batch.halves() and not needs_all_ranks(self.model):
                yield from self._passes(batch.halves())
            else:
                origins = [it.origin for it in batch.examples]
                raise fatal(f"The reward model {self.name}", origins, "its pass cannot be made smaller")

    def _pass(self, batch: SequenceBatch) -> Tensor:
        with (scorer := self._scorer).ready_for(batch):
            return scorer(batch, scalar_head(self.model, scorer.head.module))[0].rewards
