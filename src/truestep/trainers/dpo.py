"""The trainer for direct preference optimisation."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from truestep.compat.arguments import takes_older_arguments
from truestep.config.dpo import DPOConfig
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.errors import refuse_unsupported
from truestep.tasks.dpo import DPOTask
from truestep.trainers.base import BaseTrainer, ModelOrName, Optimizers


class DPOTrainer(BaseTrainer):
    """Trains a causal language model to prefer each pair's chosen answer to its rejected one.

    Args:
        model: A hub name, a folder or a loaded model.
        ref_model: The reference, given as `model` is. By default it is `model` as it is now, with any adapter.
        args: The settings.
        train_dataset, eval_dataset: Pairs, in any form that `SFTTrainer` takes its rows in.
        processing_class, callbacks, optimizers, quantization_config, peft_config: As for `SFTTrainer`.
        data_collator, compute_metrics: Refused. They hold their places in TRL's order of arguments.

    Example:
        DPOTrainer("runs/sft", args=DPOConfig("runs/dpo", beta=0.1), train_dataset="pairs.jsonl").train()
    """

    args: DPOConfig
    _config_class = DPOConfig

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        ref_model: ModelOrName | None = None,
        args: DPOConfig | None = None,
        data_collator: None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        peft_config: object = None,
    ) -> None:
        refuse_unsupported(
            "DPO lays out its own batches, and never makes whole logits",
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            compute_loss=getattr(self, "compute_loss", None),
        )
        loading: Any = {"ref_model": ref_model, "peft_config": peft_config, "quantization_config": quantization_config}
        task = partial(DPOTask, model=model, **loading)
        super().__init__(task, args, train_dataset, eval_dataset, processing_class, callbacks, optimizers)
