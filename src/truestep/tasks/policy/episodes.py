"""What is written in answer to a prompt, by truestep's sampler or by a user's `rollout_func`."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.data.examples import Example, TokenSequence
from truestep.distributed.base import Processes
from truestep.errors import CollectError, first_few, one_line
from truestep.rollout.records import Attempt, Completion
from truestep.tasks.policy.rollouts import ByToken, Rollout

RolloutFunc = Callable[[list[Any], Any], Mapping[str, Any]]
_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_REPORTED = "reported_log_probs"


class Turn(NamedTuple):
    prompt: NDArray[np.int32]
    completion: NDArray[np.int32]
    is_own: NDArray[np.bool_]
    """For each token of the completion, whether the policy wrote it."""


@dataclass(frozen=True)
class Episode:
    """One completion of a row's prompt, in one turn or several."""

    turns: Sequence[Turn]
    is_truncated: bool
    scores: Mapping[str, ByToken] = field(default_factory=dict)
    """What its sampler knows of the tokens that the policy wrote, by the names of a `Rollout`'s fields."""
    extra: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def sampled(prompt: NDArray[np.int32], completion: Completion) -> "Episode":
        turn = Turn(prompt, completion.ids, np.ones(len(completion.ids), dtype=np.bool_))
        scores = {"log_probs": completion.log_probs, "entropies": completion.entropies}
        return Episode([turn], completion.is_truncated, scores)

    @property
    def length(self) -> int:
        return sum(int(it.is_own.sum()) for it in self.turns)

    def attempt(self, row: Example) -> Attempt:
        written = np.concatenate([it.completion for it in self.turns])
        return Attempt(row.origin, {**(row.source or {}), **self.extra}, self.turns[0].prompt, written)

    def rollout(self, origin: str, group: int, *, is_trained: bool) -> Rollout:
        sequences = tuple(
            TokenSequence(np.concatenate([prompt, completion]), np.pad(is_own, (len(prompt), 0)))
            for prompt, completion, is_own in self.turns
            if is_trained and is_own.any()
        )
        tokens = sum(len(it.prompt) + len(it.completion) for it in self.turns)
        scores: Any = self.scores if sequences else {}
        return Rollout(sequences, origin, group=group, tokens=tokens, **scores)


