"""Runs a model on a few short sequences in some fast way, and compares that with the plain computation."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, one_line
from truestep.models.precision import Precision, is_coarse, split_tolerance
from truestep.scoring.fusing import FusedLayers, using_fused_layers
from truestep.scoring.layouts import has_pattern, lay_out
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import attention_for, head_input
from truestep.scoring.tree import sort_key

# Indices into ten tokens in the tree's order: a stranger, and a prompt with two answers. The altered set changes the
# stranger and the first answer, which come before the second answer in every layout. It keeps the tokens at which they
# fork, so both sets have one shape, in which the second answer has the same place and is rounded in the same way.
_PROMPT, _SIBLING = [9, 7, 3], [9, 4, 6, 2, 8]
_SAMPLE = [[0, 5, 8, 1], [*_PROMPT, 0, 8, 1], [*_PROMPT, *_SIBLING]]
_ALTERED = [[0, 9, 3, 7], [*_PROMPT, 0, 2, 9], [*_PROMPT, *_SIBLING]]
_BEFORE_THE_CHANGE = len(_PROMPT) + 1


class Trial:
    """Tries layouts and fused layers on a model. It compares the head's input, as log-probs would hide small errors."""

    def __init__(self, model: PreTrainedModel, head: nn.Module, precision: Precision) -> None:
        self.model, self._head, self._precision = model, head, precision
        self.windows_handled: set[int | None] = set()
        self.kernels_used: set[str] = set()
        """These two are of the last pass, and empty if the model's own attention ran."""

        size = model.config.get_text_config().vocab_size
        tokens = np.linspace(size // 8, size // 2, num=10, dtype=np.int32)
        tokens = np.array(sorted(tokens, key=sort_key))
        self._sample, self._altered = ([tokens[indices] for indices in sample] for sample in (_SAMPLE, _ALTERED))
        self._plain = torch.cat([self._states([it], Planner("alone"), precision)[0] for it in self._sample])

        # The same shapes give the same rounding, except where other tokens decide how an expert's batch is made up.
        has_experts = any("expert" in name for name, _ in model.named_modules())
        self._sibling_tolerance = 2e-2 if is_coarse(model, precision) and has_experts else 1e-5

    def failure(self, planner: Planner) -> str | None:
        """Say why the planner's layout does not suit the model, or return None if it does."""
        try:
            states, altered = (self._states(it, planner, self._precision) for it in (self._sample, self._altered))
        except Exception as error:  # a family that does not expect these inputs can fail in any way
            return _reason(error)
        if has_pattern(planner.layout, planner.packing) and not self.windows_handled:
            return "it does not use transformers' attention interface"
        if _gap(altered[-1], states[-1]) > self._sibling_tolerance:
            return "sequences would see each other"
        # The sequences are kept apart, so only its own answer can have changed this prompt.
        if _gap(altered[1][:_BEFORE_THE_CHANGE], states[1][:_BEFORE_THE_CHANGE]) > 10 * self._sibling_tolerance:
            raise InputError(f"{type(self.model).__name__} is not causal: its tokens see those that follow them.")
        if (gap := _gap(torch.cat(states), self._plain)) > split_tolerance(self.model, self._precision):
            return f"its output would be off by {gap:.1e}"
        return None

    def failure_of_fusing(self, planner: Planner, precision: Precision, fused: FusedLayers) -> str | None:
        """Say why the fused layers do not suit the model in this precision, or return None if they do."""

        def gap_with(fused: FusedLayers) -> float:
            passes = [[it] for it in self._sample] if planner.layout == "alone" else [self._sample]
            with using_fused_layers(fused):
                states = [it for some in passes for it in self._states(some, planner, precision)]
            return _gap(torch.cat(states), self._plain)

        try:
            gap = gap_with(fused)
            # Some models round more than others, and the fused layers answer only for what they add to that.
            is_close = gap <= split_tolerance(self.model, precision) or gap <= 2 * gap_with(FusedLayers())
        except Exception as error:  # as where a layer needs its input in the type that its norm gave
            return _reason(error)
        return None if is_close else f"its output would be off by {gap:.1e}"

    def _states(self, sequences: list[NDArray[np.int32]], planner: Planner, precision: Precision) -> list[Tensor]:
        laid_out = lay_out(sequences, planner.layout, precision.device, planner.attention, planner.packing)
        pattern = laid_out.pattern
        self.windows_handled = pattern.windows_used if pattern else set()
        self.kernels_used = pattern.kernels_used if pattern else set()
        with attention_for(self.model, planner.layout, planner.packing), precision.autocast():
            states = head_input(self.model, self._head, laid_out.model_inputs)[0].float().cpu()
        return [states[places] for places in laid_out.places]


def _reason(error: Exception) -> str:
    return one_line(error)[:200] if isinstance(error, NotImplementedError) else f"it raises {error!r:.200}"


def _gap(states: Tensor, expected: Tensor) -> float:
    """Return the mean relative error of a token. NaN counts only where the plain computation has none."""
    is_known = expected.isfinite()
    errors = (states - expected).where(is_known, 0).norm(dim=-1) / (expected.where(is_known, 0).norm(dim=-1) + 1e-30)
    return errors.mean().nan_to_num(torch.inf).item()
