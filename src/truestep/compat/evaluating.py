"""`evaluation_loop` and `prediction_step`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.trainer_utils import EvalLoopOutput

from truestep.calling import with_its_own_arguments
from truestep.compat.batches import Batches, BatchLoader, as_given, as_inputs, micro_batch
from truestep.compat.loaders import LoaderMethods
from truestep.compat.losses_on_batches import loss_of, measured, on_users_batches
from truestep.compat.orders import has_length
from truestep.compat.overrides import AROUND_THE_LOSS, overridden
from truestep.data.sets import ExampleSet
from truestep.distributed.base import Processes
from truestep.distributed.joining import on_all_processes
from truestep.engine.totals import Totals
from truestep.errors import InputError
from truestep.models.devices import sent_to
from truestep.models.modes import as_if_alone, overriding
from truestep.models.parts import Signature
from truestep.nested import map_tensors
from truestep.objective import MicroBatch, Sums, Term
from truestep.predictions.buffer import Prediction, Selection
from truestep.tasks.collated.collation import Collation
from truestep.tasks.collated.measuring import Averaging
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.task import CollatedTask, Predicted

_OF_A_BATCH = ("prediction_step", *AROUND_THE_LOSS)


@dataclass
class ThroughPredictionStep:
    """An objective that gets each micro-batch's loss and predictions from the trainer's `prediction_step`."""

    trainer: Any
    plain: ModelLoss
    prediction: Prediction | None
    ignore_keys: Sequence[str] | None
    batch: MicroBatch | None = None
    default: tuple[Tensor | None, Sums] | None = None
    """The loss that the default `prediction_step` has just returned, and its terms."""

    @property
    def splitter(self) -> Collation:
        return self.plain.splitter

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return self.plain.prepare(batches, processes)

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        plain, step = self.plain, with_its_own_arguments(self.trainer.prediction_step)
        inputs = map_tensors(partial(sent_to, plain.precision.device), batch.inputs)
        self.batch, self.default = batch, None
        with plain.precision.autocast(caches=False), as_if_alone():
            result = step(plain.model, as_given(dict(inputs)), self.prediction is None, ignore_keys=self.ignore_keys)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise InputError(f"prediction_step must return (loss, predictions, labels), not {result!r:.80}.")
        loss = None if result[0] is None else torch.as_tensor(result[0]).detach().float().mean()
        kept = self.prediction and self.prediction.keep(inputs, Selection(*result[1:], {}), loss, batch.size)  # type: ignore[call-arg]
        returned, sums = self.default or (None, Sums({}))
        is_default = returned is result[0] and all(unit in (None, *batch.counts) for _, unit in sums.losses.values())
        losses = self._terms(loss, batch) if not is_default or len(sums.losses) < 2 else sums.losses
        yield replace(sums, losses=losses, predictions=kept)

    def _terms(self, loss: Tensor | None, batch: MicroBatch) -> dict[str, Term]:
        if (unit := self.plain.weights or self.plain.unit) == "nothing":
            return {} if loss is None else {"loss": Term(loss, None)}
        unit = unit if unit in batch.counts else "examples"
        return {} if loss is None or not batch.counts[unit] else {"loss": Term(loss * batch.counts[unit], unit)}


class EvaluationMethods(LoaderMethods):
    """`evaluate` and `predict` go through these if a script has overridden any of them, or a loader's method."""

    _gen_kwargs: Mapping[str, Any] = {}
    _running_prediction: ThroughPredictionStep | None = None
    _eval_averaging: tuple[object, Averaging] | None = None

    @on_all_processes
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str = "Evaluation",
        prediction_loss_only: bool | None = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Compute the loss, the predictions and the metrics of a loader's batches. It logs nothing.

        Args:
            dataloader: One of the trainer's loaders, or any iterable of batches.
            description: With `batch_eval_metrics`, predictions are kept only if this is "Prediction".
            prediction_loss_only: Keep no predictions. By default, the setting of this name.
            ignore_keys, metric_key_prefix: As for `evaluate`.
        """
        self._take_assignments()
        args, task, options = self.args, self._task, self._generation_options(dict(self._gen_kwargs))
        is_loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self._callbacks.details["eval_dataloader"] = dataloader
        examples = self._examples_behind(dataloader, args.per_device_eval_batch_size, "_get_eval_sampler")
        keeps = description == "Prediction"
        if examples is None or overridden(self, *_OF_A_BATCH):
            figures, results = self._evaluate_by_batch(examples or dataloader, is_loss_only, ignore_keys, keeps=keeps)
        elif is_loss_only:
            with overriding([(args, "prediction_loss_only", True)]):
                figures, results = task.evaluate(examples, ignore_keys, options), {}
        elif isinstance(task, CollatedTask):
            needs_labels = keeps or _names_labels(task)
            figures, results = task.predict(examples, ignore_keys, options, needs_labels=needs_labels, keeps=keeps)
        else:
            figures, results = task.predict(examples, ignore_keys, options)  # type: ignore[attr-defined]
        count = round(figures["samples_per_second"] * figures["runtime"])  # the rows that were seen, also of a stream
        metrics = self._published(figures, metric_key_prefix)
        return EvalLoopOutput(results.get("predictions"), results.get("label_ids"), metrics, count)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: Sequence[str] | None = None,
        **generation: Any,
    ) -> tuple[Tensor | None, Any, Any]:
        """Return a batch's loss, predictions and labels. The loss and the labels are None if it has no labels.

        Args:
            model, inputs: The model, and the collated batch.
            prediction_loss_only: Return the loss alone.
            ignore_keys, generation: As for `evaluate`. What a decoder generates starts with its input.
        """
        task, running = self._task.on_batches("prediction_step", training=False), self._running_prediction
        objective = running.plain if running else task.unmeasured(_names_labels(task))
        prediction = None if prediction_loss_only else self._prediction_under(task, ignore_keys, generation)
        objective = replace(
            objective,
            model=model,
            compute_loss=loss_of(self, prepares=False),
            predict=prediction and (lambda batch, outputs, *_: prediction.select(batch, outputs)),
            generates=bool(prediction and prediction.generate),
        )
        rows = running.batch.size if running and running.batch else None
        batch = micro_batch(objective.splitter, as_inputs(self._prepare_inputs(inputs)), "", rows)  # type: ignore[attr-defined]
        if running and running.batch:  # which has what the objective's `prepare` added
            batch = replace(running.batch, inputs=batch.inputs, counts={**running.batch.counts, **batch.counts})
        with torch.no_grad(), objective.forward(batch) as sums:
            (totals := Totals()).count(batch)
            terms = [totals.divided(*term) for term in sums.losses.values()]
        loss = sum(terms[1:], terms[0]) if terms else None
        if running:
            running.default = loss, sums
        predictions, labels, _ = sums.predictions or Selection(None, None, {})
        return loss, map_tensors(_in_fp32, predictions), labels

    def _pad_tensors_to_max_len(self, tensor: Tensor, max_length: int) -> Tensor:
        padding = self._task.on_batches("prediction_step", training=False).pad_token_id
        return functional.pad(tensor, (0, max_length - tensor.shape[-1]), value=padding)

    def _evaluates_by_loader(self, getter: str) -> bool:
        return bool(self._loader_overrides(getter, "_get_eval_sampler", "evaluation_loop", *_OF_A_BATCH))

    def _through_the_loop(
        self, loader: Any, description: str, ignore_keys: Sequence[str] | None, prefix: str, generation: dict[str, Any]
    ) -> EvalLoopOutput:
        is_loss_only = description == "Evaluation" and getattr(self, "compute_metrics", None) is None
        loop = with_its_own_arguments(self.evaluation_loop)
        options = {"ignore_keys": ignore_keys, "metric_key_prefix": prefix}
        with overriding([(self, "_gen_kwargs", generation or self._gen_kwargs)]):
            output = loop(loader, description=description, prediction_loss_only=is_loss_only or None, **options)
        return output._replace(metrics=self._published(output.metrics or {}, prefix))

    def _evaluate_by_batch(
        self, data: ExampleSet | Any, is_loss_only: bool, ignore_keys: Sequence[str] | None, *, keeps: bool
    ) -> Predicted:
        reason = " and ".join(overridden(self, *_OF_A_BATCH)) or "your own loader"
        task, processes = self._task.on_batches(reason, training=False), self._processes
        if not isinstance(data, ExampleSet):
            data = Batches(data, "the eval loader", processes.size, self.accelerator, training=False)
        averaging, are_made = self._averaging_in_evaluation(task, data), isinstance(data, Batches)
        plain = on_users_batches(task, averaging, training=False, are_made=are_made, needs_labels=_names_labels(task))
        prediction = None if is_loss_only else self._prediction_under(task, ignore_keys, {})
        objective = ThroughPredictionStep(self, plain, prediction, ignore_keys)
        run: Callable[..., dict[str, Any]]
        if isinstance(data, Batches):
            count = self.num_examples(data.loader) if has_length(getattr(data.loader, "dataset", None)) else None
            run = partial(task.evaluate_parts, BatchLoader(data, plain.splitter).epoch(0), count, objective)
        else:
            run = partial(task.evaluate_objective, data, objective, task.group_size(plain))
        with overriding([(self, "_running_prediction", objective)]):
            return task.judged(run, prediction, None, keeps=keeps) if prediction else (run(lambda *_: None), {})

    def _averaging_in_evaluation(self, task: CollatedTask, data: Batches | ExampleSet) -> Averaging:
        """Measure the loss once for all evaluations, unless the rows had no labels."""
        subject = task.model, task.trainer.compute_loss, task.trainer.compute_loss_func, self.args.loss_averages_over
        if self._eval_averaging and self._eval_averaging[0] == subject:
            return self._eval_averaging[1]
        found = measured(task, data, needs_labels=_names_labels(task))
        self._eval_averaging = (subject, found) if found.sizes or found.is_assumed else None
        return found

    def _prediction_under(
        self, task: CollatedTask, ignore_keys: Sequence[str] | None, options: dict[str, Any]
    ) -> Prediction:
        prediction = task.prediction(ignore_keys, self._generation_options(options or dict(self._gen_kwargs)))
        if prediction.generate and overridden(self, "prediction_step"):  # which expects what transformers generates
            return replace(prediction, generate=replace(prediction.generate, continues_prompts=False))
        return prediction


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _names_labels(task: CollatedTask) -> bool:
    """Tell whether a batch without labels has no loss. As in transformers, `compute_loss` is then not called."""
    return bool(task.args.label_names or Signature(task.model).label_names)
