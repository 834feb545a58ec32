"""The fast way to sample: one pass over the tree of the prompts, and then one a token over their shared keys."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.models.devices import sent_to
from truestep.rollout.sampling.drafts import Drafts
from truestep.rollout.sampling.shared_keys import Prefill, SharedKeys
from truestep.scoring.attention import attending_over_trees
from truestep.scoring.fusing import using_fused_layers
from truestep.scoring.products import decoding
from truestep.scoring.scorer import Scorer
from truestep.scoring.tree import build_tree


def on_shared_keys(scorer: Scorer, drafts: Drafts) -> None:
    device, starts = drafts.device, np.array([len(it) for it in drafts.prompts])
    last_positions = sent_to(device, starts + drafts.lengths - 1)
    with attending_over_trees(scorer.model), using_fused_layers(scorer.fused), decoding():
        prefill, tokens = _read_prompts(scorer, drafts)
        keys = SharedKeys(prefill, starts, int(drafts.lengths.max()) - 1, device)
        while True:
            if drafts.is_due:
                if not (is_unfinished := drafts.unfinished()).any():
                    return
                if (order := keys.shrink(is_unfinished)) is not None:
                    drafts.keep(keys.rows)
                    tokens, last_positions = tokens[order], last_positions[order]
            # Until it leaves, a finished row is still run. It must not go past the model's table of positions.
            positions = torch.minimum(keys.begin_pass(drafts.count, drafts.place), last_positions)
            tokens = drafts.extend(_logits(scorer, tokens, positions, keys))


def _read_prompts(scorer: Scorer, drafts: Drafts) -> tuple[Prefill, Tensor]:
    """Run each distinct prefix once, and draw every completion's first token."""
    device, numbers = drafts.device, dict[bytes, int]()
    prompt_of = np.array([numbers.setdefault(it.tobytes(), len(numbers)) for it in drafts.prompts])
    tree = build_tree([np.frombuffer(it, dtype=np.int32) for it in numbers])
    prefill = Prefill(tree, prompt_of, device, scorer.planner.attention)
    tokens, depths = sent_to(device, tree.tokens), sent_to(device, tree.depths)
    logits = logits_at(scorer, np.array([it[-1] for it in tree.paths]), tokens, depths, prefill)
    return prefill, drafts.extend(logits[sent_to(device, prompt_of)])


def logits_at(scorer: Scorer, places: NDArray[np.int64], tokens: Tensor, *on_a_tree: Any) -> Tensor:
    """Run one row of tokens, and the head only at these places, unless it is known to need all."""
    head, index = scorer.head.module, sent_to(tokens.device, places)
    if isinstance(head, nn.Identity):
        return _logits(scorer, tokens, *on_a_tree)[index]
    with head.register_forward_pre_hook(lambda _, given: (given[0][:, index], *given[1:])):
        return _logits(scorer, tokens, *on_a_tree)


def _logits(scorer: Scorer, tokens: Tensor, positions: Tensor | None = None, pattern: object = None) -> Tensor:
    named = {} if positions is None else {"position_ids": positions[None], "tree_pattern": pattern}
    with scorer.precision.autocast():
        return scorer.model(input_ids=tokens[None], **named, use_cache=False, return_dict=True).logits[0]
