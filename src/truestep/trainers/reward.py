"""The trainer for reward models."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import EvalPrediction

from truestep.compat.arguments import takes_older_arguments
from truestep.compat.overrides import overridden
from truestep.compat.trl_trainer import AsInTrl
from truestep.config.reward import RewardConfig
from truestep.data.sets import ExampleSet
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.tasks.reward import RewardTask
from truestep.trainers.base import BaseTrainer, ModelOrName, OptimizerClass, Optimizers
from truestep.trainers.trainer import Trainer


class RewardTrainer(AsInTrl, BaseTrainer):
    """Trains a sequence classifier with one label to give the better answer the higher reward.

    Args:
        model: The hub name or folder of a language model, which gets a new head, or of a classifier. Or a loaded
            classifier with `num_labels=1`.
        args: The settings.
        data_collator: Pads rows of `chosen_ids` and `rejected_ids`. With one, no prefix is shared.
        train_dataset, eval_dataset: Pairs in any form that `DPOTrainer` takes, or rows that rank several answers.
            A row may have a `margin`.
        compute_metrics: Is given the rewards as [row, answer], and the place of each row's best answer as its label.
        processing_class, callbacks, optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics,
            quantization_config: As for `SFTTrainer`.
        peft_config: An adapter to train. The head is trained and saved with it.

    Example:
        RewardTrainer("runs/sft", RewardConfig("runs/reward"), train_dataset="pairs.jsonl").train()
    """

    args: RewardConfig
    _config_class = RewardConfig
    _task: RewardTask
    predict = Trainer.predict
    compute_loss_func, model_accepts_loss_kwargs = None, False
    loss_is_scaled_for_ga: bool | None = False

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        args: RewardConfig | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        quantization_config: object = None,
        peft_config: object = None,
    ) -> None:
        self.data_collator, self.compute_metrics = data_collator, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        loading: Any = {"peft_config": peft_config, "quantization_config": quantization_config}
        task = partial(RewardTask, model=model, overridden=partial(overridden, self), **loading)
        data = train_dataset, eval_dataset, processing_class
        super().__init__(task, args, *data, callbacks, optimizers, optimizer_cls_and_kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """Compute a micro-batch's loss, as a mean over its pairs. Overriding this gives up the tree.

        Args:
            model: The model to call.
            inputs: `input_ids` and `attention_mask`, with the chosen rows and then the rejected ones, and any `margin`.
            return_outputs: Return `(loss, the model's outputs)`.
            num_items_in_batch: Not used.
        """
        padded, step = self._task.collated, self._own_step
        compute = partial(padded.loss, model, inputs)
        loss, outputs = step.with_additions(compute, inputs, is_a_share=False) if step else compute()
        if step and not step.is_in_a_pass:
            step.note(padded.sums.metrics, padded.sums.extremes)
        elif not padded.is_running:  # a script's own call, whose metrics take TRL's way to the log
            for name, (total, count) in padded.sums.metrics.items():
                self._metrics["train" if model.training else "eval"][name].append(total.item() / count)
        return (loss, outputs) if return_outputs else loss

    @property
    def data_collator(self) -> Callable[[list[Any]], Any]:
        """The script's collator, or else the default one, with which training stays on the tree."""
        return self._data_collator or self._task.collator

    @data_collator.setter
    def data_collator(self, collator: Callable[[list[Any]], Any] | None) -> None:
        self._data_collator = collator

    def _as_seen(self, dataset: object, examples: ExampleSet | None) -> Any:
        """Add `chosen_ids` and `rejected_ids` to pairs. A ranking has no such sides."""
        return dataset if examples in self._task.rankings else super()._as_seen(dataset, examples)
