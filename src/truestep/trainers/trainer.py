"""The trainers for any model."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import DataCollatorWithPadding, EvalPrediction, PreTrainedTokenizerBase, SequenceFeatureExtractor
from transformers.data import default_data_collator
from transformers.trainer_utils import PredictionOutput

from truestep.compat.arguments import takes_older_arguments
from truestep.config.training import TrainingArguments
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.errors import InputError
from truestep.tasks.model_loss import ModelLossTask
from truestep.trainers.base import BaseTrainer, OptimizerClass, Optimizers

log = logging.getLogger(__name__)


class Trainer(BaseTrainer):
    """Trains any `nn.Module` on collated batches, with the same step however they are split.

    Args:
        model: It returns its loss, unless there is a `compute_loss_func` or `compute_loss` is overridden.
        args: The settings.
        data_collator: Makes a batch of a list of rows. By default it pads with `processing_class`, if that can.
        train_dataset: A list of rows, a torch dataset, a `datasets.Dataset` or a stream.
        eval_dataset: The same, or a dict of them by name.
        processing_class: The tokenizer or processor, which is saved with the model.
        model_init: Makes a new model for each run, in place of `model`.
        compute_loss_func: Computes a micro-batch's loss from `(outputs, labels, num_items_in_batch)`.
        compute_metrics: Computes a dict of metrics from an `EvalPrediction`.
        callbacks: Objects or classes of transformers' `TrainerCallback`.
        optimizers: An optimizer and a schedule. One that is None is built from `args`.
        optimizer_cls_and_kwargs: The class of the optimizer to build, and its arguments.
        preprocess_logits_for_metrics: Reduces a batch's `(logits, labels)` to what `compute_metrics` needs.
        peft_config: An adapter to train, in place of the model's own weights.

    Example:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        rows = [{**tokenizer("A fine film"), "labels": 1}, {**tokenizer("Dull"), "labels": 0}]
        Trainer(model, TrainingArguments("runs/reviews"), train_dataset=rows, processing_class=tokenizer).train()
    """

    args: TrainingArguments
    _config_class = TrainingArguments
    _task: ModelLossTask

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        peft_config: object = None,
    ) -> None:
        if (model is None) == (model_init is None):
            raise InputError("Pass either a model or a model_init.")
        if model_init is not None and optimizers[0] is not None:
            raise InputError("optimizers cannot hold the weights that model_init makes. Pass optimizer_cls_and_kwargs.")
        if data_collator is None and isinstance(processing_class, PreTrainedTokenizerBase | SequenceFeatureExtractor):
            data_collator = DataCollatorWithPadding(processing_class)
        self.data_collator = default_data_collator if data_collator is None else data_collator
        self.compute_loss_func, self.compute_metrics = compute_loss_func, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        task = partial(ModelLossTask, default_loss=DEFAULT_LOSS, model=model, init=model_init, peft_config=peft_config)
        data = train_dataset, eval_dataset, processing_class
        super().__init__(task, args, *data, callbacks, optimizers, optimizer_cls_and_kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """Compute a micro-batch's loss, as a mean or a sum over it alone. Override this for a loss of your own.

        Args:
            model: The model to call.
            inputs: The collated batch, on the model's device.
            return_outputs: Return `(loss, the model's outputs)`.
            num_items_in_batch: The label tokens of this micro-batch.
        """
        compute = partial(self._task.default_loss, model, inputs)
        loss, outputs = self._over_the_steps_items(compute, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    @on_all_processes
    def predict(
        self,
        test_dataset: object,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        """Predict a dataset in its order. If it has labels, they and the metrics are returned too.

        Args:
            test_dataset: A dataset, in any form that `train_dataset` may have.
            ignore_keys: Outputs of the model to leave out.
            metric_key_prefix: What each metric's name starts with.
            generation: Options of `generate`, under `predict_with_generate`.

        Returns:
            A `PredictionOutput`, with `predictions`, `label_ids` and `metrics`; docs/evaluation.md has their forms.

        Example:
            output = trainer.predict("test.jsonl")
            print(output.predictions.shape, output.metrics["test_loss"])
        """
        self._take_assignments()
        if self._evaluates_by_loader("get_test_dataloader"):
            loader = self.get_test_dataloader(test_dataset)
            output = self._through_the_loop(loader, "Prediction", ignore_keys, metric_key_prefix, generation)
            predictions, labels, metrics = output[:3]
        else:
            examples = self._task.examples(test_dataset, "test_dataset", "predict")
            figures, results = self._task.predict(examples, ignore_keys, self._generation_options(generation))
            predictions, labels = results["predictions"], results["label_ids"]
            metrics = self._published(figures, metric_key_prefix)
        self._callbacks.emit("on_predict", metrics=metrics)
        return PredictionOutput(predictions, labels, metrics)


DEFAULT_LOSS = Trainer.compute_loss  # as it is before any script patches the class


class Seq2SeqTrainer(Trainer):
    """A `Trainer`, with its arguments, that takes options of generation even without `predict_with_generate`.

    Example:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        name = "google-t5/t5-small"
        model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        args = Seq2SeqTrainingArguments("runs/german", predict_with_generate=True)
        rows = [tokenizer("translate English to German: Good morning")]
        output = Seq2SeqTrainer(model, args, processing_class=tokenizer).predict(rows, num_beams=4, max_new_tokens=8)
        print(tokenizer.batch_decode(output.predictions, skip_special_tokens=True))
    """

    def _generation_options(self, generation: dict[str, Any]) -> dict[str, Any]:
        if self.args.predict_with_generate:
            return generation
        if given := [name for name, value in generation.items() if value is not None]:  # scripts pass them either way
            log.info(f"{', '.join(given)} has no effect without predict_with_generate.")
        return {}
