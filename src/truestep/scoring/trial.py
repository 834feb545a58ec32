"""Compares a layout, or the fused layers, with the plain computation on a few short sequences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, one_line
from truestep.models.kinds import PASS_A_DECODER
from truestep.models.modes import overriding
from truestep.models.precision import Precision, is_coarse, split_tolerance
from truestep.parallel.placing import between_steps
from truestep.scoring.fusing import FusedLayers, using_fused_layers
from truestep.scoring.layouts import has_pattern, lay_out
from truestep.scoring.mixers.switching import following_trees
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import head_input
from truestep.scoring.tree import sort_key

Ids = NDArray[np.int32]

# Indices into ten tokens in the tree's order: a stranger, and a prompt with two answers. The altered set changes the
# stranger and the first answer, which come before the second answer in every layout. It keeps the tokens at which they
# fork, so both sets have one shape, in which the second answer has the same place and is rounded in the same way.
_PROMPT, _SIBLING = [9, 7, 3], [9, 4, 6, 2, 8]
_SAMPLE = [[0, 5, 8, 1], [*_PROMPT, 0, 8, 1], [*_PROMPT, *_SIBLING]]
_ALTERED = [[0, 9, 3, 7], [*_PROMPT, 0, 2, 9], [*_PROMPT, *_SIBLING]]
_BEFORE_THE_CHANGE = len(_PROMPT) + 1


class NotCausal(InputError):
    pass


class Trial:
    """Tries layouts and fused layers on a model. It compares the head's input, as log-probs would hide small errors."""

    def __init__(
        self,
        model: PreTrainedModel,
        head: nn.Module,
        precision: Precision,
        rows: Sequence[Ids] = (),
        state: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        """Make the plain passes. `rows` are real sequences to compare too; `state` prepares the model for a pass."""
        self.model, self.head, self.precision, self._state = model, head, precision, state
        self.windows_handled: set[int | None] = set()
        self.kernels_used: set[str] = set()
        """These two are of the last pass, and empty if the model's own attention ran."""

        size = model.config.get_text_config().vocab_size
        tokens = np.linspace(size // 8, size // 2, num=10, dtype=np.int32)
        tokens = np.array(sorted(tokens, key=sort_key))
        self._sample, self._altered = ([tokens[indices] for indices in sample] for sample in (_SAMPLE, _ALTERED))
        self._rows, self._plain, self._plain_rows = list(rows), self._alone(self._sample), self._alone(rows)

        # The same shapes give the same rounding, except where other tokens decide how an expert's batch is made up.
        has_experts = any("expert" in name or "moe" in name for name, _ in model.named_modules())
        self._rounds_apart = has_experts and is_coarse(model, precision)
        # Where more than attention may mix tokens, a leak can be too small for the states to show, and still be
        # most of the gradient of the layer that leaks.
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        is_hybrid = any("linear" in it for it in kinds) or any(isinstance(it, nn.Conv1d) for it in model.modules())
        self._needs_gradient = self._rounds_apart or is_hybrid or state is not None

    def is_random(self) -> bool:
        return gap_between(self._alone(self._sample[-1:])[0], self._plain[-1]) > 1e-5

    def failure(self, planner: Planner) -> str | None:
        """Say why the planner's layout does not suit the model, or return None if it does."""
        try:
            states, altered = (self._states(it, planner, self.precision) for it in (self._sample, self._altered))
            rows = self._states(self._rows, planner, self.precision) if self._rows else []
        except Exception as error:  # a family that does not expect these inputs can fail in any way
            return reason_of(error)
        if has_pattern(planner.layout, planner.packing) and not (self.windows_handled or planner.mixing):
            return "it does not use transformers' attention interface"
        tolerance, needs_gradient = 2e-2 if self._rounds_apart else 1e-5, self._needs_gradient or planner.mixing
        if gap_between(altered[-1], states[-1]) > tolerance or (needs_gradient and self._has_gradient_across(planner)):
            return "sequences would see each other"
        # The sequences are kept apart, so only its own answer can have changed this prompt.
        if gap_between(altered[1][:_BEFORE_THE_CHANGE], states[1][:_BEFORE_THE_CHANGE]) > 10 * tolerance:
            name = type(self.model).__name__
            raise NotCausal(f"{name} is not causal: its tokens see those that follow them. {PASS_A_DECODER}")
        for found, expected in ((states, self._plain), (rows, self._plain_rows)):
            gap = gap_between(torch.cat(found), torch.cat(expected)) if found else 0
            if gap > split_tolerance(self.model, self.precision):
                return f"its output would be off by {gap:.1e}"
        return None

    def failure_of_fusing(self, planner: Planner, precision: Precision, fused: FusedLayers) -> str | None:
        """Say why the fused layers do not suit the model in this precision, or return None if they do."""

        def gap_with(fused: FusedLayers) -> float:
            passes = [[it] for it in self._sample] if planner.layout == "alone" else [self._sample]
            with using_fused_layers(fused):
                states = [it for some in passes for it in self._states(some, planner, precision)]
            return gap_between(torch.cat(states), torch.cat(self._plain))

        try:
            gap = gap_with(fused)
            # Some models round more than others, and the fused layers answer only for what they add to that.
            is_close = gap <= split_tolerance(self.model, precision) or gap <= 2 * gap_with(FusedLayers())
        except Exception as error:  # as where a layer needs its input in the type that its norm gave
            return reason_of(error)
        return None if is_close else f"its output would be off by {gap:.1e}"

    def _alone(self, sequences: Sequence[Ids]) -> list[Tensor]:
        return [self._states([it], Planner("alone"), self.precision)[0] for it in sequences]

    def _states(self, sequences: list[Ids], planner: Planner, precision: Precision) -> list[Tensor]:
        with self._pass(sequences, planner, precision) as (states, places):
            return [states[it] for it in places]

    @contextmanager
    def _pass(
        self, sequences: list[Ids], planner: Planner, precision: Precision
    ) -> Iterator[tuple[Tensor, list[NDArray[np.int64]]]]:
        laid_out = lay_out(sequences, planner.layout, precision.device, planner.attention, planner.packing)
        pattern = laid_out.pattern
        self.windows_handled = pattern.windows_used if pattern else set()
        self.kernels_used = pattern.kernels_used if pattern else set()
        switched = following_trees(self.model, planner.mixing) if pattern else nullcontext()
        with (self._state or nullcontext)(), switched:
            with precision.autocast():
                states = head_input(self.model, self.head, laid_out.model_inputs)[0]
            yield states.float().cpu(), laid_out.places

    def _has_gradient_across(self, planner: Planner) -> bool:
        """Tell whether the last sequence has a gradient in the others' embeddings. Rounding leaves a 0 at 0."""
        embedded: list[Tensor] = []

        def take(_: nn.Module, __: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with between_steps(self.model):  # so that no weight gets a gradient
            frozen = [(weight, "requires_grad", False) for weight in self.model.parameters()]
        try:
            with (
                overriding(frozen),
                between_steps(self.model),
                torch.enable_grad(),
                self.model.get_input_embeddings().register_forward_hook(take),
                self._pass(self._sample, planner, self.precision) as (states, (*others, own)),
            ):
                (states[own] * torch.randn(states[own].shape)).sum().backward()
            gradient = cast(Tensor, embedded[-1].grad).flatten(0, 1).cpu()
            return bool(gradient[np.setdiff1d(np.concatenate(others), own).tolist()].nan_to_num().any())
        except Exception:  # a kernel without a backward pass, in a model that is only evaluated
            return planner.mixing == "branches"  # which an unknown scan would cross, unlike the rows of paths


def reason_of(error: Exception) -> str:
    return one_line(error)[:200] if isinstance(error, NotImplementedError) else f"it raises {error!r:.200}"


def gap_between(states: Tensor, expected: Tensor) -> float:
    """Return the mean relative error of a token. NaN counts only where the plain computation has none."""
    is_known = expected.isfinite()
    errors = (states - expected).where(is_known, 0).norm(dim=-1) / (expected.where(is_known, 0).norm(dim=-1) + 1e-30)
    return errors.mean().nan_to_num(torch.inf).item()
