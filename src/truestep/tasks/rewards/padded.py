"""A reward model on padded batches in TRL's form, for a user's code that needs those."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from truestep.data.examples import Example
from truestep.data.formats.rankings import MARGIN, RANKS
from truestep.data.sets import ExampleSet
from truestep.errors import InputError
from truestep.models.modes import DropoutSwitch, overriding
from truestep.objective import MicroBatch, Sums
from truestep.predictions.buffer import Prediction, Selection
from truestep.tasks.base import Options
from truestep.tasks.collated.collation import Collation
from truestep.tasks.collated.measuring import Averaging, Mean
from truestep.tasks.collated.objective import ModelLoss
from truestep.tasks.collated.task import CollatedTask
from truestep.tasks.rewards.objective import Comparisons, sums_of

if TYPE_CHECKING:
    from truestep.tasks.reward import RewardTask

_SIDES = ("chosen_ids", "rejected_ids")


@dataclass(frozen=True)
class RewardCollator:
    """Pads rows of `chosen_ids` and `rejected_ids` on the right: all the chosen ones, and then the rejected."""

    pad_token_id: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = [row for row in rows if all(len(row[side]) for side in _SIDES)]  # a dropped pair has no tokens
        if not rows:
            return dict.fromkeys(("input_ids", "attention_mask"), torch.zeros(0, 1, dtype=torch.long))
        ids = [torch.as_tensor(row[side]).long() for side in _SIDES for row in rows]
        batch = {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=self.pad_token_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        }
        has_margins = any("margin" in row for row in rows)
        return batch | ({"margin": torch.tensor([float(it.get("margin", 0)) for it in rows])} if has_margins else {})


def _rows_of(pair: Example) -> list[dict[str, Any]]:
    if RANKS in pair.fields or len(pair.sequences) != 2:
        raise InputError(f"{pair.origin}: a padded batch holds only pairs, but this row is not one.")
    row = {**(pair.source or {}), **{side: it.ids.tolist() for side, it in zip(_SIDES, pair.sequences, strict=True)}}
    return [row | ({"margin": pair.fields[MARGIN]} if MARGIN in pair.fields else {})]


@dataclass(frozen=True)
class _Collation(Collation):
    def counted(self, inputs: dict[str, Any], origins: Sequence[str]) -> MicroBatch:
        batch = super().counted(inputs, origins)
        size = len(inputs["input_ids"]) // 2 if "input_ids" in inputs else batch.size
        return replace(batch, counts={**batch.counts, "examples": size}, size=size)


@dataclass(frozen=True)
class _Prediction(Prediction):
    def select(self, inputs: Mapping[str, Any], outputs: Any) -> Selection:
        """Arrange the rewards as [pair, side]. They may come as two outputs, as they did before TRL 0.24."""
        found = super().select(inputs, outputs).predictions
        sides = found[:2] if isinstance(found, tuple) and len(found[0]) != len(inputs.get("input_ids", ())) else None
        sides = sides or (found[0] if isinstance(found, tuple) else found).chunk(2)
        rewards = torch.stack([it.flatten().float() for it in sides], dim=1)
        return Selection(rewards, rewards.new_zeros(len(rewards), dtype=torch.long), {})


@dataclass(frozen=True)
class _Objective(ModelLoss):
    task: "PaddedRewards" = field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_labels", False)  # a pair has a loss, though its batch has no labels

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        own = Sums({})
        running = overriding([(self.task, "sums", own), (self.task, "is_running", True)])
        with running, self.task.without_dropout(), super().forward(batch) as sums:
            yield replace(sums, metrics=own.metrics | sums.metrics, extremes=own.extremes)


class PaddedRewards(CollatedTask):
    """The task to which a `RewardTask` hands over."""

    def __init__(self, owner: "RewardTask") -> None:
        super().__init__(owner.context, None)
        self._owner = owner
        self.sums = Sums({})
        """Holds the metrics of the latest call of `loss`."""
        self.is_running = False
        """Whether the engine is running a micro-batch, and so logs those."""

    @property
    def overrides_compute_loss(self) -> bool:
        return bool(self._owner.overridden("compute_loss"))

    @property
    def eval_needs_labels(self) -> bool:
        return False

    def loss(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """Compute the loss as a mean over the batch's pairs, and return the model's output with it."""
        if "input_ids" not in inputs or len(inputs["input_ids"]) % 2:
            raise InputError(
                "A batch of pairs needs input_ids, with the chosen rows and then the rejected ones. "
                f"This one has {', '.join(inputs)}."
            )
        if not (size := len(inputs["input_ids"]) // 2):  # a script's own loader has drawn only dropped pairs
            return torch.zeros((), device=self.precision.device, requires_grad=True), ()
        tokens = {name: it for name, it in inputs.items() if name not in ("margin", "labels", "use_cache")}
        with self.without_dropout(), self.precision.autocast():
            output = model(**tokens, use_cache=False)
        rewards = output["logits"].flatten().float()
        pairs = Comparisons(rewards[:size], rewards[size:], size, inputs.get("margin", 0.0))
        sums = sums_of(rewards, pairs, self._owner.args)
        self.sums.metrics.update(sums.metrics)
        self.sums.extremes.update(sums.extremes)
        return sums.losses["loss"].total / size, output

    def without_dropout(self) -> AbstractContextManager[None]:
        return DropoutSwitch(self.model).off() if self._owner.args.disable_dropout else nullcontext()

    def examples(self, *given: Any) -> ExampleSet:
        return self._owner.examples(*given)

    def collation(self) -> Collation:
        return _Collation(self.trainer.data_collator or self._owner.collator, _rows_of, ())

    def has_known_loss(self) -> bool:
        return False

    def unmeasured(self, needs_labels: bool) -> ModelLoss:
        self._owner.refuse_weights()
        return _Objective(**vars(super().unmeasured(needs_labels)), task=self)

    def measure(self, objective: ModelLoss, *given: Any, **named: Any) -> Averaging:
        if self.is_users_own:
            return super().measure(objective, *given, **named)
        return Averaging(Mean("examples"), exact=True)

    def prediction(self, ignore_keys: Sequence[str] | None, options: Options) -> Prediction:
        return _Prediction(**vars(super().prediction(ignore_keys, options)))
