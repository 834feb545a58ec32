"""The trainer for Kahneman-Tversky optimisation."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from transformers import EvalPrediction

from truestep.compat.arguments import takes_older_arguments
from truestep.compat.dpo import of_settings
from truestep.compat.overrides import overridden
from truestep.compat.trl_trainer import AsInTrl
from truestep.config.base import raise_all
from truestep.config.kto import KTOConfig
from truestep.data.sets import ExampleSet
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.errors import InputError, refuse_unsupported
from truestep.tasks.kto import KTOTask
from truestep.trainers.base import BaseTrainer, ModelOrName, Optimizers
from truestep.trainers.trainer import Trainer

_NO_BATCHES = "KTO makes no padded batches, since its KL estimate is the whole step's"
_NEVER_CALLED = {
    "give a function as loss_type": ("compute_loss", "_compute_loss", "kto_loss", "get_batch_loss_metrics"),
    "pass a ref_model": ("compute_ref_log_probs", "_precompute_ref_logps"),
    "give a function as loss_type, which may do without the KL estimate": ("_compute_kl_logps",),
    "change the rows before you pass them": ("_prepare_dataset",),
    "override evaluate, or pass compute_metrics": ("prediction_step", "get_eval_dataloader", "_get_eval_sampler"),
}


def _no_batch(rows: list[Any]) -> Any:
    """Stand in for a collator, so that a script which reads a loader learns why it gets nothing."""
    raise InputError(f"{_NO_BATCHES}. `truestep inspect` shows the rows' tokens.")


class KTOTrainer(AsInTrl, BaseTrainer):
    """Trains a causal language model on answers that are each labelled good or bad.

    Args:
        model: A hub name, a folder or a loaded model.
        ref_model: The reference, given as `model` is. By default it is `model` as it is now, with any adapter.
        args: The settings.
        data_collator: Refused. It holds its place in TRL's order of arguments.
        train_dataset, eval_dataset: Answers with a `label`, or pairs, in any form that `SFTTrainer` takes its rows in.
        processing_class, callbacks, optimizers, quantization_config, peft_config: As for `SFTTrainer`.
        compute_metrics: Is given each row's logits and tokens.

    Example:
        KTOTrainer("runs/sft", args=KTOConfig("runs/kto", global_batch_size=32), train_dataset="thumbs.csv").train()
    """

    args: KTOConfig
    _config_class = KTOConfig
    _task: KTOTask
    predict = Trainer.predict

    beta, loss_type, precompute_ref_logps = of_settings(), of_settings(), of_settings("precompute_ref_log_probs")
    desirable_weight, undesirable_weight = of_settings(), of_settings()
    compute_loss_func, model_accepts_loss_kwargs = None, False

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        ref_model: ModelOrName | None = None,
        args: KTOConfig | None = None,
        data_collator: None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        peft_config: object = None,
    ) -> None:
        self.data_collator, self.compute_metrics = data_collator or _no_batch, compute_metrics
        self.preprocess_logits_for_metrics = None
        self._refuse_own_code()
        loading: Any = {"ref_model": ref_model, "peft_config": peft_config, "quantization_config": quantization_config}
        task = partial(KTOTask, model=model, **loading)
        super().__init__(task, args, train_dataset, eval_dataset, processing_class, callbacks, optimizers)

    @property
    def ref_model(self) -> nn.Module | None:
        """The reference, which stays in memory once this is read. None under an adapter, unless one was given."""
        return self._task.ref_model()

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        if hasattr(self, "_task") and model is not None:  # TRL's constructor overwrites an earlier one too
            self._task.assign_ref_model(model)

    @property
    def calculate_KL(self) -> bool:
        """Whether the loss has a KL estimate."""
        return self.args._estimates_kl

    def compute_loss(self, *_: Any, **__: Any) -> Any:
        """Refuse, as there is no loss of a batch alone."""
        raise InputError(f"compute_loss cannot be called: {_NO_BATCHES}. Use evaluate.")

    def _as_seen(self, dataset: object, examples: ExampleSet | None) -> Any:
        return dataset

    def _take_assignments(self) -> None:
        super()._take_assignments()
        self._refuse_own_code()

    def _refuse_own_code(self) -> None:
        collator = None if self.data_collator is _no_batch else self.data_collator
        refuse_unsupported(_NO_BATCHES, data_collator=collator, compute_loss_func=self.compute_loss_func)
        raise_all(
            f"{type(self).__name__} overrides {name}, which truestep never calls. Instead, {remedy}."
            for remedy, names in _NEVER_CALLED.items()
            for name in overridden(self, *names)
        )
