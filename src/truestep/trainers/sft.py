"""The trainer for supervised fine-tuning."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from transformers import EvalPrediction

from truestep.compat.arguments import takes_older_arguments
from truestep.config.sft import SFTConfig
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.tasks.sft import FormatRow, SFTTask
from truestep.trainers.base import BaseTrainer, ModelOrName, OptimizerClass, Optimizers
from truestep.trainers.trainer import DEFAULT_LOSS, Trainer


class SFTTrainer(BaseTrainer):
    """Trains a causal language model on texts, dialogues, or prompts with completions.

    Args:
        model: A hub name, a folder or a loaded model.
        args: The settings. A loss of your own is fastest as their `loss_type`.
        data_collator: Makes a padded batch of tokenised rows. With one, no prefix is shared.
        train_dataset: A list of dicts, a `datasets.Dataset`, a stream, or the path of a data file.
        eval_dataset: The same, or a dict of them by name.
        processing_class: The tokenizer. By default, the model's own.
        compute_loss_func, compute_metrics, callbacks, optimizers, optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics, peft_config: As for `Trainer`.
        quantization_config: How to quantise a model that is given by name. It needs an adapter.
        formatting_func: Makes the text to train of a row.
        ref_model: A frozen model, given as `model` is, whose log-probs a `loss_type` function can read.

    Example:
        SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", SFTConfig("runs/sft"), train_dataset="chats.jsonl").train()
    """

    args: SFTConfig
    _config_class = SFTConfig
    compute_loss, predict = Trainer.compute_loss, Trainer.predict

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        args: SFTConfig | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        quantization_config: object = None,
        peft_config: object = None,
        formatting_func: FormatRow | None = None,
        *,
        ref_model: ModelOrName | None = None,
    ) -> None:
        self.data_collator, self.compute_loss_func = data_collator, compute_loss_func
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        loading: Any = {"ref_model": ref_model, "peft_config": peft_config, "quantization_config": quantization_config}
        task = partial(SFTTask, model=model, default_loss=DEFAULT_LOSS, format_row=formatting_func, **loading)
        data = train_dataset, eval_dataset, processing_class
        super().__init__(task, args, *data, callbacks, optimizers, optimizer_cls_and_kwargs)
