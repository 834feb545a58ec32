"""The trainer for distillation."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from transformers import PreTrainedModel

from truestep.compat.arguments import takes_older_arguments
from truestep.compat.dpo import of_settings
from truestep.compat.overrides import overridden
from truestep.compat.sampling import SamplingAttributes
from truestep.config.base import raise_all
from truestep.config.distillation import DistillationConfig
from truestep.config.sampling import NO_BATCHES
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.errors import refuse_unsupported
from truestep.tasks.distillation import DistillationTask
from truestep.trainers.base import BaseTrainer, ModelOrName, Optimizers
from truestep.trainers.trainer import Trainer

_NEVER_CALLED = {
    "Instead, set beta and temperature, or give SFTTrainer a ref_model and a loss of your own.": (
        *("compute_loss", "_compute_loss", "_get_last_hidden_state"),
    ),
    "Instead, use the settings of sampling, or put the answers into the rows.": (
        *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_tokenize_prompts"),
        *("_tool_call_loop", "_get_tool_suffix_ids"),
    ),
}


class DistillationTrainer(SamplingAttributes, BaseTrainer):
    """Trains a causal language model to give a teacher's next-token distribution, on given text or its own samples.

    Args:
        model: The student: a hub name, a folder or a loaded model.
        teacher_model: The teacher, given as `model` is, with the same tokenizer. By default it is the one that
            `teacher_model_name_or_path` names. It is neither changed nor saved.
        args: The settings. `beta` chooses the divergence.
        train_dataset, eval_dataset: Rows with answers, as for `SFTTrainer`, which also says what tokens are trained.
            Or prompts alone, as for `GRPOTrainer`, which the student answers anew at each step.
        processing_class, callbacks, optimizers, quantization_config, peft_config: As for `SFTTrainer`.
        tools, environment_factory: Refused.

    Example:
        args = DistillationConfig("runs/distilled", beta=0, learning_rate=1e-4)
        DistillationTrainer("runs/small", "runs/large", args, train_dataset="chats.jsonl").train()
    """

    args: DistillationConfig
    _config_class = DistillationConfig
    _task: DistillationTask
    data_collator = compute_metrics = preprocess_logits_for_metrics = None
    beta = of_settings()
    predict = Trainer.predict

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        teacher_model: ModelOrName | None = None,
        args: DistillationConfig | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        peft_config: object = None,
        tools: None = None,
        environment_factory: None = None,
    ) -> None:
        refuse_unsupported("the student calls no tools", tools=tools or None, environment_factory=environment_factory)
        self._check_own_code()
        loading: Any = {"peft_config": peft_config, "quantization_config": quantization_config}
        task = partial(DistillationTask, model=model, teacher_model=teacher_model, **loading)
        super().__init__(task, args, train_dataset, eval_dataset, processing_class, callbacks, optimizers)

    @property
    def teacher_models(self) -> Mapping[None, PreTrainedModel]:
        """The teacher, under the key None, as TRL holds a single one."""
        return MappingProxyType({None: self._task.teacher_model})

    def _take_assignments(self) -> None:
        self._check_own_code()
        super()._take_assignments()

    def _check_own_code(self) -> None:
        raise_all(
            f"{type(self).__name__} overrides {name}, which truestep's distillation never calls. {remedy}"
            for remedy, names in _NEVER_CALLED.items()
            for name in overridden(self, *names)
        )
        assigned = {name: getattr(self, name) for name in ("data_collator", "compute_metrics")}
        refuse_unsupported(NO_BATCHES, **assigned)
