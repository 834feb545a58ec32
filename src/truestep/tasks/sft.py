"""Supervised fine-tuning: a loss for each trained token, on the tree or, where the user's code needs them, on rows."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from truestep.config.sft import SFTConfig
from truestep.data.encoding.redrawing import is_augmented
from truestep.data.encoding.summary import is_weighted
from truestep.data.formats.fields import Fields
from truestep.data.reading.tables import Table, read_table
from truestep.data.sets import ExampleSet, Use, fingerprint, open_dataset
from truestep.data.stand_ins import as_given
from truestep.distributed.joining import join
from truestep.engine.comparison import Variant
from truestep.engine.loader import Work
from truestep.engine.memory import MemoryPlan
from truestep.errors import InputError
from truestep.objective import Objective
from truestep.randomness import seeded
from truestep.tasks.base import Checkpointing, Context, Options
from truestep.tasks.collated.objective import DefaultLoss
from truestep.tasks.collated.task import CollatedTask, Predicted
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import HasImages
from truestep.tasks.supervised.checks import (
    check_can_pad,
    check_for_images,
    check_prefix,
    check_preparation,
    setting_that_changes_the_loss,
    warn_of_flags,
)
from truestep.tasks.supervised.images import ImageCollator
from truestep.tasks.supervised.objective import SFTObjective
from truestep.tasks.supervised.padded import PaddedSFT, templates_of
from truestep.tasks.supervised.texts import FormatRow, Preparing, tokenised_texts

log = logging.getLogger(__name__)


class SFTTask(LanguageModelTask[SFTConfig]):
    name, objective_class, applies_weights, takes_virtual_tokens = "sft", SFTObjective, True, True

    def __init__(
        self, context: Context, model: object, default_loss: object, format_row: FormatRow | None, **loading: Any
    ) -> None:
        self.collated = collated = PaddedSFT(context, default_loss)
        args, self.format_row = context.trainer.args, format_row
        collated.collates_raw_rows = args._skips_preparation and collated.users_collator is not None
        collated.templates = None if collated.collates_raw_rows else templates_of(collated.users_collator)
        self.prepared: dict[Use, list[tuple[object, Preparing]]] = {}
        """The datasets that the user's `_prepare_dataset` last made for each use, and what is left to do to each."""
        self._own_loss: str | None = None
        """What gives the model a loss of its own, if that is to be trained."""
        self._virtual_tokens = 0
        self._said: set[object] = set()
        self._trains_on_batches_for = ""
        self._check_path(has_reference=loading.get("ref_model") is not None)
        self._lm_that_sees = partial(CausalLM, model, context.trainer.processing_class, may_see=True, **loading)
        super().__init__(context, model, may_see=collated.collates_raw_rows, **loading)
        self._virtual_tokens = self.lm.tokenising.virtual_tokens
        self._check_path(has_reference=loading.get("ref_model") is not None)
        check_preparation(args, format_row, collates_raw_rows=collated.collates_raw_rows)

    def examples(self, dataset: object, name: str, use: Use, given: Preparing | None = None) -> ExampleSet:
        if self.collated.collates_raw_rows:
            return self.collated.examples(dataset, name, use)
        given = given or next((how for it, how in self.prepared.get(use, ()) if it is dataset), None)
        keeps_columns = self.collated.users_collator is not None and not self.args.remove_unused_columns
        given = replace(given or Preparing(self.format_row), keeps_columns=keeps_columns)
        given = replace(given, templates=self.collated.templates, has_collator=self.collated.users_collator is not None)
        may_turn = not (self.attached or self.context.train_set or isinstance(dataset, str | os.PathLike | Table))
        if may_turn and use == "train" and (first_row := self._first_if_augmented(dataset, name)):
            log.info(f"{name} has a random transform, which is drawn anew in every epoch.")
        else:
            try:
                examples = tokenised_texts(self.lm.tokenising, self.args, dataset, name, use, given)
                return self.collated.images.note(examples, self.lm, self.context)
            except HasImages as error:
                if not may_turn:
                    raise
                first_row = error.first_row
        if self.collated.users_collator is None:
            warn_of_flags(name, first_row)
        self._turn_to_images()
        return self.collated.examples(dataset, name, use)

    def metric_names(self) -> Sequence[str] | None:
        is_known = not (self._reasons_to_pad or self.collated.wants_predictions)
        return ("loss", "aux_loss", "entropy", "mean_token_accuracy") if is_known else None

    def set_up(self) -> None:
        vars(self).pop("_lm_that_sees", None)  # which would keep a `ref_model` alive
        if reasons := self._reasons_to_pad:
            with self.context.display.tidy():  # only in fp32 can the probe tell whether a user's loss is separable
                self.attach_model(self.lm.load(may_round=not self.collated.is_users_own, may_stay_compiled=True))
            log.info(f"Layout of the model: padded rows with whole logits, for {reasons}.")
            return
        super().set_up()
        self._choose_path()
        if self.args.dataloader_num_workers and not (self._reasons_to_pad or self.collated.images.are_used):
            log.info("dataloader_num_workers has no effect on training: its rows are tokenised, and need no collator.")
        if self.collated.wants_predictions:
            log.info("Evaluation uses padded rows with whole logits, for compute_metrics.")

    def attach_model(self, model: nn.Module) -> None:
        check_prefix(model, self.args)
        super().attach_model(model)
        self.collated.router_loss, self._virtual_tokens = self.router_loss, self.lm.tokenising.virtual_tokens

    def read_as(self, data: Mapping[str, Any]) -> None:
        """Go on with a collator where the run to resume had one for its images, as all runs once did."""
        rows = self._as_passed(self.train_set) if self.collated.images.are_used else None
        if not rows or rows.count != self.train_set.count or fingerprint(self.train_set).items() <= data.items():
            return
        if fingerprint(rows).items() <= data.items():
            log.info("The checkpoint's run gave its rows to a collator, so this one does too.")
            self._give_rows_to_collator(self.lm.processing_class)

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        self._choose_path()
        if not self._reasons_in_training:
            return super().begin_run()
        self._warn_of_weights(self._reasons_in_training)
        objective, findings = self.collated.begin_run()
        return objective, findings | self.lm.findings

    def plan_memory(self, stored: MemoryPlan | None, checkpointing: Checkpointing) -> MemoryPlan | None:
        return None if self._reasons_in_training else super().plan_memory(stored, checkpointing)

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        if isinstance(objective, SequenceObjective):
            if (checked := super().check_step(objective, work, number)) is objective:
                return objective
            self._choose_path()
            return self.collated.begin_run()[0] if self._own_loss else checked
        return self.collated.check_step(objective, work, number)

    def state_dict(self) -> dict[str, Any]:
        return self.collated.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collated.load_state_dict(state)

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        self._choose_path()
        examples = self._for_the_collator(examples)
        if not (self._reasons_to_pad or self.collated.wants_predictions or generation):
            return super().evaluate(examples, None, {})
        figures = self.collated.evaluate(examples, ignore_keys, generation)
        return figures | (
            {"loss": super().evaluate(examples, None, {})["loss"]} if self._needs_a_second_pass(examples) else {}
        )

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        self._follow_collator()
        self._look_for_own_loss()
        examples = self._for_the_collator(examples)
        figures, results = self.collated.predict(examples, ignore_keys, generation)
        if self._needs_a_second_pass(examples) and (statistics := examples.statistics):
            del figures["loss"]  # a test set need not have the columns that the loss reads
            if all(it in statistics.numbers and it not in statistics.not_numbers for it in self.columns_read(examples)):
                figures["loss"] = super().evaluate(examples, None, {})["loss"]
        return figures, results

    def on_batches(self, reason: str, *, training: bool) -> CollatedTask:
        if training:
            check_can_pad(self.args, reason)
            self._trains_on_batches_for = reason
            if self.context.train_set:
                self._warn_of_weights(reason)
        elif setting := ("loss_type" if self.args._has_user_loss else self.args.weight_column and "weight_column"):
            raise InputError(f"{setting} cannot be used with {reason}, under which the model computes the eval loss.")
        if not self._reasons_to_pad and self._is_news((reason, training)):
            log.info(f"{'Training' if training else 'Evaluation'} uses padded rows with whole logits, for {reason}.")
        return self.collated

    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        self._choose_path()
        return self.collated.variants(examples) if self._reasons_in_training else super().variants(examples)

    @property
    def takes_a_compiled_model(self) -> bool:
        return bool(self._settings_that_pad)  # so that no tree is ever laid out

    @property
    def trains_own_loss(self) -> bool:
        return not setting_that_changes_the_loss(self.collated.trainer.args)

    @property
    def default_loss(self) -> DefaultLoss:
        return self.collated.default_loss

    @property
    def _reasons_to_pad(self) -> str:
        """Name what needs a batch, or its logits, in the usual form."""
        return self._settings_that_pad or (f"the model's own loss ({self._own_loss})" if self._own_loss else "")

    @property
    def _reasons_in_training(self) -> str:
        return self._reasons_to_pad or self._trains_on_batches_for

    @property
    def _settings_that_pad(self) -> str:
        trainer = self.collated.trainer
        reasons = {
            "data_collator": self.collated.users_collator is not None,
            "compute_loss_func": trainer.compute_loss_func is not None,
            "compute_loss": self.collated.overrides_compute_loss,
            "label_smoothing_factor": trainer.args.label_smoothing_factor,
            "torch_compile": trainer.args._compiles,
            "virtual tokens": self._virtual_tokens,
        }
        return " and ".join(name for name, applies in reasons.items() if applies)

    def _needs_a_second_pass(self, examples: ExampleSet) -> bool:
        """Tell whether the loss that is trained may not be the one that padded rows give, which is the model's own."""
        if self._reasons_to_pad:
            return False
        return not self.trains_own_loss or self._is_weighted(examples) or bool(self.current_scorer().runs_users_code)

    def _is_weighted(self, examples: ExampleSet) -> bool:
        return not self.collated.collates_raw_rows and is_weighted(examples)

    def _warn_of_weights(self, reasons: str) -> None:
        if self._is_weighted(self.train_set) and self._is_news("weights"):
            log.warning(
                f"The weights that the data gives its rows or turns are not applied with {reasons}, "
                "under which the model computes the loss. Only a weight of 0 is obeyed."
            )

    def _is_news(self, subject: object) -> bool:
        is_new = subject not in self._said
        self._said.add(subject)
        return is_new

    def _first_if_augmented(self, dataset: object, name: str) -> Fields | None:
        """Return the first row of a dataset that augments its images, if a collator can take it with these settings."""
        if not (images := self.lm.tokenising.images) or self.collated.users_collator:
            return None
        table = read_table(as_given(dataset), name)
        if not join().from_main(f"whether {name} is augmented", lambda: is_augmented(table)):
            return None
        with seeded(0), suppress(Exception):  # or else it is tokenised, which names a bad row and warns of the one draw
            row = next(table.parts[0].records()).fields
            if any(row.get(column) is not None for column in ("image", "images")):
                check_for_images(self.args, self.format_row, has_collator=False)
                check_can_pad(self.args, "a random transform")
                self._image_collator(images.processor)([row])
                return row
        return None

    def _image_collator(self, processor: object) -> ImageCollator:
        args = self.args
        return ImageCollator(processor, args.dataset_text_field, args.completion_only_loss, args.assistant_only_loss)

    def _turn_to_images(self) -> None:
        """Leave the rows as they are for a collator, and have the model loaded with its vision tower."""
        trainer, args = self.collated.trainer, self.args
        check_for_images(args, self.format_row, has_collator=self.collated.users_collator is not None)
        log.info("The data_collator prepares rows with images as the steps reach them. None is cut to max_length.")
        self.lm = self._lm_that_sees(args=args, precision=self.precision)
        trainer.processing_class = self.lm.processing_class
        self._give_rows_to_collator(self.lm.processing_class)
        self._check_path(has_reference=len(self.lm.sources) > 1)

    def _give_rows_to_collator(self, processor: object) -> None:
        context = self.context
        if self.collated.users_collator is None:
            self.collated.trainer.data_collator = self._image_collator(processor)
        self.collated.collates_raw_rows = True
        context.train_set = context.train_set and self._for_the_collator(context.train_set)
        context.eval_sets = {name: self._for_the_collator(it) for name, it in context.eval_sets.items()}

    def _follow_collator(self) -> None:
        """Give a collator that a script has assigned the rows with their images, and not only their tokens."""
        if self.collated.images.are_used and self.collated.users_collator and not self.collated.collates_raw_rows:
            self._give_rows_to_collator(self.lm.processing_class)

    def _for_the_collator(self, examples: ExampleSet) -> ExampleSet:
        if not (self.collated.collates_raw_rows and hasattr(examples, "table")):
            return examples
        if (rows := self._as_passed(examples)) is None or examples.count not in (None, rows.count):
            raise InputError(
                "The rows have images, so pass your data_collator to the trainer, with a list or a dataset."
            )
        return rows

    def _as_passed(self, examples: Any) -> ExampleSet | None:
        """Return the rows that examples were made of, unless they came from files."""
        table: Table | None = getattr(examples, "table", None)
        if table is None or len(table.parts) > 1 or table.data_files or table.side:
            return None
        return open_dataset(table.parts[0].source, table.name, self.args._order_seed)

    def _choose_path(self) -> None:
        self._follow_collator()
        self._look_for_own_loss()
        self._check_path(has_reference=bool(self.reference))
        check_prefix(self.model, self.args)
        collator = self.collated.trainer.data_collator
        if self.collated.templates and not (self.collated.users_collator or templates_of(collator)):
            raise InputError("The rows were masked by the data_collator that the trainer was given. Build a new one.")

    def _look_for_own_loss(self) -> None:
        """Hand over to padded rows if the model, as it is now, has a loss of its own and no setting names another."""
        args, before = self.args, self._own_loss
        own = None if self._settings_that_pad or not self.trains_own_loss else self.current_scorer().own_loss
        if own and not own.differs and (args.layout in ("tree", "packed") or args.max_tokens_per_micro_batch):
            own = None  # it is taken for the cross-entropy that it was seen to equal
        self._own_loss = own.source if own else None
        if self._own_loss and not before:
            log.info(f"The layout is instead padded rows with whole logits, for {self._reasons_to_pad}.")

    def _check_path(self, *, has_reference: bool) -> None:
        args, reasons = self.collated.trainer.args, self._reasons_to_pad
        if reasons:
            check_can_pad(args, reasons)
        if not reasons and args.loss_averages_over != "auto":
            raise InputError(
                "loss_averages_over describes a compute_loss or a compute_loss_func of your own, but there is none. "
                "For a loss_type, use truestep.losses.mean_over_examples."
            )
        if has_reference and not args._has_user_loss:
            raise InputError("ref_model has no effect: only a function given as loss_type can read it.")
