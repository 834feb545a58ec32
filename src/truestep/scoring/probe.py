"""Measuring, before step 1, which shortcuts leave a model's output as it is."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, one_line
from truestep.models.modes import DropoutSwitch, attending_by, is_flash, on_trial
from truestep.models.parts import Signature
from truestep.models.precision import Precision, is_coarse, split_tolerance
from truestep.scoring import limits
from truestep.scoring.attention import kernel_for_trees
from truestep.scoring.fusing import FusedLayers, find_fused_layers, using_fused_layers
from truestep.scoring.head import VocabularyHead
from truestep.scoring.kernel_check import FLEX, VARLEN
from truestep.scoring.layouts import Layout, Packing, has_pattern, lay_out
from truestep.scoring.planner import Planner
from truestep.scoring.recognising import norms_before_products
from truestep.scoring.scorer import Scorer, attention_for, head_input
from truestep.scoring.scores import LogitTransform
from truestep.scoring.tree import sort_key

log = logging.getLogger(__name__)
# Indices into ten tokens in the tree's order: a stranger, and a prompt with two answers. The altered set changes the
# stranger and the first answer, which come before the second answer in every layout. It keeps the tokens at which they
# fork, so both sets have one shape, in which the second answer has the same place and is rounded in the same way.
_PROMPT, _SIBLING = [9, 7, 3], [9, 4, 6, 2, 8]
_SAMPLE = [[0, 5, 8, 1], [*_PROMPT, 0, 8, 1], [*_PROMPT, *_SIBLING]]
_ALTERED = [[0, 9, 3, 7], [*_PROMPT, 0, 2, 9], [*_PROMPT, *_SIBLING]]
_BEFORE_THE_CHANGE = len(_PROMPT) + 1


def probe(model: PreTrainedModel, precision: Precision, requested: str, role: str = "model") -> Scorer:
    """Build a scorer on the fastest layout that suits the model, or on the requested one. The model is not changed.

    The layout is chosen without autocast, as faults show more sharply at the weights' own precision. Then the model
    runs once as it will in training: in the run's precision, with its attention kernel and its fused layers.
    """
    device, config, name = precision.device, model.config.get_text_config(), type(model).__name__
    own = config._attn_implementation or "eager"
    with torch.no_grad(), on_trial(model), norms_before_products(model) as norms:
        head = _measure_head(model, device)
    fused = find_fused_layers(model, norms)  # outside a trial, which would hide dropout
    with torch.no_grad(), on_trial(model):
        trial = Trial(model, head.module, Precision(device))
        planner, failures = _choose_layout(trial, requested, own)
        if requested != "auto" and failures:
            raise InputError(f"layout={requested!r} does not suit {name}: {failures[requested]}. Use layout='auto'.")
        row_limit = limits.row_limit(config, planner.layout, trial.windows_handled)
        is_ours = has_pattern(planner.layout, planner.packing)
        attention = kernel_for_trees(own, device, getattr(model, "_supports_sdpa", True)) if is_ours else own
        is_half = (precision.autocast_dtype or model.dtype).itemsize < 4
        planner = Planner(planner.layout, row_limit, limits.rope_limit(config), attention, planner.packing, is_half)

        with attending_by(model, lambda it: own if is_flash(own) else it):
            if is_flash(own):
                _check_flash(model, head.module, precision, planner)
            if failure := trial.failure_of_fusing(planner, precision, fused):
                log.warning(f"{name} runs without fused layers, which is slower: with them, {failure}.")
                fused = FusedLayers()

    kernels = " and ".join(sorted(trial.kernels_used)) or own
    log.info(f"Layout of the {role}: {_describe(planner, failures)}. Attention: {kernels}.")
    if own == FLEX and attention != own:
        log.warning(f"A tree cannot use attn_implementation={own!r} on {device.type}; layout='packed' would.")
    if attention in (VARLEN, FLEX) and (rates := DropoutSwitch(model).of_attention()):
        log.info(f"While attention dropout ({rates[0]}) is on, the slower SDPA over tiles runs in place of {kernels}.")
    if isinstance(head.module, nn.Identity):
        log.warning(f"{name} makes its logits in a way that cannot be done in chunks, so they take their full memory.")
    return Scorer(model, head, planner, precision, fused)


def _describe(planner: Planner, failures: dict[str, str]) -> str:
    remarks = [f"not {layout}, as {reason}" for layout, reason in failures.items()]
    if planner.row_limit:
        remarks.append(f"examples of over {planner.row_limit:,} tokens are padded")
    if planner.rope_limit:
        remarks.append(f"sequences of {planner.rope_limit:,} tokens or more run alone, as they change the model's RoPE")
    return f"{planner.layout} ({'; '.join(remarks)})" if remarks else planner.layout


def _choose_layout(trial: "Trial", requested: str, own: str) -> tuple[Planner, dict[str, str]]:
    """Find the first layout that passes, and why each one before it does not. No kernel here needs compiling."""
    failures: dict[str, str] = {}
    for layout, packing in _fastest_first(trial.model, own):
        if requested in ("auto", layout) and not (has_pattern(layout, packing) and failures):
            planner = Planner(layout, attention="eager" if own == "eager" else "sdpa", packing=packing)
            if not (failure := trial.failure(planner)):
                return planner, {it: reason for it, reason in failures.items() if it != layout}
            failures[layout] = failure
    return Planner("alone"), failures


def _fastest_first(model: PreTrainedModel, own: str) -> Iterator[tuple[Layout, Packing]]:
    yield "tree", "pattern"
    if not is_flash(own) and own != FLEX:  # the others would mask every pair of tokens in a packed row
        yield "packed", "pattern"
    yield "packed", "bounds" if Signature(model).takes_any_keyword else "positions"
    yield "padded", "positions"


def _check_flash(model: PreTrainedModel, head: nn.Module, precision: Precision, planner: Planner) -> None:
    """Try FlashAttention in a trial of its own, since it runs only in half precision."""
    asked = f"attn_implementation={planner.attention!r}"
    if precision.autocast_dtype is None and model.dtype == torch.float32:
        raise InputError(f"{asked} cannot run in fp32. Set bf16=True, or use 'sdpa'.")
    if failure := Trial(model, head, precision).failure(planner):
        raise InputError(f"{asked} fails in the {planner.layout} layout: {failure}. Use 'sdpa'.")


def _measure_head(model: PreTrainedModel, device: torch.device) -> VocabularyHead:
    """Put known values in place of the head's output, and see which logits the model makes of them."""
    module = model.get_output_embeddings()
    inputs = lay_out([np.array([1], dtype=np.int32)], "alone", device).model_inputs
    tiny, huge = 2.0**-16, 2.0**40
    given: list[Tensor] = []

    def substitute(_: nn.Module, __: object, output: Tensor) -> Tensor:
        given.append(torch.linspace(-64, 64, output.shape[-1], device=output.device))
        given[-1][:2] = torch.tensor([tiny, huge])
        return given[-1].clone().expand_as(output) if output.ndim == 3 else output

    with (module or nn.Identity()).register_forward_hook(substitute):
        logits = head_input(model, nn.Identity(), inputs)[0][0].float()
    if len(given) == 1 and given[0].shape == logits.shape:
        scale, ceiling = logits[0].item() / tiny, logits[1].item()
        transform = LogitTransform(scale, cap=ceiling if 0 < ceiling < scale * huge / 2 else None)
        if torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-6):
            return VocabularyHead(module, transform, len(logits), adds_in_place=True)
    return VocabularyHead.of_logits(len(logits))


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
