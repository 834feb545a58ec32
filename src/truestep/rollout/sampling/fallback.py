"""The slower ways to sample, for a model that shared keys do not suit. They make the same draws."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from truestep.models.devices import sent_to
from truestep.models.modes import overriding
from truestep.models.parts import base_model_of, uncompiled
from truestep.rollout.sampling.decoding import logits_at
from truestep.rollout.sampling.drafts import Drafts
from truestep.scoring.fusing import using_fused_layers
from truestep.scoring.products import decoding
from truestep.scoring.scorer import Scorer


def by_generate(scorer: Scorer, drafts: Drafts) -> None:
    """Have `generate` run the model and its cache. It is greedy, over scores that leave it only the token drawn."""
    model, device = uncompiled(scorer.model), drafts.device
    lengths = np.array([len(it) for it in drafts.prompts])
    is_token = np.arange(lengths.max())[::-1] < lengths[:, None]
    ids = np.zeros(is_token.shape, dtype=np.int64)
    ids[is_token] = np.concatenate(drafts.prompts)

    def drawn(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, drafts.extend(logits)[:, None], 0.0)

    def are_finished(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        return so_far.new_full((len(so_far),), drafts.is_due and not drafts.unfinished().any(), dtype=torch.bool)

    config = GenerationConfig(
        max_new_tokens=int(drafts.lengths.max()), do_sample=False, use_cache=True, pad_token_id=0, disable_compile=True
    )
    _reset_rope(scorer)
    # `generate` would fill in from the model's own config whatever this one leaves unset.
    blank = overriding([(base_model_of(model), "generation_config", GenerationConfig())])
    with blank, using_fused_layers(scorer.fused), decoding(), scorer.precision.autocast():
        model.generate(
            input_ids=sent_to(device, ids),
            attention_mask=sent_to(device, is_token, torch.long),
            generation_config=config,
            logits_processor=LogitsProcessorList([drawn]),
            stopping_criteria=StoppingCriteriaList([are_finished]),
            synced_gpus=False,
        )


def without_a_cache(scorer: Scorer, drafts: Drafts) -> None:
    """Run each whole sequence alone for each token, which is the plain computation."""
    sequences = {row: sent_to(drafts.device, it.astype(np.int64)) for row, it in enumerate(drafts.prompts)}
    while sequences:
        drafts.keep(np.array(list(sequences)))
        tokens = drafts.extend(torch.cat([plain_logits(scorer, it, len(it) - 1) for it in sequences.values()]))
        is_unfinished = drafts.unfinished()
        longer = zip(sequences.items(), tokens.split(1), strict=True)
        sequences = {row: torch.cat([so_far, token]) for (row, so_far), token in longer if is_unfinished[row]}


def plain_logits(scorer: Scorer, tokens: Tensor, first: int) -> Tensor:
    """Run one sequence, and return its logits from a place on."""
    _reset_rope(scorer)
    return logits_at(scorer, np.arange(first, len(tokens)), tokens)


def _reset_rope(scorer: Scorer) -> None:
    """Run one token, since dynamic RoPE keeps the frequencies of its longest sequence until it sees a short one."""
    if scorer.planner.rope_limit:
        logits_at(scorer, np.arange(1), torch.ones(1, dtype=torch.long, device=scorer.precision.device))
