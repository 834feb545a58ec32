"""Supervised fine-tuning."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from truestep.compat.arguments import takes_older_arguments
from truestep.config.sft import ABOUT_SPECIAL_TOKENS, SFTConfig
from truestep.data.encoding.padding import labelled_rows, pad_rows
from truestep.data.sets import ExampleSet
from truestep.distributed.joining import on_all_processes
from truestep.engine.comparison import Way
from truestep.errors import InputError
from truestep.objective import Objective
from truestep.tasks.collated.collation import Collation, Columns
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.sft import SFTObjective, metrics_of_padded_rows
from truestep.trainers import checks, resuming
from truestep.trainers.collating import CollatingTrainer
from truestep.trainers.core import Use
from truestep.trainers.verifying import Rescorer, ways_of_scoring

log = logging.getLogger(__name__)


class SFTTrainer(CollatingTrainer):
    """Trains a causal language model on texts, dialogues, or prompts with completions.

    `model` is a hub name, a folder or a model. A dataset is a list of dicts, a `datasets.Dataset`, a stream, or the
    path of a data file. The arguments are those of TRL's `SFTTrainer`.
    """

    args: SFTConfig
    _method = "sft"
    _balances_by_default = True
    _describe = staticmethod(metrics_of_padded_rows)

    @takes_older_arguments(SFTConfig)
    @on_all_processes
    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        args = checks.config_or_default(args, SFTConfig)
        super().__init__(args, train_dataset, optimizers, optimizer_cls_and_kwargs)
        self._take_functions(data_collator, compute_loss_func, compute_metrics, preprocess_logits_for_metrics)
        self._check_layout()
        if not self._reasons_to_pad and args.dataloader_num_workers:
            log.info("dataloader_num_workers has no effect on training: its rows are tokenised, and need no collator.")
        self._formatting_func = formatting_func
        self._collates_raw_rows = args._skips_preparation and data_collator is not None
        self._check_preparation()
        self._lm = CausalLM(
            model,
            processing_class,
            args,
            self._precision,
            peft_config,
            quantization_config,
            may_see=self._collates_raw_rows,
        )
        self.processing_class = self._lm.processing_class
        self._take_data(train_dataset, eval_dataset)

        with self._display.tidy():
            # Only in fp32 can the probe tell whether a user's loss is separable.
            model = self._lm.load(may_round=compute_loss_func is None and not self._overrides_compute_loss)
        self._adopt(model)
        self._scorer = None if self._reasons_to_pad else self._lm.probed(model)
        if self._reasons_to_pad:
            log.info(f"Layout of the model: padded rows with whole logits, for {' and '.join(self._reasons_to_pad)}.")
        elif self._wants_predictions:
            log.info("Evaluation uses padded rows with whole logits, for compute_metrics.")
        self._take_model(model, callbacks)

    def _adopt(self, model: Any) -> None:
        self._lm.make_ready(model)
        super()._adopt(model)

    @property
    def _reasons_to_pad(self) -> list[str]:
        """What needs a batch, or its logits, in the usual form."""
        reasons = {
            "data_collator": self.data_collator is not None,
            "compute_loss_func": self.compute_loss_func is not None,
            "compute_loss": self._overrides_compute_loss,
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "torch_compile": self.args._compiles,
        }
        return [name for name, applies in reasons.items() if applies]

    def _check_layout(self) -> None:
        args, reasons = self.args, " and ".join(self._reasons_to_pad)
        if reasons and args.layout not in ("auto", "padded"):
            raise InputError(f"layout={args.layout!r} cannot be used with {reasons}, for which rows are padded.")
        if reasons and args.max_tokens_per_micro_batch:
            raise InputError(
                f"With {reasons}, per_device_train_batch_size sets the micro-batch. Unset max_tokens_per_micro_batch."
            )
        if not reasons and args.loss_averages_over != "auto":
            raise InputError("loss_averages_over describes a loss of your own, but there is none.")

    def _check_preparation(self) -> None:
        args = self.args
        if given := [name for name in ABOUT_SPECIAL_TOKENS if name in (args.dataset_kwargs or ())]:
            log.info(f"dataset_kwargs: {', '.join(given)} has no effect: BOS and EOS are added only where missing.")
        if args._skips_preparation:
            checks.unsupported("skip_prepare_dataset leaves rows as they are", formatting_func=self._formatting_func)
            log.info("With skip_prepare_dataset, no row is cut to max_length.")
        if self._collates_raw_rows and args.completion_only_loss:
            raise InputError(
                "completion_only_loss has no effect with skip_prepare_dataset: your collator makes the labels."
            )

    def _fingerprint(self, examples: ExampleSet) -> dict[str, Any]:
        return resuming.fingerprint(examples, self.train_dataset if self._collates_raw_rows else None)

    def _fast_objective(self) -> SFTObjective | None:
        if self._reasons_to_pad:
            return None
        if self._scorer is None or not self._scorer.was_measured_on(self.model):
            self._scorer = self._lm.probed(self.model)
        block_length = self.args.max_length if self.args.packing else None
        return SFTObjective(self._scorer, self.args.max_tokens_per_micro_batch, block_length, self._router_loss)

    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        self._check_layout()
        if fast := self._fast_objective():
            return fast, self._lm.findings(fast.scorer)
        objective, findings = super()._training_objective()
        return objective, findings | self._lm.findings()

    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        if not (self._wants_predictions or generation) and (fast := self._fast_objective()):
            return self._pass_over(examples, fast)
        return super()._assess(examples, ignore_keys, generation)

    def _metric_names(self) -> Sequence[str] | None:
        return None if self._reasons_to_pad or self._wants_predictions else SFTObjective.METRIC_NAMES

    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        if (fast := self._fast_objective()) is None:
            return super()._ways(examples)

        def objective_with(change: Rescorer, budget: int | None) -> Objective:
            return replace(fast, scorer=change(fast.scorer), token_budget=budget)

        return ways_of_scoring(objective_with, examples, self.args, fast.scorer.planner.layout)

    def _collation(self) -> Collation:
        collator = self.data_collator or partial(pad_rows, pad_token_id=self._pad_token_id())
        rows_of: Callable[[Any], list[Any]] = labelled_rows
        if self._collates_raw_rows:  # a collator that tokenises needs the very columns that `forward` does not name
            rows_of = Columns(self._named_columns if self.args.remove_unused_columns else None, only_if="input_ids")
        return Collation(collator, rows_of, self.args.label_names or ["labels"])

    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        if self._collates_raw_rows:
            return self._rows_as_they_are(dataset, name, use)
        keeps_columns = self.data_collator is not None and not self.args.remove_unused_columns
        return self._lm.tokenising.texts(dataset, name, use, self._formatting_func, keeps_columns=keeps_columns)
