"""The trainers that learn from rewards: GRPO and RLOO."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.compat.arguments import takes_older_arguments
from truestep.compat.dpo import of_settings
from truestep.compat.overrides import overridden
from truestep.compat.sampling import SamplingAttributes
from truestep.config.base import raise_all
from truestep.config.grpo import GRPOConfig
from truestep.config.rloo import RLOOConfig
from truestep.config.sampling import NO_BATCHES
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.errors import InputError, refuse_unsupported
from truestep.tasks.grpo import GRPOTask
from truestep.tasks.policy.episodes import RolloutFunc
from truestep.tasks.policy.task import PolicyTask
from truestep.tasks.rloo import RLOOTask
from truestep.trainers.base import BaseTrainer, ModelOrName, Optimizers
from truestep.trainers.trainer import Trainer

_NO_TOOLS = "call your tools in a rollout_func, and mark their tokens in its env_mask"
_NEVER_CALLED = {
    "choose a loss_type": (
        *("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies", "training_step", "_prepare_inputs"),
        *("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"),
    ),
    "pass a rollout_func": (
        *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_tokenize_prompts"),
        *("_tool_call_loop", "_get_tool_suffix_ids"),
    ),
    "pass reward_funcs": ("_calculate_rewards", "_log_metric", "_log_completion_extra"),
    "order the rows yourself, and set shuffle_dataset=False": ("get_train_dataloader", "_get_train_sampler"),
    "override evaluate": ("prediction_step", "get_eval_dataloader", "_get_eval_sampler"),
}


class PolicyTrainer(SamplingAttributes, BaseTrainer):
    """What the two trainers share."""

    _task: PolicyTask[Any]
    data_collator = compute_metrics = preprocess_logits_for_metrics = None
    predict = Trainer.predict
    use_vllm = False
    beta, num_generations, num_iterations = of_settings(), of_settings(), of_settings()
    mask_truncated_completions, epsilon_low = of_settings(), of_settings("epsilon")
    vllm_importance_sampling_correction, vllm_importance_sampling_mode = of_settings(), of_settings()
    vllm_importance_sampling_clip_min, vllm_importance_sampling_clip_max = of_settings(), of_settings()

    def _build(self, kind: type[PolicyTask[Any]], of_the_task: dict[str, Any], *of_the_trainer: Any) -> None:
        self._refuse_own_code()
        BaseTrainer.__init__(self, partial(kind, **of_the_task), *of_the_trainer)

    @property
    def num_generations_eval(self) -> int:
        """The completions of each prompt in evaluation."""
        return self._task.args._eval_group_size

    @property
    def epsilon_high(self) -> float:
        """The upper bound of the clip, also where the setting is unset. Assigning changes the setting."""
        return self._task.args._epsilon_high

    @epsilon_high.setter
    def epsilon_high(self, bound: float) -> None:
        self._task.args.epsilon_high = bound

    @property
    def reward_funcs(self) -> list[Any]:
        """The reward functions and reward models."""
        return self._task.rewards.functions

    @property
    def reward_func_names(self) -> list[str]:
        """Their names in the metrics."""
        return self._task.rewards.names

    @property
    def reward_processing_classes(self) -> list[Any]:
        """The tokenizer of each that is a model."""
        return self._task.rewards.processing_classes

    @property
    def reward_weights(self) -> Tensor:
        """The weight of each. Assigning changes the setting."""
        return torch.tensor(self._task.reward_weights, dtype=torch.float32)

    @reward_weights.setter
    def reward_weights(self, weights: Iterable[Any]) -> None:
        self.args.reward_weights = list(map(float, weights))

    @property
    def rollout_func(self) -> RolloutFunc | None:
        """The user's sampler, if there is one."""
        return self._task.rollout_func

    @rollout_func.setter
    def rollout_func(self, function: RolloutFunc | None) -> None:
        self._task.rollout_func = function

    @property
    def ref_model(self) -> nn.Module | None:
        """The reference. None under an adapter, and where beta is 0."""
        return self._task.ref_model()

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        if hasattr(self, "_task") and model is not None:
            self._task.assign_ref_model(model)

    def compute_loss(self, *_: Any, **__: Any) -> Any:
        """Refuse, as there is no loss of a batch alone."""
        raise InputError(f"compute_loss cannot be called: {NO_BATCHES}. Use evaluate.")

    def _take_assignments(self) -> None:
        self._refuse_own_code()
        super()._take_assignments()

    def _refuse_own_code(self) -> None:
        raise_all(
            f"{type(self).__name__} overrides {name}, which truestep never calls. Instead, {remedy}."
            for remedy, names in _NEVER_CALLED.items()
            for name in overridden(self, *names)
        )
        refuse_unsupported(NO_BATCHES, data_collator=self.data_collator, compute_metrics=self.compute_metrics)


