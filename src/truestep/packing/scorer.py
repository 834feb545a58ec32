"""The one module between an objective and the user's model: sequences in, scores of their trained tokens out."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.examples import TokenSequence
from truestep.models.precision import Precision
from truestep.packing.attention import attending_over_trees
from truestep.packing.head import Head, TokenScores
from truestep.packing.layouts import Layout, lay_out
from truestep.packing.planner import Planner, SequenceBatch


class Scorer(nn.Module):
    def __init__(self, model: nn.Module, head: Head, planner: Planner, precision: Precision) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.planner = planner
        self.precision = precision

    def ready_for(self, batch: SequenceBatch) -> AbstractContextManager[None]:
        """Must span the backward pass too, in which activation checkpointing runs the layers again."""
        return attention_for(self.model, batch.layout)

    def forward(self, batch: SequenceBatch) -> TokenScores:
        """The scores of the first sequence's trained tokens, then the second's, and so on."""
        with self.precision.autocast():
            if batch.layout != "alone":
                return self._score(batch.sequences, batch.layout)
            return TokenScores.joined([self._score([sequence], "alone") for sequence in batch.sequences])

    def _score(self, sequences: list[TokenSequence], layout: Layout) -> TokenScores:
        device = self.precision.device
        if layout == "alone" and self.planner.rope_limit:
            # Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one.
            with torch.no_grad():
                head_input(self.model, self.head.module, lay_out([sequences[0].ids[:1]], layout, device).model_inputs)
        laid_out = lay_out([s.ids if layout == "alone" else s.context for s in sequences], layout, device)
        states = head_input(self.model, self.head.module, laid_out.model_inputs)
        places = [at[s.targets - 1] for s, at in zip(sequences, laid_out.places, strict=True)]
        tokens = [sequence.ids[sequence.targets] for sequence in sequences]
        return self.head.score(states, np.concatenate(places), np.concatenate(tokens))


def attention_for(model: nn.Module, layout: Layout) -> AbstractContextManager[None]:
    return attending_over_trees(model) if layout == "tree" else nullcontext()


def head_input(model: nn.Module, head: nn.Module, model_inputs: dict[str, Any]) -> Tensor:
    """What the model would hand to its head, as [tokens, width]; the logits, if `head` is an `nn.Identity`.

    The model's own `forward` runs, with whatever a family or an adapter does around the backbone, but its head
    is left just one token to work on.
    """
    taken: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        taken.append(arguments[0])
        return arguments[0][:1, :1], *arguments[1:]

    with head.register_forward_pre_hook(take):
        output = model(**model_inputs, use_cache=False, return_dict=True)
    return (output.logits if isinstance(head, nn.Identity) else taken[0]).flatten(0, 1)
