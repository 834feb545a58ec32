"""The settings that GRPO and RLOO have alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.config import upstream
from truestep.config.reference import SyncArguments
from truestep.config.sampling import SamplingArguments
from truestep.config.values import setting
from truestep.distributed.launch import process_count

OWN_SAMPLER = "pass the trainer a rollout_func that calls it"
OF_THE_CORRECTION = tuple(f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_max", "clip_min"))

_UPSTREAM = {
    **upstream.only(f"to sample with vLLM, {OWN_SAMPLER}", use_vllm=False),
    **upstream.without_effect(
        "truestep has a sampler of its own",
        "transformers_continuous_batching_config",
        use_transformers_continuous_batching=False,
        use_transformers_paged=False,
    ),
    **upstream.without_effect("prompts have no images", log_multimodal=True),
    **upstream.without_effect(
        "vLLM is not used",
        *(
            "vllm_device",
            "vllm_dtype",
            "vllm_enable_prefix_caching",
            "vllm_guided_decoding_regex",
            "vllm_max_model_len",
        ),
    ),
    **upstream.older(
        max_prompt_length="max_length",
        use_liger_loss="use_liger_kernel",
        vllm_importance_sampling_cap="vllm_importance_sampling_clip_max",
        wandb_log_unique_prompts="log_unique_prompts",
    ),
}


@dataclass(kw_only=True)
class PolicyArguments(SyncArguments, SamplingArguments):
    _upstream_settings = SamplingArguments._upstream_settings | _UPSTREAM

    max_length: int | None = setting(None, "Drop the prompts with more tokens than this. None is ever cut.", least=2)
    num_generations: int = setting(8, "Completions of each prompt: a group. Batch sizes count completions.", least=2)
    num_generations_eval: int | None = setting(None, "The same in evaluation. Unset: num_generations.", least=1)
    generation_batch_size: int | None = setting(
        None, "Completions that are sampled together, for a whole number of steps. Unset: one step's.", least=1
    )
    steps_per_generation: int | None = setting(
        None, "The same, as a multiple of per_device_train_batch_size times the processes.", least=1
    )
    num_iterations: int = setting(1, "How often a generation batch is gone through.", least=1)
    beta: float = setting(0.0, "Weight of the KL divergence from the reference. At 0 there is no reference.", least=0)
    epsilon: float = setting(0.2, "The probability ratio is clipped at 1 minus this.", least=0)
    epsilon_high: float | None = setting(None, "It is also clipped at 1 plus this. Unset: epsilon.", least=0)
    reward_weights: list[float] | None = setting(None, "One for each reward function. Unset: ones.")
    mask_truncated_completions: bool = setting(False, "Leave the completions that were cut off out of the loss.")
    vllm_importance_sampling_correction: bool = setting(
        True, "Weight the loss by the policy's probabilities over those that a rollout_func reports."
    )
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        setting("sequence_mask", "Whose ratio that is, and whether one out of bounds is clipped or set to 0.")
    )
    vllm_importance_sampling_clip_max: float | None = setting(3.0, "Its upper bound.", above=0)
    vllm_importance_sampling_clip_min: float | None = setting(None, "Its lower bound.", least=0)

    @property
    def _asked_generation_size(self) -> int:
        at_a_time = self.per_device_train_batch_size * process_count()
        return self.generation_batch_size or at_a_time * (self.steps_per_generation or 0) or self._step_size

    @property
    def _generation_size(self) -> int:
        """The completions in a generation batch. Those of one step are sampled together, as the weights are alike."""
        return max(self._asked_generation_size, self._step_size)

    @property
    def _steps_a_generation(self) -> int:
        """The steps that one generation batch serves."""
        return self._generation_size // self._step_size * self.num_iterations

    @property
    def _stride(self) -> tuple[int, int]:
        return self._generation_size // self.num_generations, self._steps_a_generation

    @property
    def _eval_group_size(self) -> int:
        return self.num_generations_eval or self.num_generations

    @property
    def _has_entropy_bonus(self) -> bool:
        return False

    @property
    def _epsilon_high(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if self._asked_generation_size < self._step_size:
            name = "generation_batch_size" if self.generation_batch_size else "steps_per_generation"
            yield f"{name} has no effect: it is less than a step, whose completions are all sampled together."
        if not self.beta:
            yield from self._unused_with("beta", "sync_ref_model")
        if not self.vllm_importance_sampling_correction:
            yield from self._unused_with(*OF_THE_CORRECTION)
        if self.truncation_mode != "keep_start":
            yield "truncation_mode has no effect: prompts are never cut."
        if self.dataloader_drop_last:
            yield "dataloader_drop_last has no effect: the prompts left over in an epoch are always dropped."

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        asked, step = self._asked_generation_size, self._step_size
        at_a_time = self.per_device_train_batch_size * process_count()
        if self.steps_per_generation and asked != self.steps_per_generation * at_a_time:
            yield "Give either generation_batch_size or steps_per_generation, not both."
        elif asked % step and (step % asked or self.num_iterations > 1):
            name = "generation_batch_size" if self.generation_batch_size else "steps_per_generation"
            yield f"{name} makes a generation batch of {asked} completions, which is no multiple of a step's {step}."
        elif self._generation_size % self.num_generations:
            yield (
                f"num_generations={self.num_generations} must divide the generation batch, which has "
                f"{self._generation_size} completions. Batch sizes count completions, not prompts."
            )
        least, most = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        if least is not None and most is not None and least >= most:
            yield "vllm_importance_sampling_clip_min must be below vllm_importance_sampling_clip_max."
        if self.neftune_noise_alpha:
            yield "neftune_noise_alpha is not supported: the model that is trained would not be the one that sampled."
