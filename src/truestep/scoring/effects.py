"""What a model's alterations do, seen in plain passes: which hooks act, and whether the logits or the loss are touched.

This goes by whether a tensor is replaced or written to, and not by its values. So it also shows a term whose weight is
0 for now, or one that applies only to a rare token.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from truestep.data.examples import IGNORED_LABEL
from truestep.models.modes import on_trial
from truestep.models.parts import Signature
from truestep.scoring.alterations import Alterations
from truestep.scoring.hooks import (
    Hook,
    Watchers,
    calling_through,
    is_library,
    is_users,
    put_back,
    skipping,
    users_hooks,
)


class OwnLoss(NamedTuple):
    """A loss that the model computes from `labels` with code other than transformers' cross-entropy."""

    source: str
    differs: bool
    """Whether its value differed from the cross-entropy on the sequence that was tried."""


@dataclass(frozen=True)
class Effects:
    alterations: Alterations
    acting: list[Hook] = field(default_factory=list)
    watchers: Watchers = field(default_factory=Watchers)
    untried: list[Hook] = field(default_factory=list)
    """The watchers that raised, as one does that needs gradients."""
    logits_touched_by: str | None = None
    own_loss: OwnLoss | None = None

    @property
    def changes_scores(self) -> bool:
        """Whether the model's config and weights do not say all about its output."""
        return bool(self.acting or self.watchers.caught or self.alterations.layers)

    def are_like(self, other: "Effects") -> bool:
        """Tell whether what a probe found for one holds for the other."""
        mine, theirs = (
            (it.alterations.structure, it.acting, it.logits_touched_by, it.own_loss) for it in (self, other)
        )
        return mine == theirs

    @contextmanager
    def restored(self, model: nn.Module) -> Iterator[None]:
        """Run the model with the hooks and the `forward`s that it had when these effects were seen."""
        added = set(users_hooks(model)).difference(self.alterations.hooks)
        with skipping(added), put_back(self.acting), self.alterations.with_its_forwards():
            yield


def effects_of(model: PreTrainedModel, device: torch.device, earlier: Effects | None = None) -> Effects:
    """Look at the model as it is now. One without alterations, or with the `earlier` ones, is not run."""
    found = Alterations(model)
    if earlier and (found.hooks, found.structure) == (earlier.alterations.hooks, earlier.alterations.structure):
        return replace(earlier, alterations=found)
    inner, config = Signature(model).model, model.config.get_text_config()
    has_own_term = getattr(config, "z_loss_coefficient", 0) or is_users(getattr(inner, "loss_function", len))
    if not (found.hooks or found.has_unknown_layers or has_own_term):
        return Effects(found)

    passes = [_Pass(model, found.hooks, device, training=training) for training in (True, False)]
    acting = [hook for hook in found.hooks if any(hook in it.acting for it in passes)]
    untried = [hook for hook in found.hooks if hook not in acting and any(hook in it.raising for it in passes)]
    watching = [hook for hook in found.hooks if hook not in acting]
    watchers = Watchers(watching, earlier.watchers.caught.intersection(watching) if earlier else set())

    head = model.get_output_embeddings()
    in_head = set(head.modules()) if head is not None else set()
    around = {None, model, *(it for it in model.modules() if head in it.modules())} - in_head
    code = [(it.module, str(it)) for it in acting] + [(it, f"the code of {name}") for it, name in found.layers.items()]
    of_head = next((name for module, name in code if module in in_head or module is None), None)
    outer = next((name for module, name in code if module in around), None)
    is_hooked = any(it.module in around for it in acting)
    touched_by = of_head or (outer if is_hooked or any(it.touches_logits for it in passes) else None)

    own = [it for it in passes if it.adds_to_loss or ((outer or has_own_term) and it.has_unknown_loss)]
    source = outer or ("its adapter" if found.has_unknown_layers else f"the code of {type(inner).__name__}")
    own_loss = OwnLoss(source, any(it.loss_differs for it in own)) if own else None
    return Effects(found, acting, watchers, untried, touched_by, own_loss)


class _Seen(NamedTuple):
    """A tensor, and how often it had been written to."""

    tensor: Tensor
    version: int

    @staticmethod
    def of(tensor: Tensor) -> "_Seen":
        return _Seen(tensor, tensor._version)

    def is_still(self, value: object) -> bool:
        return value is self.tensor and self.tensor._version == self.version


