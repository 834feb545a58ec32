"""The settings of group relative policy optimisation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.config import upstream
from truestep.config.policy import PolicyArguments
from truestep.config.values import setting

CLIPPED = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")
"""The loss types whose term is PPO's. They differ in what the sum is divided by."""
_READ_BY = {
    "epsilon": CLIPPED,
    "epsilon_high": (*CLIPPED, "cispo"),
    "delta": CLIPPED,
    "importance_sampling_level": (*CLIPPED, "cispo", "sapo"),
    **dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), ("sapo",)),
    **dict.fromkeys(("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"), ("vespo",)),
}
_OF_ADAPTIVE_ENTROPY = ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max")
_UPSTREAM = {
    **upstream.only("the output layer computes as the other layers do, in sampling too", cast_lm_head_to_fp32=False),
    **upstream.only("completions are kept in output_dir, which you can upload", log_completions_hub_repo=None),
}


@dataclass(kw_only=True)
class GRPOConfig(PolicyArguments):
    """Settings of `GRPOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        GRPOConfig("runs/grpo", num_generations=8, global_batch_size=32, max_completion_length=256)
    """

    _upstream_settings = PolicyArguments._upstream_settings | _UPSTREAM

    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo"] = setting(
        "dapo", "A token's term, and what the sum is divided by."
    )
    epsilon_high: float | None = setting(
        None, "The ratio is also clipped at 1 plus this. Unset: epsilon. In cispo it is the cap itself, or 5.", least=0
    )
    delta: float | None = setting(None, "Caps the ratio where the advantage is negative, too.", above=0)
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "`sequence` gives each token the geometric mean of its completion's ratios (GSPO)."
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "Whose standard deviation an advantage is divided by. True is `group`, and False is `none`."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = setting(
        "sum_then_normalize", "`normalize_then_sum` standardises each reward within its group first (GDPO)."
    )
    use_bias_correction_kl: bool = setting(True, "Multiply a token's KL estimate by its probability ratio.")
    off_policy_mask_threshold: float | None = setting(
        None, "Leave out a completion with a negative advantage whose mean log-prob has fallen by more than this."
    )
    top_entropy_quantile: float = setting(1.0, "Train only this share of a step's tokens: the least certain.", least=0)
    entropy_coef: float = setting(0.0, "Weight of a bonus for entropy.")
    use_adaptive_entropy: bool = setting(False, "Give that bonus only while the entropy is low, and adapt its weight.")
    entropy_target: float = setting(0.2, "The entropy up to which it counts as low.")
    entropy_coef_delta: float = setting(0.005, "How far the weight moves in a step.", least=0)
    entropy_coef_min: float = setting(0.0, "The least that it comes to.")
    entropy_coef_max: float = setting(1.0, "The most that it comes to.")
    sapo_temperature_pos: float = setting(1.0, "How steep sapo's gate is for a positive advantage.", above=0)
    sapo_temperature_neg: float = setting(1.05, "The same for any other.", above=0)
    vespo_k_pos: float = setting(2.0, "The power in vespo's weight, for an advantage that is not negative.")
    vespo_lambda_pos: float = setting(3.0, "The rate of its decay.", above=0)
    vespo_k_neg: float = setting(3.0, "The power for a negative advantage.")
    vespo_lambda_neg: float = setting(2.0, "The rate of its decay.", above=0)

    def validate(self) -> None:
        older: dict[str, Literal["group", "none"]] = {"true": "group", "false": "none"}
        self.scale_rewards = older.get(str(self.scale_rewards).lower(), self.scale_rewards)
        super().validate()

    @property
    def _epsilon_high(self) -> float:
        return 5.0 if self.loss_type == "cispo" and self.epsilon_high is None else super()._epsilon_high

    @property
    def _has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef or self.use_adaptive_entropy)

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        yield from self._unused_with("loss_type", *(it for it in _READ_BY if self.loss_type not in _READ_BY[it]))
        if not self.beta:
            yield from self._unused_with("beta", "use_bias_correction_kl")
        if not self.use_adaptive_entropy:
            yield from self._unused_with("use_adaptive_entropy", *_OF_ADAPTIVE_ENTROPY)
        if self.multi_objective_aggregation == "normalize_then_sum":
            yield from self._unused_with("multi_objective_aggregation", "scale_rewards")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if self.top_entropy_quantile > 1:
            yield f"top_entropy_quantile must be at most 1, not {self.top_entropy_quantile}."
        if self.entropy_coef_min > self.entropy_coef_max:
            yield "entropy_coef_min must not be above entropy_coef_max."
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            yield "loss_type='dr_grpo' divides by max_completion_length, which must be set."
