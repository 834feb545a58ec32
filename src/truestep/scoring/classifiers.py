"""Scoring sequences with a classifier that has one label.

A decoder's head scores every token and one is picked, so it runs on the tree. Any other model, such as an encoder,
pools a row in its own way, and is given padded rows.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.data.examples import Example, TokenSequence
from truestep.errors import InputError
from truestep.models.classifiers import are_alike
from truestep.models.devices import sent_to
from truestep.models.parts import head_of
from truestep.models.precision import Precision
from truestep.scoring import limits
from truestep.scoring.effects import Effects
from truestep.scoring.fusing import fused_matrix_layers
from truestep.scoring.head import Head, VocabularyHead
from truestep.scoring.hooks import skipping
from truestep.scoring.planner import Planner, SequenceBatch
from truestep.scoring.probe import probe
from truestep.scoring.scorer import Routing, Scorer
from truestep.scoring.scores import LogitTransform, Scores
from truestep.scoring.trial import NotCausal

log = logging.getLogger(__name__)


class Rewards(NamedTuple):
    rewards: Tensor
    """One for each sequence, in fp32."""


@dataclass(frozen=True)
class ScalarHead(VocabularyHead):
    """Scores each sequence's last token that is not the pad token, as transformers' classifiers do.

    With an `nn.Identity` as its module, the states are the model's own logits, one for each sequence.
    """

    reads_every_token = True

    pad_token_id: int | None = None

    def __call__(  # type: ignore[override]
        self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]
    ) -> Rewards:
        if isinstance(self.module, nn.Identity):
            return Rewards(states.float())
        last = [
            at[np.flatnonzero(it.ids != self.pad_token_id).max(initial=0)]
            for it, at in zip(sequences, places, strict=True)
        ]
        rows = states.index_select(0, sent_to(states.device, np.array(last)))
        # Outside autocast: rounded to bf16, the rewards of two answers that are alike would often tie.
        weights = list(self.module.parameters())
        dtype = next((it.dtype for it in weights if it.requires_grad), None)
        if dtype is None and {it.dtype for it in weights} == {torch.float32}:  # a frozen one scores as it was trained
            dtype = torch.float32
        with torch.autocast(rows.device.type, enabled=False) if dtype else nullcontext():
            return Rewards(self.module(rows.to(dtype)[None]).float().flatten())


def scalar_head(model: PreTrainedModel, module: nn.Module) -> ScalarHead:
    return ScalarHead(module, LogitTransform(), 1, pad_token_id=model.config.get_text_config().pad_token_id)


class _Pooling(Scorer):
    """Pads with the model's pad token, by which it may find the end of a row."""

    def __call__(self, batch: SequenceBatch, head: Head[Scores]) -> tuple[Scores, list[Routing]]:
        def with_pad_token(_: nn.Module, positional: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            pad = self.model.config.get_text_config().pad_token_id
            return positional, inputs | {"input_ids": inputs["input_ids"].where(inputs["attention_mask"].bool(), pad)}

        with self.model.register_forward_pre_hook(with_pad_token, with_kwargs=True, prepend=True):
            return super().__call__(batch, head)


def probe_classifier(
    model: PreTrainedModel, precision: Precision, requested: str, role: str, *, effects: Effects, **options: Any
) -> Scorer:
    """Build a scorer as `probe` does, on padded rows if the model's head does not score single tokens."""
    name, rope_limit = type(model).__name__, limits.rope_limit(model.config.get_text_config())
    alone = _Pooling(model, scalar_head(model, nn.Identity()), Planner("alone"), Precision(precision.device))
    module, reason = head_of(model), "it pools a whole row"
    if effects.logits_touched_by:
        reason = f"{effects.logits_touched_by} may change its rewards"
    elif module is not None and _scores_alike(alone, replace(alone, head=scalar_head(model, module)), effects):
        try:
            return probe(model, precision, requested, role, effects=effects, **options)
        except NotCausal:
            reason = "its tokens see those that follow them"
    planner = Planner("padded", rope_limit=rope_limit, attention=model.config._attn_implementation or "eager")
    if effects.by_row and requested == "auto":
        planner = replace(planner, layout="alone")
    elif not _scores_alike(alone, replace(alone, planner=planner), effects):
        planner, reason = replace(planner, layout="alone"), f"{reason}, and padding would change a reward"
    if requested not in ("auto", planner.layout):
        raise InputError(f"layout={requested!r} does not suit {name}: {reason}. Use layout='auto'.")
    log.info(f"Layout of the {role}: {planner.layout} (not tree, as {reason}). Attention: {planner.attention}.")
    planner = replace(planner, is_half=(precision.autocast_dtype or model.dtype).itemsize < 4)
    return replace(alone, planner=planner, precision=precision, fused=fused_matrix_layers(model), effects=effects)


def _scores_alike(plain: Scorer, other: Scorer, effects: Effects) -> bool:
    """Compare two ways of scoring a few sequences of unlike lengths, one of which ends with the pad token."""
    config = plain.model.config.get_text_config()
    ids = np.linspace(config.vocab_size // 8, config.vocab_size // 2, num=12, dtype=np.int32)
    rows = [ids[:3], ids[::-1], ids[4:9], np.append(ids[5:], config.pad_token_id)]
    examples = [Example(tuple(TokenSequence(it, [True] * len(it)) for it in rows), "a trial")]

    def rewards(scorer: Scorer) -> Tensor:
        return scorer(SequenceBatch(scorer.planner.layout, examples, reads_every_token=True), scorer.head)[0][0]

    with skipping(effects.untried):
        return are_alike(plain.model, partial(rewards, plain), partial(rewards, other))
