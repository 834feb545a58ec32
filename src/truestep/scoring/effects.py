"""What a model's alterations do: which hooks act, and whether the logits or the loss are the family's own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from truestep.models.parts import Signature, head_of
from truestep.models.precision import Precision
from truestep.parallel.placing import needs_all_ranks
from truestep.scoring.alterations import Alterations
from truestep.scoring.as_if_trained import AsIfTrained
from truestep.scoring.hooks import Hook, is_users, put_back, skipping, users_hooks
from truestep.scoring.watched_pass import WatchedPass
from truestep.scoring.watchers import Watchers


class OwnLoss(NamedTuple):
    """A loss that the model computes from `labels` with code other than transformers' cross-entropy."""

    source: str
    differs: bool
    """Whether its value differed from the cross-entropy on the sequence that was tried."""


@dataclass(frozen=True)
class Effects:
    alterations: Alterations
    acting: list[Hook] = field(default_factory=list)
    by_row: list[Hook] = field(default_factory=list)
    """The acting hooks that were not shown to treat each token by itself."""
    watchers: Watchers = field(default_factory=Watchers)
    untried: list[Hook] = field(default_factory=list)
    """The watchers that raised, as one does that needs gradients."""
    logits_touched_by: str | None = None
    own_loss: OwnLoss | None = None

    @property
    def changes_scores(self) -> bool:
        """Whether the model's config and weights do not say all about its output."""
        return bool(self.acting or self.watchers.caught or self.alterations.layers)

    def are_current(self) -> bool:
        return not self.watchers.need_another_trial and self.alterations.are_current()

    def are_like(self, other: "Effects") -> bool:
        """Tell whether what a probe found for one holds for the other."""
        return self._findings == other._findings

    @property
    def _findings(self) -> tuple[object, ...]:
        return self.alterations.structure, self.acting, self.by_row, self.logits_touched_by, self.own_loss

    @contextmanager
    def restored(self, model: nn.Module) -> Iterator[None]:
        """Run the model with the hooks and the `forward`s that it had when these effects were seen."""
        added = set(users_hooks(model)).difference(self.alterations.hooks)
        with skipping(added), put_back(self.acting), self.alterations.with_its_forwards():
            yield


def effects_of(model: PreTrainedModel, precision: Precision, earlier: Effects | None = None) -> Effects:
    """Look at the model as it is now. One without alterations, or with the `earlier` ones, is not run."""
    found, known = Alterations(model), earlier.watchers if earlier else Watchers()
    if earlier and found.are_like(earlier.alterations) and not known.need_another_trial:
        return replace(earlier, alterations=found)
    inner, config = Signature(model).model, model.config.get_text_config()
    has_own_term = getattr(config, "z_loss_coefficient", 0) or is_users(getattr(inner, "loss_function", len))
    if not (found.hooks or found.has_unknown_layers or has_own_term):
        return Effects(found)

    with AsIfTrained(model).applied() if found.has_unknown_layers else nullcontext():
        passes = [WatchedPass(model, found, precision, training=training) for training in (True, False)]
    acting = [hook for hook in found.hooks if any(hook in it.acting for it in passes)]
    by_row = [hook for hook in acting if any(hook in it.by_row for it in passes)]
    untried = [hook for hook in found.hooks if hook not in acting and any(hook in it.raising for it in passes)]
    watching = [hook for hook in found.hooks if hook not in acting]
    caught, in_lockstep = (it.intersection(watching) for it in (known.caught, known.caught_in_lockstep))
    watchers = Watchers(watching, needs_all_ranks(model), caught, in_lockstep)

    # The fast path bypasses all that comes after the head's input, so it matters whose code is in or around the head.
    head = head_of(model)
    in_head = {None, *(head.modules() if head is not None else ())}
    around = {None, model, *(it for it in model.modules() if head in it.modules())} - {head}
    code = [(it.module, str(it)) for it in acting] + [(it, f"the code of {name}") for it, name in found.layers.items()]
    outer = next((name for module, name in code if module in around), None)
    touched_by = next((str(it) for it in acting if it.module in in_head | around), None)
    if any(it.has_head_by_row for it in passes):
        touched_by = touched_by or "the code of its head"
    if any(it.touches_logits for it in passes):
        touched_by = touched_by or outer

    own = [it for it in passes if it.adds_to_loss or ((outer or has_own_term) and it.has_unknown_loss)]
    source = outer or ("its adapter" if found.has_unknown_layers else f"the code of {type(inner).__name__}")
    own_loss = OwnLoss(source, any(it.loss_differs for it in own)) if own else None
    return Effects(found, acting, by_row, watchers, untried, touched_by, own_loss)