class GRPOTrainer(PolicyTrainer):
    """Trains a causal language model on its own completions, by how each one's reward compares with its group's.

    Args:
        model: A hub name, a folder or a loaded model.
        reward_funcs: One or a list of reward functions or reward models; see docs/reward-functions.md.
        args: The settings.
        train_dataset, eval_dataset: Prompts, as text or messages, in any form that `SFTTrainer` takes its rows in.
            Their other columns go to the reward functions.
        processing_class, callbacks, optimizers, quantization_config, peft_config: As for `SFTTrainer`.
        reward_processing_classes: A tokenizer for each reward model. By default, its own.
        rollout_func: A sampler of your own, which is given the prompts and the trainer; see docs/grpo.md.
        tools, environment_factory: Refused. A `rollout_func` can call tools.

    Example:
        def short(completions, **_):
            return [-len(it) for it in completions]

        args = GRPOConfig("runs/grpo", max_completion_length=32)
        GRPOTrainer("runs/sft", short, args, train_dataset="prompts.jsonl").train()
    """

    args: GRPOConfig
    _config_class = GRPOConfig
    loss_type, scale_rewards, importance_sampling_level = of_settings(), of_settings(), of_settings()
    multi_objective_aggregation, off_policy_mask_threshold = of_settings(), of_settings()
    top_entropy_quantile, entropy_coef, use_adaptive_entropy = of_settings(), of_settings(), of_settings()

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: object = None,
        args: GRPOConfig | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        reward_processing_classes: object = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        peft_config: object = None,
        tools: None = None,
        rollout_func: RolloutFunc | None = None,
        environment_factory: None = None,
    ) -> None:
        refuse_unsupported(_NO_TOOLS, tools=tools or None, environment_factory=environment_factory)
        rewards = {"reward_funcs": reward_funcs, "reward_processing_classes": reward_processing_classes}
        loading = {"model": model, "peft_config": peft_config, "quantization_config": quantization_config}
        of_the_task = rewards | loading | {"rollout_func": rollout_func}
        self._build(GRPOTask, of_the_task, args, train_dataset, eval_dataset, processing_class, callbacks, optimizers)


class RLOOTrainer(PolicyTrainer):
    """Trains a causal language model by REINFORCE, with the mean reward of a completion's siblings as its baseline.

    Args:
        model, reward_funcs, train_dataset, eval_dataset, processing_class, reward_processing_classes, callbacks,
            optimizers, quantization_config, peft_config, rollout_func: As for `GRPOTrainer`.
        args: The settings.

    Example:
        args = RLOOConfig("runs/rloo", max_completion_length=32)
        RLOOTrainer("runs/sft", "runs/reward-model", args, train_dataset="prompts.jsonl").train()
    """

    args: RLOOConfig
    _config_class = RLOOConfig
    normalize_advantages, reward_clip_range = of_settings(), of_settings()

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: object = None,
        args: RLOOConfig | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        reward_processing_classes: object = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        peft_config: object = None,
        rollout_func: RolloutFunc | None = None,
    ) -> None:
        rewards = {"reward_funcs": reward_funcs, "reward_processing_classes": reward_processing_classes}
        loading = {"model": model, "peft_config": peft_config, "quantization_config": quantization_config}
        of_the_task = rewards | loading | {"rollout_func": rollout_func}
        self._build(RLOOTask, of_the_task, args, train_dataset, eval_dataset, processing_class, callbacks, optimizers)
