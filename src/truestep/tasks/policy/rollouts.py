"""The examples that GRPO and RLOO train on, and the generation batch that they come from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.data.examples import Example, TokenSequence
from truestep.objective import Sums

ByToken = NDArray[np.float32]
"""One value for each trained token of a rollout."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Rollout(Example):
    """One completion after its prompt. It has a sequence for each turn in which a token is trained, or none."""

    group: int
    tokens: int
    """The length of its prompt and its completion."""
    advantage: float = 0.0
    log_probs: ByToken | None = None
    """The policy's when it was sampled, where they are known."""
    entropies: ByToken | None = None
    """The policy's when they were last computed."""
    ref_log_probs: ByToken | None = None
    reported_log_probs: ByToken | None = None
    """Those of a user's sampler, with NaN where it has none."""

    # The rest is set for each step.
    is_fresh: bool = True
    """Whether the weights are still those that it was sampled from."""
    needs_pass: bool = True
    share: float = 1.0
    """What it adds to the count that the step's loss is divided by."""
    is_uncertain: NDArray[np.bool_] | None = None
    """For each trained token, whether its entropy is among the step's highest."""
    entropy_coef: float = 0.0
    figures: Sums | None = None
    """The metrics of the whole step, which its first rollout carries."""
    stands_in: bool = False
    """Set on one rollout of a step in which none needs a pass."""

    @property
    def trained_count(self) -> int:
        return sum(it.trained_count for it in self.sequences)


_NUMBERS = ("origin", "group", "tokens", "advantage")
_ARRAYS = tuple(it.name for it in fields(Rollout) if it.name.endswith(("log_probs", "entropies")))


@dataclass(frozen=True)
class GenerationBatch:
    """Rollouts that were sampled together. They are dealt to steps in their order, so that groups stay whole."""

    rollouts: Sequence[Rollout]
    first_step: int
    """How many steps had been taken when they were sampled."""
    steps: int

    def serves(self, step: int) -> bool:
        return 0 <= step - self.first_step < self.steps

    def part(self, step: int, size: int) -> Sequence[Rollout]:
        start = (step - self.first_step) % -(-len(self.rollouts) // size) * size
        return self.rollouts[start : start + size]

    def state_dict(self) -> dict[str, Any]:
        """Give tensors and plain values. The keys are part of the checkpoint format."""
        return vars(self) | {"rollouts": list(map(_stored, self.rollouts))}

    @staticmethod
    def from_state_dict(state: dict[str, Any]) -> "GenerationBatch":
        rollouts = list(map(_restored, state["rollouts"]))
        return GenerationBatch(rollouts, state["first_step"], state["steps"])


def _stored(rollout: Rollout) -> dict[str, Any]:
    arrays = {name: torch.tensor(it) for name in _ARRAYS if (it := getattr(rollout, name)) is not None}
    sequences = [(torch.tensor(it.ids), torch.tensor(it.trained)) for it in rollout.sequences]
    return {name: getattr(rollout, name) for name in _NUMBERS} | arrays | {"sequences": sequences}


def _restored(state: dict[str, Any]) -> Rollout:
    arrays = {name: state[name].numpy() for name in _ARRAYS if name in state}
    sequences = tuple(TokenSequence(ids.numpy(), trained.numpy()) for ids, trained in state["sequences"])
    return Rollout(sequences, **{name: state[name] for name in _NUMBERS}, **arrays)
