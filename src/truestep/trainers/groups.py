"""Shows sampled groups: a few in the report and, under `log_completions`, all of a logged generation batch."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from truestep.rollout.records import Groups
from truestep.tracking.completions import Columns, as_text, print_completions, write_completions
from truestep.tracking.console import printable
from truestep.tracking.run_files import as_json
from truestep.tracking.secrets import hidden

if TYPE_CHECKING:
    from truestep.trainers.base import BaseTrainer

log = logging.getLogger(__name__)

_GROUPS_KEPT, _COMPLETIONS_KEPT, _CHARACTERS_KEPT = 2, 8, 2000


class GroupLog:
    """Does its work on rank 0. It is a part of the trainer, and so uses its private parts."""

    def __init__(self, trainer: "BaseTrainer") -> None:
        self._trainer = trainer
        self._unlogged: dict[bool, Groups] = {}
        """The latest batch of training, and of evaluation."""
        self._has_warned = False

    def take(self, groups: Groups) -> None:
        trainer = self._trainer
        if trainer._processes.is_main:
            trainer._output.files.keep_groups(_excerpt(groups), trainer.state.max_steps)
            if getattr(trainer.args, "log_completions", False):
                self._unlogged[groups.is_training] = groups

    def log(self, row: Mapping[str, Any]) -> None:
        """Print, write and send the batch that goes with a logged row."""
        # The shortest, since a reward function may log a runtime too.
        prefix = min((name.removesuffix("_runtime") for name in row if name.endswith("_runtime")), key=len, default="")
        is_training = "learning_rate" in row or "train_runtime" in row
        if not (is_training or prefix) or (groups := self._unlogged.pop(is_training, None)) is None:
            return
        args: Any = self._trainer.args
        step, suffix, columns = row["step"], "" if is_training else f"_{prefix}", _columns(groups, row["step"])
        most = args.num_completions_to_print
        if most is None:  # an eval set may be large
            most = len(groups.attempts) if is_training else getattr(args, "_generation_size", args._step_size)
        print_completions(f"Step {step}{suffix.replace('_', ', ', 1)}", _rows(columns, _spread(columns["step"], most)))
        path = args._folder / "completions" / f"completions_{step:05d}{suffix.replace('/', '_')}.parquet"
        try:
            write_completions(path, columns)
        except OSError as error:  # a log is not worth a run
            if not self._has_warned:
                log.warning(f"{path} cannot be written ({error.strerror or error}).")
            self._has_warned = True
        if args.log_unique_prompts:
            firsts = {str(it): place for place, it in reversed(list(enumerate(columns["prompt"])))}
            columns = _rows(columns, sorted(firsts.values()))
        self._trainer._session.send(lambda tracker: tracker.table(f"completions{suffix}", columns, step))


def _columns(groups: Groups, step: int) -> Columns:
    """Lay a batch out as TRL's table of completions."""
    judged, prompts = groups.judged, [it.row["prompt"] for it in groups.attempts]
    columns: dict[str, Any] = {"step": [step] * len(prompts), "prompt": prompts, "completion": judged.completions}
    for name, values in [*zip(groups.names, judged.rewards.T, strict=True), *judged.extra.items()]:
        name = printable(name)
        while name in (*columns, "advantage"):
            name += "_"
        columns[name] = values
    if groups.names:
        columns["advantage"] = groups.advantages
    return {name: hidden(as_json(values)) for name, values in columns.items()}


def _rows(columns: Columns, places: list[int]) -> Columns:
    return {name: [values[place] for place in places] for name, values in columns.items()}


def _spread(items: Any, most: int) -> list[int]:
    """Pick places evenly, the first and the last among them."""
    return np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int).tolist()


def _excerpt(groups: Groups) -> dict[str, Any]:
    """Take the first groups, each with its completions from the best to the worst."""
    size, kept = groups.group_size, []
    for start in range(0, len(groups.attempts), size)[:_GROUPS_KEPT]:
        order = start + np.argsort(-groups.totals[start : start + size], kind="stable")
        completions = [
            {
                "text": _shortened(groups.judged.completions[at]),
                "tokens": len(groups.attempts[at].completion_ids),
                "is_truncated": groups.is_truncated[at],
                "rewards": groups.judged.rewards[at],
                "reward": groups.totals[at],
                "advantage": groups.advantages[at],
            }
            for at in order[_spread(order, _COMPLETIONS_KEPT)]
        ]
        origin, row = groups.attempts[start][:2]
        kept.append({"origin": hidden(origin), "prompt": _shortened(row["prompt"]), "completions": completions})
    facts = {"step": groups.step, "is_training": groups.is_training, "group_size": size, "names": groups.names}
    return as_json(facts | {"groups": kept})


def _shortened(content: object) -> str:
    text, half = hidden(as_text(content)), _CHARACTERS_KEPT // 2  # a secret that is cut could not be found
    left_out = len(text) - _CHARACTERS_KEPT
    return f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}" if left_out > 0 else text