def rollouts_from(
    rows: Sequence[Example], episodes: Sequence[Episode], *, masks_truncated: bool = False
) -> list[Rollout]:
    """Make the examples of a group of episodes for each row."""
    size = len(episodes) // len(rows)
    return [
        it.rollout(rows[at // size].origin, at // size, is_trained=not (masks_truncated and it.is_truncated))
        for at, it in enumerate(episodes)
    ]


def rolled_out(
    function: RolloutFunc,
    trainer: object,
    rows: Sequence[Example],
    group_size: int,
    stops: Collection[int],
    processes: Processes,
) -> list[Episode]:
    """Call the function on each rank's share of the rows, which has whole groups if there are enough."""
    unit = group_size if len(rows) >= group_size * processes.size else 1
    own = np.array_split(np.arange(len(rows)).reshape(-1, unit), processes.size)[processes.rank].flatten()
    share, cause = [rows[at] for at in own.tolist()], None
    outcome: list[Episode] | str = []
    try:
        if share:
            returned = function([copy.deepcopy((it.source or {})["prompt"]) for it in share], trainer)
            outcome = _episodes(returned, share, stops)
    except CollectError as error:
        outcome = str(error)
    except Exception as error:
        origins = first_few(list(dict.fromkeys(it.origin for it in share)))
        outcome, cause = f"rollout_func raised {type(error).__name__}: {one_line(error)}. Its rows: {origins}.", error
    outcomes = processes.gather("the results of rollout_func", outcome)
    if failures := [it for it in outcomes if isinstance(it, str)]:
        raise CollectError(outcome if isinstance(outcome, str) else failures[0]) from cause
    episodes = [episode for part in outcomes for episode in part]
    if any(it.scores for it in episodes):  # a rank without log-probs must not cost its micro-batch the others'
        return [
            it if it.scores else replace(it, scores={_REPORTED: np.full(it.length, np.nan, "f")}) for it in episodes
        ]
    return episodes


def _episodes(returned: object, rows: Sequence[Example], stops: Collection[int]) -> list[Episode]:
    if not isinstance(returned, Mapping):
        raise CollectError(f"rollout_func must return a dict, not a {type(returned).__name__}.")
    if missing := [name for name in _REQUIRED if name not in returned]:
        raise CollectError(f"rollout_func must return {', '.join(_REQUIRED)}, but left out {' and '.join(missing)}.")
    given = {name: it.tolist() if hasattr(it, "tolist") else it for name, it in returned.items()}
    for name, values in given.items():
        is_a_list = isinstance(values, list | tuple)
        needs_one = name in _REQUIRED[:2] or (name in ("logprobs", "env_mask") and values is not None)
        if len(values) != len(rows) if is_a_list else needs_one:
            found = f"{len(values)} entries" if is_a_list else f"a {type(values).__name__}"
            raise CollectError(
                f"rollout_func returned {found} as {name}, but must return a list with one for each of the "
                f"{len(rows)} prompts that it was given. A prompt is given once for each of its completions."
            )
    entries = (
        {name: it[at] if isinstance(it, list | tuple) else it for name, it in given.items()} for at in range(len(rows))
    )
    has_log_probs = given["logprobs"] is not None
    return [_episode(row, entry, stops, has_log_probs) for row, entry in zip(rows, entries, strict=True)]


def _episode(row: Example, entry: dict[str, Any], stops: Collection[int], has_log_probs: bool) -> Episode:
    """Read one completion. Where its `prompt_ids` are a list of lists, each of its entries has one for each turn."""
    parts = [entry.pop(name, None) for name in (*_REQUIRED, "env_mask")]
    try:
        is_listed = len(parts[0]) > 0 and np.ndim(parts[0][0]) > 0
        parts = [([None] * len(parts[0]) if it is None else it) if is_listed else [it] for it in parts]
        if len(set(map(len, parts))) > 1:
            raise ValueError("its entries differ in their number of turns")
        turns, log_probs = zip(*map(_turn, *parts), strict=True)
    except (TypeError, ValueError) as error:
        raise CollectError(f"{row.origin}: what rollout_func returned cannot be used: {one_line(error)}.") from None
    scores = {_REPORTED: np.concatenate(log_probs)} if has_log_probs else {}
    return Episode(turns, int(turns[-1].completion[-1]) not in stops, scores, entry)


def _turn(prompt: Any, completion: Any, log_probs: Any, mask: Any) -> tuple[Turn, ByToken]:
    prompt, completion = _ids(prompt, "prompt_ids"), _ids(completion, "completion_ids")
    is_own = np.ones(len(completion)) if mask is None else _array(mask)
    reported = np.full(len(completion), np.nan) if log_probs is None else _array(log_probs).astype(np.float32)
    reported = reported[:, 0] if reported.ndim == 2 else reported  # of a sampler's top few, the drawn one is first
    for name, values in ("env_mask", is_own), ("logprobs", reported):
        if values.shape != completion.shape:
            raise ValueError(f"it has {values.size} {name} for {len(completion)} completion_ids")
    if not np.isin(is_own, (0, 1)).all():
        raise ValueError("env_mask must be 1 where the policy wrote a token, and 0 elsewhere")
    if np.isinf(reported := reported[is_own == 1].astype(np.float32)).any():
        raise ValueError("a token that the policy wrote has an infinite log-prob")
    return Turn(prompt, completion, is_own == 1), reported


def _ids(given: Any, name: str) -> NDArray[np.int32]:
    ids = _array(given)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31:
        raise ValueError(f"its {name} must be a list of at least one token id, not {given!r:.60}")
    return ids.astype(np.int32)


def _array(given: Any) -> NDArray[Any]:
    return np.asarray(given.tolist() if hasattr(given, "tolist") else given)  # a tensor may be on a GPU