class _Pass:
    """Runs one short sequence with labels, and follows its logits and its loss from where transformers makes them."""

    def __init__(self, model: PreTrainedModel, hooks: list[Hook], device: torch.device, *, training: bool) -> None:
        self.acting: set[Hook] = set()
        self.raising: set[Hook] = set()
        self._logits: list[_Seen] = []
        self._losses: list[_Seen] = []
        config = model.config.get_text_config()
        ids = torch.linspace(config.vocab_size // 8, config.vocab_size // 2, 8, device=device).long()[None]
        labels = ids.index_fill(1, ids.new_tensor([0, 1, 2]), IGNORED_LABEL)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if getattr(config, "output_router_logits", False):  # that term has its own place in the objective
            inputs["output_router_logits"] = False
        self._labels, output = _Seen.of(labels.clone()), {}
        with torch.no_grad(), on_trial(model, training=training), self._watching(model, hooks):
            for more in ({"labels": self._labels.tensor}, {}):
                with suppress(Exception):  # it may take no labels; any other fault shows again in training
                    output = model(**inputs, **more, return_dict=True)
                    break

        logits, loss = (getattr(output, name, None) for name in ("logits", "loss"))
        is_usual = any(it.is_still(loss) for it in self._losses)
        self.touches_logits = not any(it.is_still(logits) for it in self._logits)
        self.has_unknown_loss = isinstance(loss, Tensor) and not is_usual
        self.adds_to_loss = self.has_unknown_loss and bool(self._losses)
        self.loss_differs = self.has_unknown_loss and not _is_cross_entropy(loss, logits, labels)

    @contextmanager
    def _watching(self, model: PreTrainedModel, hooks: list[Hook]) -> Iterator[None]:
        inner, head = Signature(model).model, model.get_output_embeddings()
        with calling_through(hooks, self._call), ExitStack() as stack:
            if head is not None:
                stack.enter_context(head.register_forward_hook(lambda *it: self._logits.append(_Seen.of(it[-1]))))
            if (usual := getattr(inner, "loss_function", None)) and not is_users(usual):
                stack.enter_context(_with_loss_function(inner, self._recording(usual)))
            for hook in (it for it in hooks if it.is_backward):
                stack.enter_context(self._trying_backward(hook))
            yield

    def _call(self, hook: Hook, *given: Any) -> Any:
        try:
            result, acts = hook.call(*given, by_value=True)
        except Exception:
            self.raising.add(hook)
            return None
        self.acting |= {hook} if acts else set()
        return result

    def _trying_backward(self, hook: Hook) -> Any:
        """Call a backward hook on made-up gradients, since under FSDP2 a rank cannot make a backward pass alone."""

        def call(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            sides = inputs, output if isinstance(output, tuple) else (output,)
            gradients = [tuple(map(_gradient_like, side)) for side in sides]
            self._call(hook, module, *gradients["pre" in hook.kind :])

        register = hook.module.register_forward_hook if hook.module else nn.modules.module.register_module_forward_hook
        return register(call)

    def _recording(self, usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def loss_function(logits: Tensor, labels: Tensor, *more: Any, **named: Any) -> Tensor:
            loss = usual(logits, labels, *more, **named)
            if is_library(sys._getframe(1).f_globals.get("__name__")):  # and so these are the family's own logits
                self._logits.append(_Seen.of(logits))
                self._losses += [_Seen.of(loss)] if self._labels.is_still(labels) else []
            return loss

        return loss_function


@contextmanager
def _with_loss_function(model: nn.Module, function: Callable[..., Tensor]) -> Iterator[None]:
    before = {name: it for name, it in vars(model).items() if name == "_loss_function"}
    vars(model)["_loss_function"] = function
    try:
        yield
    finally:
        del vars(model)["_loss_function"]
        vars(model).update(before)


def _gradient_like(value: object) -> Tensor | None:
    return torch.randn_like(value) if isinstance(value, Tensor) and value.is_floating_point() else None


def _is_cross_entropy(loss: Any, logits: Any, labels: Tensor) -> bool:
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or loss.numel() != 1:
        return False
    expected = functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:], ignore_index=IGNORED_LABEL)
    return torch.allclose(loss.float(), expected, rtol=1e-5 if loss.element_size() >= 4 else 1e-2)
