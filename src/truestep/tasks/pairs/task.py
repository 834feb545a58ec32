"""Trains a preference method on the tree, and hands over to padded batches where a user's code needs those."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

from torch import Tensor, nn

from truestep.config.base import changed_names
from truestep.config.pairs import OF_BATCHES, PairArguments
from truestep.data.encoding.recipe import Truncation
from truestep.data.formats.catalog import pair_formats
from truestep.data.sets import ExampleSet, Use
from truestep.distributed.base import Processes
from truestep.engine.comparison import Variant
from truestep.engine.loader import Work
from truestep.engine.memory import MemoryPlan
from truestep.errors import InputError
from truestep.objective import Objective
from truestep.tasks.base import Checkpointing, Context, Options
from truestep.tasks.collated.task import CollatedTask, Predicted
from truestep.tasks.pairs.batches import PairCollator, Unpadded
from truestep.tasks.pairs.objective import PairObjective
from truestep.tasks.pairs.padded import PaddedPairs
from truestep.tasks.pairs.terms import Args, PairTerms
from truestep.tasks.sequences.image_rows import ImageRows
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.padding import refuse_settings_of_the_tree
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import Tokenising

log = logging.getLogger(__name__)


class OwnCode(Protocol):
    """Tells what a script has overridden on its trainer."""

    @property
    def on_batches(self) -> list[str]:
        """The methods that must be given padded batches."""

    @property
    def may_log(self) -> bool:
        """Whether an evaluation may have metrics of the script's."""


class PairTask(LanguageModelTask[Args]):
    applies_weights = takes_virtual_tokens = True

    def __init__(self, context: Context, model: object, own_code: OwnCode, **loading: Any) -> None:
        self.context, self.own_code = context, own_code
        self.collated = PaddedPairs(self)
        self._images = ImageRows()
        super().__init__(context, model, **loading)
        self.lm.pad_with_eos()

    @abstractmethod
    def terms(self) -> PairTerms[Args]:
        """Describe the loss, for the settings as they are now."""

    def score_ahead(self, batches: list[Unpadded], processes: Processes) -> None:
        """Have the reference, if there is one, score this rank's batches of a step."""

    def reference_scores(self, batch: Unpadded) -> tuple[Tensor | None, Tensor | None]:
        """Return the reference's log-probs, either of each trained token or as [chosen or rejected, pair]."""
        return None, None

    def added_to(self, batch: Unpadded) -> dict[str, Tensor]:
        """Return what a batch has besides the collator's tensors."""
        return {}

    @property
    def objective_class(self) -> Any:  # type: ignore[override]
        return partial(PairObjective, terms=self.terms())

    @cached_property
    def collator(self) -> PairCollator:
        args, tokenizer = self.args, self.lm.tokenizer
        ids = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        truncation = Truncation(args.max_length, keep_end=args.truncation_mode == "keep_end")
        return PairCollator(next((it for it in ids if it is not None), 0), truncation, args.weight_column, self._images)

    @property
    def default_loss(self) -> Any:
        return self.collated.default_loss

    @property
    def has_own_collator(self) -> bool:
        return self.collated.trainer.data_collator is not self.collator

    @property
    def has_virtual_tokens(self) -> bool:
        return bool(self.lm.tokenising.virtual_tokens)

    @property
    def may_round(self) -> bool:
        return not self.own_code.on_batches  # only in fp32 can the trials tell whether a user's loss is separable

    @property
    def scores_as_it_goes(self) -> bool:
        return self.has_own_collator or super().scores_as_it_goes

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        keeps_columns = self.has_own_collator and not self.args.remove_unused_columns
        pairs = tokenised_pairs(self.lm.tokenising, self.args, dataset, name, use, keeps_columns, self.has_own_collator)
        return self._images.note(pairs, self.lm, self.context)

    def metric_names(self) -> Sequence[str] | None:
        may_add = self._reasons_to_pad or self.collated.wants_predictions or self.own_code.may_log
        return None if may_add else self.terms().metric_names

    def set_up(self) -> None:
        if self.has_virtual_tokens:  # which the probe of the tree could not pass
            with self.context.display.tidy():
                self.attach_model(self.lm.load(may_round=self.may_round))
            return
        super().set_up()
        if self.collated.wants_predictions and not self._reasons_to_pad:
            log.info("Evaluation uses padded rows with whole logits, for compute_metrics.")

    def attach_model(self, model: nn.Module) -> None:
        super().attach_model(model)
        self.collated.router_loss = self.router_loss

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        if not (reasons := self._reasons_to_pad):
            idle = set(OF_BATCHES) - ({"dataloader_num_workers"} if self._images.are_used else set())
            if given := [name for name in changed_names(self.args) if name in idle]:
                log.info(
                    f"{', '.join(given)} has no effect on training: its pairs are tokenised, and need no collator."
                )
            return super().begin_run()
        objective, findings = self.on_batches(reasons, training=True).begin_run()
        return objective, findings | self.lm.findings

    def columns_read(self, examples: ExampleSet, *, warns: bool = False) -> set[str]:
        if self.has_virtual_tokens:
            return set(filter(None, [self.args.weight_column]))
        return super().columns_read(examples, warns=warns)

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
        if not (self._reasons_to_pad or self.collated.wants_predictions):
            return super().evaluate(examples, ignore_keys, generation)
        with nullcontext() if self.has_virtual_tokens else self.evaluating(examples, generation):
            return self.collated.evaluate(examples, ignore_keys, generation)

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        with nullcontext() if self.has_virtual_tokens else self.evaluating(examples, generation):
            return self.collated.predict(examples, ignore_keys, generation)

    def on_batches(self, reason: str, *, training: bool) -> CollatedTask:
        if training:
            refuse_settings_of_the_tree(self.args, reason)
            self.say_once(f"For {reason}, training gives up the tree: pairs are padded, with whole logits.")
        return self.collated

    def check_batches(self) -> None:
        """Refuse what padded batches cannot honour."""
        if self.has_own_collator and self._images.are_used:
            raise InputError("The pairs have images, which your data_collator would not be given. Leave it out.")
        if self.has_own_collator and self.args.truncation_mode == "keep_end":
            raise InputError("truncation_mode='keep_end' leaves a pair no one prompt to give your data_collator.")

    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        return self.collated.variants(examples) if self._reasons_to_pad else super().variants(examples)

    @property
    def _reasons_to_pad(self) -> str:
        settings = {"data_collator": self.has_own_collator, "torch_compile": self.args._compiles}
        settings["virtual tokens"] = self.has_virtual_tokens
        return " and ".join([*self.own_code.on_batches, *(name for name, applies in settings.items() if applies)])


def tokenised_pairs(
    tokenising: Tokenising,
    args: PairArguments,
    dataset: object,
    name: str,
    use: Use,
    keeps_columns: bool = False,
    has_collator: bool = False,
) -> ExampleSet:
    recipe = tokenising.recipe(pair_formats(args.as_chat))
    truncation = replace(recipe.truncation, max_prompt_length=args.max_prompt_length)
    recipe = replace(recipe, needs_every_sequence=True, truncation=truncation, keeps_columns=keeps_columns)
    return tokenising.examples(dataset, name, use, recipe, has_collator)
