"""One plain pass, in which a user's hooks are tried, and the logits and the loss are followed to the model's output.

It goes by whether a tensor is replaced or written to, more than by its values. So it also shows a term whose weight is
0 for now, or one that applies only to a rare token.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from truestep.data.examples import IGNORED_LABEL
from truestep.models.modes import on_trial
from truestep.models.parts import Signature, head_of, is_classifier
from truestep.models.precision import Precision
from truestep.nested import map_tensors
from truestep.scoring.alterations import Alterations
from truestep.scoring.by_token import are_equal, goes_by_token
from truestep.scoring.hooks import Hook, calling_through, is_library, is_users

_LENGTH = 7


class _Seen(NamedTuple):
    """A tensor, and how often it had been written to."""

    tensor: Tensor
    version: int

    @staticmethod
    def of(tensor: Tensor) -> "_Seen":
        return _Seen(tensor, tensor._version)

    def is_still(self, value: object) -> bool:
        return value is self.tensor and self.tensor._version == self.version


class WatchedPass:
    """Runs one short sequence with labels. Its attributes say what was seen."""

    def __init__(self, model: PreTrainedModel, found: Alterations, precision: Precision, *, training: bool) -> None:
        self.acting: set[Hook] = set()
        self.by_row: set[Hook] = set()
        """The acting hooks that were not shown to treat each token by itself."""
        self.raising: set[Hook] = set()
        self.has_head_by_row = False
        self._own_layers = set(found.layers)
        self._logits: list[_Seen] = []
        self._losses: list[_Seen] = []

        config = model.config.get_text_config()
        ids = torch.linspace(config.vocab_size // 8, config.vocab_size // 2, _LENGTH).long()[None].to(precision.device)
        labels = ids.index_fill(1, ids.new_tensor([0, 1, 2]), IGNORED_LABEL)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if getattr(config, "output_router_logits", False):  # that term has its own place in the objective
            inputs["output_router_logits"] = False
        self._labels, loss, logits, has_failed = _Seen.of(labels.clone()), None, None, False
        with (
            torch.no_grad(),
            on_trial(model, training=training),
            precision.autocast(),
            self._watching(model, found.hooks),
        ):
            labelled = {} if is_classifier(model) else {"labels": self._labels.tensor}  # its loss is never trained
            try:
                loss, logits = _loss_and_logits(model(**inputs, **labelled, return_dict=True))
            except Exception:  # it may take no labels; any other fault shows again in the probe
                with suppress(Exception):
                    logits = _loss_and_logits(model(**inputs, return_dict=True))[1]
                    has_failed = "labels" in Signature(model).arguments  # its loss needs more than these inputs

        is_unknown = isinstance(loss, Tensor) and not any(it.is_still(loss) for it in self._losses)
        self.touches_logits = not any(it.is_still(logits) for it in self._logits)
        self.has_unknown_loss = is_unknown or has_failed
        self.adds_to_loss = is_unknown and bool(self._losses)
        self.loss_differs = is_unknown and not _is_cross_entropy(loss, logits, labels)

    @contextmanager
    def _watching(self, model: PreTrainedModel, hooks: list[Hook]) -> Iterator[None]:
        inner, head = Signature(model).model, head_of(model)
        with calling_through(hooks, self._call), ExitStack() as stack:
            if head is not None:
                stack.enter_context(head.register_forward_hook(self._see_head))
            if (usual := getattr(inner, "loss_function", None)) and not is_users(usual):
                stack.enter_context(_with_loss_function(inner, self._recording(usual)))
            for hook in (it for it in hooks if it.is_backward):
                stack.enter_context(self._trying_backward(hook))
            yield

    def _call(self, hook: Hook, *given: Any) -> Any:
        before = map_tensors(Tensor.clone, given)
        try:
            result, acts = hook.call(*given)
        except Exception:
            self.raising.add(hook)
            return None
        if acts or not are_equal(before, given):  # a write through `data` leaves no other trace
            self.acting.add(hook)
            outcomes = hook.outcome(before), hook.outcome(given, result)
            if hook.is_backward or not goes_by_token(partial(_outcome_of, hook), before, *outcomes, _LENGTH):
                self.by_row.add(hook)
        return result

    def _see_head(self, head: nn.Module, inputs: tuple[Any, ...], logits: Tensor) -> None:
        self._logits.append(_Seen.of(logits))
        if not self._own_layers.isdisjoint(head.modules()):
            self.has_head_by_row |= not goes_by_token(head.forward, inputs, torch.zeros_like(logits), logits, _LENGTH)

    def _trying_backward(self, hook: Hook) -> AbstractContextManager[object]:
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


def _outcome_of(hook: Hook, *given: Any) -> Any:
    return hook.outcome(given, hook.function(*given))


def _loss_and_logits(output: Any) -> tuple[Any, Any]:
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits")
    parts = list(output) if isinstance(output, tuple | list) else [output]
    first, second, *_ = *parts, None, None
    return (first, second) if isinstance(first, Tensor) and not first.ndim else (None, first)


def _gradient_like(value: object) -> Tensor | None:
    return torch.randn_like(value) if isinstance(value, Tensor) and value.is_floating_point() else None


def _is_cross_entropy(loss: Any, logits: Any, labels: Tensor) -> bool:
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or loss.numel() != 1:
        return False
    expected = functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:], ignore_index=IGNORED_LABEL)
    return torch.allclose(loss.float(), expected, rtol=1e-5 if loss.element_size() >= 4 else 1e-2)
