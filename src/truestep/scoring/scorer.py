"""The one module between an objective and the user's model: sequences in, a head's scores out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from truestep.data.encoding.image_inputs import naming_the_row
from truestep.data.encoding.processing import ImageProcessing
from truestep.data.examples import TokenSequence
from truestep.models.modes import overriding
from truestep.models.parts import head_of, is_classifier
from truestep.models.precision import Precision
from truestep.scoring.effects import Effects, OwnLoss
from truestep.scoring.fusing import FusedLayers, using_fused_layers
from truestep.scoring.head import Head, VocabularyHead
from truestep.scoring.layouts import LaidOut, Layout, has_pattern, lay_out
from truestep.scoring.mixers.switching import following_trees
from truestep.scoring.planner import Planner, SequenceBatch, has_images
from truestep.scoring.scores import LogitTransform, Scores, joined
from truestep.scoring.watchers import Watchers
from truestep.scoring.with_images import attention_of_the_tower, laid_out_with_images


class Routing(NamedTuple):
    """How a mixture of experts routed the tokens of one pass."""

    logits: Sequence[Tensor]
    """For each layer of experts, [tokens, experts]."""
    places: Sequence[NDArray[np.int64]]
    """For each sequence, where its tokens are."""


@dataclass(frozen=True)
class Scorer:
    """Runs a model on sequences, in the layout and with the fused layers that the probe found to suit it."""

    model: PreTrainedModel
    head: VocabularyHead
    planner: Planner
    precision: Precision
    fused: FusedLayers = field(default_factory=FusedLayers)
    effects: Effects | None = None
    """What the user's alterations did when the model was probed."""
    images: ImageProcessing | None = None
    """For a model that takes images."""

    @property
    def own_loss(self) -> OwnLoss | None:
        return self.effects.own_loss if self.effects else None

    @property
    def runs_users_code(self) -> bool:
        """Whether the scores depend on more than the model's config and weights."""
        return bool(self.effects and self.effects.changes_scores)

    def was_probed_on(self, model: PreTrainedModel) -> bool:
        """Tell whether this model was probed, with the same head. Resizing the embeddings may replace that."""
        head = self.head.module
        return model is self.model and (isinstance(head, nn.Identity) or head is head_of(model))

    @contextmanager
    def ready_for(self, batch: SequenceBatch) -> Iterator[None]:
        """Switch the attention and the fused layers in. Keep it open for the backward pass, which may rerun layers."""
        attention = attention_for(self.model, batch.layout, self.planner)
        tower = overriding(attention_of_the_tower(self.model) if has_images(batch.sequences) else ())
        with attention, tower, using_fused_layers(self.fused), self._watchers.checked():
            yield

    def __call__(self, batch: SequenceBatch, head: Head[Scores]) -> tuple[Scores, list[Routing]]:
        """Run the model and `head`. Returns the scores of the sequences in their order, and each pass's routing."""
        if not (watchers := self._watchers).need_plain_passes:
            try:
                result = self._run(batch, batch.passes, self.head.module, head)
            except Exception:
                if not watchers.need_plain_passes:
                    raise
            else:
                if not watchers.need_plain_passes:
                    return result
                del result
        # A hook that had only watched has changed a tensor, so it gets what the plain computation would give it.
        module = self.head.module
        if isinstance(head, VocabularyHead):
            head = replace(head, module=(module := nn.Identity()), transform=LogitTransform())
        return self._run(replace(batch, reads_every_token=True), [[it] for it in batch.sequences], module, head)

    @property
    def _watchers(self) -> Watchers:
        is_plain = self.planner.layout == "alone" and isinstance(self.head.module, nn.Identity)
        return self.effects.watchers if self.effects and not is_plain else Watchers()

    def _run(
        self, batch: SequenceBatch, passes: list[list[TokenSequence]], module: nn.Module, head: Head[Scores]
    ) -> tuple[Scores, list[Routing]]:
        """Make the passes, and give `head` the input of `module` in each."""
        layout, planner = batch.layout, self.planner
        scores, routings = [], []
        with self.precision.autocast():
            for sequences in passes:
                if layout == "alone" and planner.rope_limit:
                    self._reset_rope(sequences[0])
                with self._laid_out(batch, sequences) as laid_out:
                    inputs = laid_out.model_inputs | ({"output_router_logits": True} if batch.routed else {})
                    states, output = head_input(self.model, module, inputs)
                scores.append(head(states, sequences, laid_out.places))
                routings.append(Routing(output.get("router_logits", ()), laid_out.places))
                del states, output  # before the next pass makes its own
        return joined(scores), routings

    @contextmanager
    def _laid_out(self, batch: SequenceBatch, sequences: list[TokenSequence]) -> Iterator[LaidOut]:
        planner, device = self.planner, self.precision.device
        if not has_images(sequences):
            yield lay_out(
                list(map(batch.tokens_read, sequences)), batch.layout, device, planner.attention, planner.packing
            )
            return
        assert self.images
        given = self.model, self.images, batch, sequences, planner, device
        with naming_the_row(batch.examples), laid_out_with_images(*given) as laid_out:
            yield laid_out

    @torch.no_grad()
    def _reset_rope(self, sequence: TokenSequence) -> None:
        """Run one token, since dynamic RoPE keeps the frequencies of its longest sequence until it sees a short one."""
        inputs = lay_out([sequence.ids[:1]], "alone", self.precision.device).model_inputs
        head_input(self.model, self.head.module, inputs)


def attention_for(model: nn.Module, layout: Layout, planner: Planner) -> AbstractContextManager[None]:
    return following_trees(model, planner.mixing) if has_pattern(layout, planner.packing) else nullcontext()


def head_input(model: nn.Module, head: nn.Module, model_inputs: dict[str, Any]) -> tuple[Tensor, ModelOutput]:
    """Run the model. Returns its head's input as [tokens, width] (the logits, for an `nn.Identity`), and its output.

    The model's own `forward` runs, with whatever a family or an adapter does around the backbone, but its head
    is left just one token to work on. A classifier's is cheap and keeps all, since the model picks one afterwards.
    """
    taken: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        taken.append(arguments[0])
        return arguments if is_classifier(model) else (arguments[0][:1, :1], *arguments[1:])

    with head.register_forward_pre_hook(take):
        output = model(**model_inputs, use_cache=False, return_dict=True)
    return (output.logits if isinstance(head, nn.Identity) else taken[0]).flatten(0, 1), output
