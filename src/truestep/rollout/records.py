"""What passes between sampling, the reward functions and the task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Completion(NamedTuple):
    """What the policy wrote after one prompt."""

    ids: NDArray[np.int32]
    """At least one token. A stop token is kept."""
    log_probs: NDArray[np.float32]
    """Of each token, at the temperature and before any filter or penalty, as the loss has them."""
    entropies: NDArray[np.float32]
    """Of that same distribution, at each token."""
    is_truncated: bool
    """Whether it was cut off before it came to a stop."""


class Attempt(NamedTuple):
    """One completion as the reward functions see it."""

    origin: str
    row: Mapping[str, Any]
    """The `prompt`, the row's other columns, and whatever a `rollout_func` has added."""
    prompt_ids: NDArray[np.int32]
    completion_ids: NDArray[np.int32]


class Judged(NamedTuple):
    """What the reward functions made of a generation batch."""

    rewards: NDArray[np.float64]
    """[completion, function], with NaN where a function does not apply."""
    completions: list[Any]
    """As the functions were given them: text, or a list of messages."""
    metrics: dict[str, float]
    """The mean of what they gave to `log_metric`."""
    extra: dict[str, list[Any]]
    """What they gave to `log_extra`, with one entry a completion."""


class Groups(NamedTuple):
    """A generation batch as it is shown to the user. A group's completions are adjacent."""

    step: int
    is_training: bool
    group_size: int
    attempts: list[Attempt]
    judged: Judged
    names: list[str]
    """Of the reward functions."""
    totals: NDArray[np.float64]
    """Each completion's weighted reward, or NaN."""
    advantages: NDArray[np.float64]
    is_truncated: list[bool]
