"""The settings of REINFORCE with a leave-one-out baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

from truestep.config.policy import PolicyArguments
from truestep.config.values import setting


@dataclass(kw_only=True)
class RLOOConfig(PolicyArguments):
    """Settings of `RLOOTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        RLOOConfig("runs/rloo", num_generations=4, global_batch_size=32, beta=0.05)
    """

    num_generations: int = setting(2, "Completions of each prompt: a group. Batch sizes count completions.", least=2)
    beta: float = setting(0.05, "Weight of the KL penalty on the reward. At 0 there is no reference.", least=0)
    normalize_advantages: bool = setting(False, "Standardise the advantages over the generation batch.")
    reward_clip_range: list[float] | None = setting(None, "The least and the most that a reward counts for.")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if (bounds := self.reward_clip_range) and (len(bounds) != 2 or bounds[0] > bounds[1]):
            yield f"reward_clip_range must be a lower and an upper bound, not {bounds}."
