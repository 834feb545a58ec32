"""A reward model: a sequence classifier with one label, trained to score the better of two answers higher."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

from torch import nn
from transformers import EvalPrediction

from truestep.checkpoint.finding import Checkpoint
from truestep.config.base import changed_names
from truestep.config.pairs import OF_BATCHES
from truestep.config.reward import RewardConfig
from truestep.data.encoding.recipe import Truncation
from truestep.data.encoding.summary import is_weighted
from truestep.data.encoding.whole_texts import WholeTexts
from truestep.data.formats.catalog import sft_formats
from truestep.data.formats.rankings import MARGIN, RANKS, reward_formats
from truestep.data.sets import ExampleSet, Prepared, Use
from truestep.distributed.agreement import digest
from truestep.engine.comparison import Variant
from truestep.engine.loader import Work
from truestep.engine.memory import MemoryPlan
from truestep.errors import InputError
from truestep.models.classifiers import pad_where_it_is_harmless
from truestep.objective import Objective
from truestep.parallel.placing import between_steps
from truestep.predictions.metrics import Judge
from truestep.tasks.base import Checkpointing, Context, Options
from truestep.tasks.collated.collation import consecutive
from truestep.tasks.collated.task import CollatedTask, Predicted
from truestep.tasks.rewards.objective import METRICS, RewardObjective
from truestep.tasks.rewards.padded import PaddedRewards, RewardCollator
from truestep.tasks.rewards.predicting import result_of
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.padding import refuse_settings_of_the_tree
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import Tokenising

log = logging.getLogger(__name__)

_ROWS_SAMPLED = 256


def tokenised(
    tokenising: Tokenising, args: RewardConfig, dataset: object, name: str, use: Use, keeps_columns: bool = False
) -> ExampleSet:
    """Tokenise pairs and rankings. Rows to be predicted may have a single answer, and none is dropped as too long."""
    formats, truncation = reward_formats(args.as_chat), Truncation(args.max_length, drops_long=True)
    if use == "predict":
        formats += [it for it in sft_formats(as_chat=args.as_chat) if not it.regroup]
        truncation = Truncation(None)
    recipe = replace(tokenising.recipe(formats), truncation=truncation, encoder=WholeTexts)
    recipe = replace(recipe, needs_every_sequence=True, keeps_columns=keeps_columns)
    return tokenising.examples(dataset, name, use, recipe)


class RewardTask(LanguageModelTask[RewardConfig]):
    """Trains on the tree, and hands over to padded batches where a user's code needs those."""

    name = "reward"
    applies_weights = True
    balances_experts = False  # transformers' classifiers have no such loss

    def __init__(self, context: Context, model: object, overridden: Callable[..., list[str]], **loading: Any) -> None:
        """`overridden` selects, from names of the trainer's methods, those that a script has replaced."""
        self.context, self.overridden = context, overridden
        self.collated = PaddedRewards(self)
        self._answers = 2
        self.rankings = WeakSet[ExampleSet]()
        """The sets whose rows are lists of answers."""
        super().__init__(context, model, as_classifier=True, **loading)

    @property
    def objective_class(self) -> Any:  # type: ignore[override]
        return partial(RewardObjective, answers=self._answers)

    @cached_property
    def collator(self) -> RewardCollator:
        return RewardCollator(self.lm.pad_token_id)

    @property
    def may_round(self) -> bool:
        return not self.overridden("compute_loss")  # only in fp32 can the trials tell whether that is separable

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        keeps_columns = self._has_own_collator and not self.args.remove_unused_columns
        examples = tokenised(self.lm.tokenising, self.args, dataset, name, use, keeps_columns)
        rows = examples.sample(_ROWS_SAMPLED)
        if any(RANKS in it.fields for it in rows):
            self.rankings.add(examples)
        if use == "train":
            self._answers = max(len(it.sequences) for it in rows)
        return examples

    def metric_names(self) -> Sequence[str] | None:
        may_log = self.overridden("log", "evaluate", "evaluation_loop", "prediction_step")
        return None if may_log or self._reasons_to_pad or self.collated.wants_predictions else METRICS

    def attach_model(self, model: nn.Module) -> None:
        super().attach_model(model)
        with between_steps(model):
            pad_where_it_is_harmless(model, self.lm.tokenizer, self.precision.device)

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        if reasons := self._reasons_to_pad:
            objective, findings = self.on_batches(reasons, training=True).begin_run()
            return objective, findings | self.lm.findings
        if given := [name for name in changed_names(self.args) if name in OF_BATCHES]:
            log.info(f"{', '.join(given)} has no effect on training: its rows are tokenised, and need no collator.")
        return super().begin_run()

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        identity, examples = super().identity(checkpoint), self.train_set
        rows = examples.sample(_ROWS_SAMPLED)
        if any(name in it.fields for it in rows for name in (RANKS, MARGIN)):  # which the tokens do not show
            if isinstance(examples, Prepared):
                rows = (examples.fetch([index])[0] for index in range(examples.count or 0))  # type: ignore[assignment]
            found = [(it.fields.get(RANKS), it.fields.get(MARGIN)) for it in rows]
            identity["data"] |= {"the checksum of the ranks and margins": digest(found)}
        return identity

    def plan_memory(self, stored: MemoryPlan | None, checkpointing: Checkpointing) -> MemoryPlan | None:
        return None if self._reasons_to_pad else super().plan_memory(stored, checkpointing)

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        if isinstance(objective, SequenceObjective):
            return super().check_step(objective, work, number)
        return self.collated.check_step(objective, work, number)

    def state_dict(self) -> dict[str, Any]:
        return self.collated.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collated.load_state_dict(state)

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        if self._reasons_to_pad:
            return self.collated.evaluate(examples, ignore_keys, generation)
        if self.collated.wants_predictions:
            return self.predict(examples, ignore_keys, generation)[0]
        return super().evaluate(examples, ignore_keys, generation)

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        if self._reasons_to_pad:
            return self.collated.predict(examples, ignore_keys, generation)
        own: list[dict[int, list[float]]] = []
        objective: Any = self.objective()
        prediction = self.collated.prediction(ignore_keys, generation)
        figures = self.evaluate_objective(
            examples, replace(objective, predicts=True), on_part=lambda _, found: own.extend(found)
        )
        # The tree takes rows in any order and on any rank, so they are put back into the user's batches.
        by_row = dict(
            it for rank in self.processes.gather("the rewards", own) for batch in rank for it in batch.items()
        )
        batches = map(examples.fetch, consecutive(examples.count or 0, self.args.per_device_eval_batch_size))
        results = [result_of(it, [by_row[row.row] for row in it], prediction, self.args) for it in batches]
        judge = Judge(self.collated.trainer.compute_metrics, self.args, self.precision.device, None, None, set())
        fields = judge.arranged(results)
        if self.args.batch_eval_metrics:
            for result in results:
                judge.stream(result, is_last=result is results[-1])
        elif judge.compute_metrics and "loss" in figures:
            figures |= judge.compute_metrics(EvalPrediction(**fields))
        return figures | judge.streamed, fields

    def on_batches(self, reason: str, *, training: bool) -> CollatedTask:
        if training:
            refuse_settings_of_the_tree(self.args, reason)
            log.info(f"For {reason}, training gives up the tree: pairs are padded.")
        return self.collated

    def refuse_weights(self) -> None:
        if self.args.weight_column or ((examples := self.context.train_set) and is_weighted(examples)):
            raise InputError(
                "The rows have weights, for which the padded batches of your own code have no place. Leave them out, "
                "or apply them in compute_loss, with a data_collator and remove_unused_columns=False."
            )

    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        return self.collated.variants(examples) if self._reasons_to_pad else super().variants(examples)

    @property
    def _has_own_collator(self) -> bool:
        return self.collated.trainer.data_collator is not self.collator

    @property
    def _reasons_to_pad(self) -> str:
        settings = {"data_collator": self._has_own_collator, "torch_compile": self.args._compiles}
        return " and ".join([*self.overridden("compute_loss"), *(name for name, it in settings.items() if it)])
