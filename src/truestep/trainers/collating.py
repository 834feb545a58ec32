"""What trainers do with collated batches: `compute_loss`, `compute_metrics` and `predict`."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from truestep.config.training import TrainingArguments
from truestep.data.sets import ExampleSet, Streamed, open_dataset
from truestep.distributed.joining import on_all_processes
from truestep.engine.comparison import Way
from truestep.engine.evaluation import predictions_for
from truestep.errors import InputError
from truestep.models.parts import Signature, tokenizer_of
from truestep.models.precision import Precision
from truestep.objective import Objective
from truestep.parallel.shards import reshard
from truestep.predictions.buffer import BatchResult, Generation, Prediction
from truestep.predictions.gathering import Collection
from truestep.predictions.metrics import Judge
from truestep.randomness import isolated, seeded
from truestep.tasks.collated.averaging import Averaging, measure_averaging
from truestep.tasks.collated.collation import Collation
from truestep.tasks.collated.default_loss import DefaultLoss, shifts_labels
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.padding import has_transformers_loss, measure_trimming, trimmed
from truestep.tasks.collated.trimming import Trimming
from truestep.tasks.router_loss import RouterLoss, router_loss_of
from truestep.trainers import checks, resuming
from truestep.trainers.base import BaseTrainer
from truestep.trainers.core import Use

log = logging.getLogger(__name__)

_EVAL_ROWS_PADDED_TOGETHER = 64  # fixed, so that a row's padding does not follow the eval batch size


class CollatingTrainer(BaseTrainer):
    args: TrainingArguments
    _router_loss: RouterLoss | None
    _balances_by_default = False
    _describe: Any = None
    _shifts_labels = True
    """Whether a decoder's logits are for the next position's label. Measured only where labels are smoothed."""

    def _take_functions(
        self,
        data_collator: Callable[[list[Any]], Any] | None,
        compute_loss_func: Callable[..., Any] | None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None,
    ) -> None:
        if compute_loss_func is not None and self.args.label_smoothing_factor:
            raise InputError("label_smoothing_factor does not reach a compute_loss_func. Smooth the labels in there.")
        self.data_collator = data_collator
        self.compute_loss_func = compute_loss_func
        self.compute_metrics = compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self._averaging: Averaging | None = None
        self._measured_for: tuple[Any, ...] = ()
        self._compiled: Any = None
        self._said_once: set[str] = set()
        if self.args.batch_eval_metrics and compute_metrics is not None:
            checks.takes_compute_result(compute_metrics)

    def _adopt(self, model: Any) -> None:
        super()._adopt(model)
        weight, device = self.args.router_aux_loss_coef, self._precision.device
        self._router_loss = router_loss_of(model, weight, device, by_default=self._balances_by_default)

    @abstractmethod
    def _collation(self) -> Collation: ...

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """One micro-batch's loss: a mean or a sum over that micro-batch alone. Override it for a loss of your own."""
        smoothing = self.args.label_smoothing_factor
        default = DefaultLoss(Signature(self.model), self.compute_loss_func, smoothing, self._shifts_labels)
        loss, outputs = default(model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    @on_all_processes
    def predict(
        self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test", **generation: Any
    ) -> PredictionOutput:
        """The predictions for a dataset in its order, with its labels and metrics if it has labels."""
        self._catch_up()
        examples = self._examples(test_dataset, "test_dataset", "predict")
        figures, results = self._predict(examples, ignore_keys, generation, needs_labels=True, keeps=True)
        metrics = self._published(figures, metric_key_prefix)
        self._callbacks.emit("on_predict", metrics=metrics)
        return PredictionOutput(results["predictions"], results["label_ids"], metrics)

    @property
    def _overrides_compute_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not CollatingTrainer.compute_loss

    @property
    def _label_names(self) -> list[str]:
        return self.args.label_names or Signature(self.model).label_names or ["labels"]

    @property
    def _named_columns(self) -> frozenset[str]:
        """Those that `remove_unused_columns` keeps."""
        return frozenset({*Signature(self.model).arguments, *self._label_names, "label", "label_ids"})

    def _rows_as_they_are(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        examples = open_dataset(dataset, name, self.args._order_seed)
        if use == "train" and isinstance(examples, Streamed) and self.args.train_sampling_strategy == "random":
            log.info(f"{name} is a stream, so it is read in its own order.")
        checks.data_is_shared(
            name, examples.count, lambda: resuming.fingerprint(examples, dataset)["fingerprint"], self._processes
        )
        return examples

    @property
    def _wants_predictions(self) -> bool:
        return self.compute_metrics is not None and not self.args.prediction_loss_only

    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        objective = self._model_loss(self._training_examples)
        is_separable = bool(self._averaging and self._averaging.exact)
        batches = -(-self.args._step_size // self.args.per_device_train_batch_size)
        if not is_separable and batches < self._processes.size:
            log.warning(
                f"A step has {batches} of your micro-batches, which are kept whole for this loss, so not all "
                f"{self._processes.size} processes have work. Lower per_device_train_batch_size."
            )
        trimming = self._trimming(objective) if is_separable else None
        objective = replace(objective, split=replace(objective.split, is_separable=is_separable))
        findings = {"loss": self._averaging and asdict(self._averaging)}
        if trimming is None:
            return objective, findings
        return trimmed(objective, trimming), findings | {"cut_by_length": asdict(trimming)}

    def _trimming(self, objective: ModelLoss) -> Trimming | None:
        args = self.args
        is_users_loss = self._overrides_compute_loss or self.compute_loss_func or not has_transformers_loss(self.model)
        # In shards every pass gathers all the weights, and a compiled model would be compiled for each shape.
        if is_users_loss or objective.split.together or args._is_sharded or args._compiles:
            return None
        found = measure_trimming(objective, self._training_examples, args.per_device_train_batch_size)
        return self._processes.from_main("the measurement of the padding", lambda: found)

    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        # A loss whose model names no labels may need none, as in self-supervised training.
        names_labels = bool(self.args.label_names or Signature(self.model).label_names)
        needs_labels = names_labels and not self._overrides_compute_loss
        if self._wants_predictions:
            return self._predict(examples, ignore_keys, generation, needs_labels, keeps=False)[0]
        self._generation(generation)  # refuses options that nothing would use
        return self._pass_over(examples, self._model_loss(examples, needs_labels))

    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        objective = replace(self._model_loss(self._training_examples), precision=Precision(self._precision.device))
        count, batch_size = len(examples), self.args.per_device_train_batch_size
        sizes = {"whole": count, **({"split as configured": batch_size} if batch_size < count else {})}
        if batch_size >= count > 1:
            sizes["split in two"] = -(-count // 2)
        cuttings = objective.split.cut_alike(examples, [range(size, count, size) for size in sizes.values()])
        return (Way(name, objective, batches) for name, batches in zip(sizes, cuttings, strict=True))

    def _loader_options(self, objective: Objective) -> dict[str, Any]:
        names = ("num_workers", "prefetch_factor", "multiprocessing_context")
        return {n: getattr(self.args, f"dataloader_{n}") for n in names} if isinstance(objective, ModelLoss) else {}

    def _eval_group_size(self, objective: Objective) -> int:
        if not isinstance(objective, ModelLoss):
            return super()._eval_group_size(objective)
        # A batch at a time, so that a random collator draws the same for it on any process.
        return _EVAL_ROWS_PADDED_TOGETHER if objective.split.together else self.args.per_device_eval_batch_size

    def _model_loss(self, examples: ExampleSet, needs_labels: bool = False) -> ModelLoss:
        """Measured on first use, not in `__init__`, after which a subclass may still set what its loss needs."""
        args, stated = self.args, self.args.loss_averages_over
        subject = (self.model, self.compute_loss, self.compute_loss_func, self.data_collator, self._train_set, stated)
        if subject != self._measured_for:
            self._measured_for, self._averaging = subject, None
            if args.label_smoothing_factor and Signature(self.model).is_decoder_only:
                self._shifts_labels = shifts_labels(self.model, self._precision.device)
        shifts = Signature(self.model).is_decoder_only and stated != "label_tokens" and self._shifts_labels
        objective = ModelLoss(
            self.model,
            self._collation(),
            self.compute_loss,
            self._precision,
            unit="examples",  # until it is measured
            items="shifted_label_tokens" if shifts or stated == "shifted_label_tokens" else "label_tokens",
            needs_labels=needs_labels,
            router_loss=self._router_loss,
            describe=self._describe,
        )
        if (averaging := self._averaging) is None:
            reshard(self.model)
            found = measure_averaging(objective, self._train_set or examples, args.per_device_train_batch_size, stated)
            averaging = self._processes.from_main("the measurement of the loss", lambda: found)
        if averaging.exact is not None or not needs_labels:  # or else there may have been no loss to measure
            self._averaging = averaging
        split = replace(objective.split, together=averaging.collated_together, can_halve=bool(averaging.exact))
        return replace(objective, unit=averaging.unit, split=split, model=self._compiled_model())

    def _compiled_model(self) -> Any:
        """`self.model` itself stays as it is, so that what is saved has the usual names."""
        if not self.args._compiles:
            return self.model
        if self._compiled is None or self._compiled._orig_mod is not self.model:
            backend, mode = self.args.torch_compile_backend or "inductor", self.args.torch_compile_mode
            self._compiled = torch.compile(self.model, backend=backend, mode=mode)
        return self._compiled

    def _predict(
        self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any], needs_labels: bool, *, keeps: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The figures and the results. Without `keeps`, results that are streamed to the metrics are let go."""
        objective, generate = self._model_loss(examples, needs_labels), self._generation(generation)
        if ignore_keys is None:
            ignore_keys = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", ())
        prediction = Prediction(
            objective.split.label_names,
            {*ignore_keys, *(("aux_loss", "router_logits") if objective.router_loss else ())},
            getattr(self.model, "main_input_name", "input_ids"),
            self.args.include_for_metrics or (),
            self.preprocess_logits_for_metrics,
            generate,
        )
        objective = replace(objective, predict=prediction)
        with seeded(0):
            some = examples.sample(3)

        def result_of(rows: int) -> BatchResult:
            try:
                with isolated(self._precision.device):
                    return predictions_for(self.model, objective, (some * rows)[:rows])
            finally:
                reshard(self.model)

        judge = Judge(self.compute_metrics, self.args, self._precision.device, generate, result_of, self._said_once)
        streams = self.args.batch_eval_metrics and self.compute_metrics is not None
        collection = Collection(
            self._processes,
            self.args.per_device_eval_batch_size,
            judge.stream if streams else None,
            keeps or not streams,
        )
        figures: dict[str, Any] = self._pass_over(examples, objective, collection.add)
        results = judge.arranged(batches) if (batches := collection.finish()) else {}
        if self.compute_metrics and not streams and (results["label_ids"] is not None or "loss" in figures):
            figures |= self.compute_metrics(EvalPrediction(**results))
        return figures | judge.streamed, results

    def _generation(self, overrides: dict[str, Any]) -> Generation | None:
        args = self.args
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if not args.predict_with_generate:
            if overrides:
                raise InputError(f"{', '.join(overrides)}: options of generation need predict_with_generate=True.")
            return None
        if not hasattr(self.model, "generate"):
            raise InputError(f"predict_with_generate is set, but {type(self.model).__name__} cannot generate.")
        settings = {"num_beams": args.generation_num_beams}
        if "max_new_tokens" not in overrides:
            settings["max_length"] = args.generation_max_length
        options = {name: value for name, value in settings.items() if value} | overrides
        return Generation(self.model, options, self._pad_token_id())

    def _pad_token_id(self) -> int:
        tokenizer = tokenizer_of(self.processing_class)
        sources = (tokenizer, getattr(self.model, "generation_config", None))
        ids = (getattr(source, name, None) for name in ("pad_token_id", "eos_token_id") for source in sources)
        return next((token for token in ids if isinstance(token, int)), 0)
