"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.data.examples import IGNORED_LABEL
from truestep.distributed.base import Processes
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.scoring.head import Head
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import LogitTransform, TokenScores
from truestep.tasks.router_loss import RouterLoss
from truestep.tasks.sequences.splitter import SequenceSplitter


@dataclass(frozen=True)
class SFTObjective:
    METRIC_NAMES = ("loss", "aux_loss", "entropy", "mean_token_accuracy")

    scorer: Scorer
    token_budget: int | None
    block_length: int | None
    router_loss: RouterLoss | None

    @property
    def split(self) -> SequenceSplitter:
        scorer, routed = self.scorer, bool(self.router_loss)
        return SequenceSplitter(
            scorer.planner, scorer.precision.device, self.token_budget, routed, block_length=self.block_length
        )

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return batches

    def filler(self, batch: MicroBatch) -> MicroBatch:
        return self.split.filler(batch.inputs, batch.origins)

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with self.scorer.ready_for(batch.inputs):
            scores, routings = self.scorer(batch.inputs)
            sums = Sums({"nll": Term(-scores.log_probs.sum(), "label_tokens")}, _token_metrics(scores))
            if self.router_loss:
                self.router_loss.add_to(sums, routings, "sequences")
            yield sums


def metrics_of_padded_rows(inputs: Mapping[str, Any], output: Any) -> dict[str, tuple[Tensor, float]]:
    """The same metrics, where the model has made its own logits."""
    if (labels := inputs.get("labels")) is None or (logits := output["logits"].detach()).shape[:-1] != labels.shape:
        return {}
    following = labels.roll(-1, dims=1).index_fill(1, labels.new_tensor([-1]), IGNORED_LABEL).flatten().cpu().numpy()
    if not len(places := np.flatnonzero(following != IGNORED_LABEL)):
        return {}
    head = Head(nn.Identity(), LogitTransform(), logits.shape[-1])
    return _token_metrics(head.score(logits.flatten(0, 1), places, following[places]))


def _token_metrics(scores: TokenScores) -> dict[str, tuple[Tensor, float]]:
    return {"entropy": summed(scores.entropies), "mean_token_accuracy": summed(scores.is_top)}
