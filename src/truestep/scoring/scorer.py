"""The one module between an objective and the user's model: sequences in, scores of their trained tokens out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.data.examples import TokenSequence
from truestep.models.precision import Precision
from truestep.scoring.attention import attending_over_trees
from truestep.scoring.fusing import FusedLayers, using_fused_layers
from truestep.scoring.head import Head
from truestep.scoring.layouts import Layout, Packing, has_pattern, lay_out
from truestep.scoring.planner import Planner, SequenceBatch
from truestep.scoring.scores import Detail, TokenScores


class Routing(NamedTuple):
    logits: Sequence[Tensor]
    """For each layer of experts, [tokens, experts]."""
    places: Sequence[NDArray[np.int64]]
    """For each sequence, where its tokens are."""


class Scorer(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        head: Head,
        planner: Planner,
        precision: Precision,
        fused: FusedLayers | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.planner = planner
        self.precision = precision
        self.fused = fused or FusedLayers()

    def was_measured_on(self, model: Any) -> bool:
        """No longer so once the head has been replaced, as resizing the embeddings may do."""
        head = self.head.module
        is_same = model is self.model
        return is_same and (isinstance(head, nn.Identity) or head is model.get_output_embeddings())

    @contextmanager
    def ready_for(self, batch: SequenceBatch) -> Iterator[None]:
        """Must span the backward pass too, in which activation checkpointing runs the layers again."""
        with attention_for(self.model, batch.layout, self.planner.packing), using_fused_layers(self.fused):
            yield

    def forward(self, batch: SequenceBatch, detail: Detail = Detail.METRICS) -> tuple[TokenScores, list[Routing]]:
        """The scores of the first sequence's trained tokens, then the second's, and so on; and any routing."""
        with self.precision.autocast():
            scores, routings = zip(*(self._score(sequences, batch, detail) for sequences in batch.passes), strict=True)
        return TokenScores.joined(list(scores)), list(routings)

    def _score(
        self, sequences: list[TokenSequence], batch: SequenceBatch, detail: Detail
    ) -> tuple[TokenScores, Routing]:
        device, layout = self.precision.device, batch.layout
        if layout == "alone" and self.planner.rope_limit:
            # Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one.
            with torch.no_grad():
                head_input(self.model, self.head.module, lay_out([sequences[0].ids[:1]], layout, device).model_inputs)
        read = [batch.tokens_read(sequence) for sequence in sequences]
        laid_out = lay_out(read, layout, device, self.planner.attention, self.planner.packing)
        inputs = laid_out.model_inputs | ({"output_router_logits": True} if batch.routed else {})
        states, output = head_input(self.model, self.head.module, inputs)
        places = [at[sequence.targets - 1] for sequence, at in zip(sequences, laid_out.places, strict=True)]
        tokens = [sequence.ids[sequence.targets] for sequence in sequences]
        scores = self.head.score(states, np.concatenate(places), np.concatenate(tokens), detail)
        return scores, Routing(output.get("router_logits", ()), laid_out.places)


def attention_for(model: nn.Module, layout: Layout, packing: Packing) -> AbstractContextManager[None]:
    return attending_over_trees(model) if has_pattern(layout, packing) else nullcontext()


def head_input(model: nn.Module, head: nn.Module, model_inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """What the model would hand to its head, as [tokens, width] (the logits, for an `nn.Identity`), and its output.

    The model's own `forward` runs, with whatever a family or an adapter does around the backbone, but its head
    is left just one token to work on.
    """
    taken: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        taken.append(arguments[0])
        return arguments[0][:1, :1], *arguments[1:]

    with head.register_forward_pre_hook(take):
        output = model(**model_inputs, use_cache=False, return_dict=True)
    return (output.logits if isinstance(head, nn.Identity) else taken[0]).flatten(0, 1), output
