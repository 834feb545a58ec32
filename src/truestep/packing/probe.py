"""Measuring, before step 1, which shortcuts leave a model's output as it is."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.errors import InputError, one_line
from truestep.models.modes import attending_by, is_flash, on_trial
from truestep.models.precision import Precision, is_coarse, split_tolerance
from truestep.packing import limits
from truestep.packing.attention import kernel_for_trees
from truestep.packing.head import Head
from truestep.packing.layouts import Layout, lay_out
from truestep.packing.planner import Planner
from truestep.packing.scorer import Scorer, attention_for, head_input
from truestep.packing.scores import LogitTransform
from truestep.packing.stand_ins import find_stand_ins

log = logging.getLogger(__name__)

_FASTEST_FIRST: tuple[Layout, ...] = ("tree", "packed", "padded")

# Indices into a few arbitrary tokens: a prompt with two answers, and a sequence that shares nothing. The altered set
# changes only the first answer and the stranger, which the layouts put before the second answer.
_PROMPT, _SIBLING = [2, 7, 3], [6, 4, 9, 2, 8]
_SAMPLE = [[0, 5, 8, 1], [*_PROMPT, 4, 8, 1], [*_PROMPT, *_SIBLING]]
_ALTERED = [[1, 9, 3, 7], [*_PROMPT, 5, 0, 9], [*_PROMPT, *_SIBLING]]


def probe(model: Any, precision: Precision, requested: str, role: str = "model") -> Scorer:
    """A scorer on the fastest layout that suits the model, or on the requested one. It changes nothing in the model.

    It runs without autocast: what is measured does not depend on precision, and shows more sharply at the weights' own.
    """
    device, config = precision.device, model.config.get_text_config()
    own = config._attn_implementation or "eager"
    with torch.no_grad(), on_trial(model):
        head = _measure_head(model, device)
        trial = _Trial(model, head.module, Precision(device), kernel_for_trees(own, device))
        layout, failures = _choose_layout(trial, requested)
    if is_flash(own):
        _check_flash(model, head.module, precision, layout, own)

    name = type(model).__name__
    if requested != "auto" and failures:
        raise InputError(f"layout={requested!r} does not suit {name}: {failures[requested]}. Use layout='auto'.")
    row_limit = limits.row_limit(config, layout, trial.windows_handled)
    planner = Planner(layout, row_limit, limits.rope_limit(config), trial.kernel if layout == "tree" else own)
    log.info(f"Layout of the {role}: {_describe(planner, failures)}. Attention: {planner.attention}.")
    if planner.attention != own:
        log.warning(f"A tree cannot use attn_implementation={own!r} on {device.type}; layout='packed' would.")
    if isinstance(head.module, nn.Identity):
        log.warning(f"{name} makes its logits in a way that cannot be done in chunks, so they take their full memory.")
    return Scorer(model, head, planner, precision, find_stand_ins(model, head.module))


def _describe(planner: Planner, failures: dict[str, str]) -> str:
    remarks = [f"not {layout}, as {reason}" for layout, reason in failures.items()]
    if planner.row_limit:
        remarks.append(f"examples of over {planner.row_limit:,} tokens are padded")
    if planner.rope_limit:
        remarks.append(f"sequences of {planner.rope_limit:,} tokens or more run alone, as they change the model's RoPE")
    return f"{planner.layout} ({'; '.join(remarks)})" if remarks else planner.layout


def _choose_layout(trial: "_Trial", requested: str) -> tuple[Layout, dict[str, str]]:
    failures: dict[str, str] = {}
    for layout in _FASTEST_FIRST:
        if requested in ("auto", layout):
            if not (failure := trial.failure(layout)):
                return layout, failures
            failures[layout] = failure
    return "alone", failures


def _check_flash(model: Any, head: nn.Module, precision: Precision, layout: Layout, kernel: str) -> None:
    """FlashAttention runs only in half precision, so it has a trial of its own."""
    if precision.autocast_dtype is None and model.dtype == torch.float32:
        raise InputError(f"attn_implementation={kernel!r} cannot run in fp32. Set bf16=True, or use 'sdpa'.")
    with torch.no_grad(), on_trial(model), attending_by(model, lambda _: kernel):
        if failure := _Trial(model, head, precision, kernel).failure(layout):
            raise InputError(f"attn_implementation={kernel!r} fails in the {layout} layout: {failure}. Use 'sdpa'.")


def _measure_head(model: Any, device: torch.device) -> Head:
    """Put known values in place of the head's output, and see which logits the model makes of them."""
    module, inputs = (
        model.get_output_embeddings(),
        lay_out([np.array([1], dtype=np.int32)], "alone", device).model_inputs,
    )
    tiny, huge = 2.0**-16, 2.0**40
    given: list[Tensor] = []

    def substitute(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        given.append(torch.linspace(-64, 64, output.shape[-1], device=output.device))
        given[-1][:2] = torch.tensor([tiny, huge])
        return given[-1].clone().expand_as(output) if output.ndim == 3 else output

    with (module or nn.Identity()).register_forward_hook(substitute):
        logits = head_input(model, nn.Identity(), inputs)[0][0].float()
    if len(given) == 1 and given[0].shape == logits.shape:
        scale, ceiling = logits[0].item() / tiny, logits[1].item()
        transform = LogitTransform(scale, cap=ceiling if 0 < ceiling < scale * huge / 2 else None)
        if torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-6):
            return Head(module, transform, len(logits), adds_in_place=True)
    return Head(nn.Identity(), LogitTransform(), len(logits))


@dataclass
class _Trial:
    """Compares the head's input under a layout with the plain computation. Log-probs would hide small errors."""

    model: Any
    head: nn.Module
    precision: Precision
    kernel: str
    windows_handled: set[int | None] = field(default_factory=set)

    def __post_init__(self) -> None:
        vocabulary_size = self.model.config.get_text_config().vocab_size
        tokens = np.linspace(vocabulary_size // 8, vocabulary_size // 2, num=10, dtype=np.int32)
        self._sample, self._altered = ([tokens[indices] for indices in sample] for sample in (_SAMPLE, _ALTERED))
        self._plain = torch.cat([self._states([sequence], "alone")[0] for sequence in self._sample])

        self._tolerance = split_tolerance(self.model, self.precision)
        # The same shapes give the same rounding, except where other tokens decide how an expert's batch is made up.
        has_experts = any("expert" in name for name, _ in self.model.named_modules())
        self._sibling_tolerance = 2e-2 if is_coarse(self.model, self.precision) and has_experts else 1e-5

    def failure(self, layout: Layout) -> str | None:
        try:
            states, altered = self._states(self._sample, layout), self._states(self._altered, layout)
        except Exception as error:  # a family that does not expect these inputs can fail in any way
            return one_line(error)[:200] if isinstance(error, NotImplementedError) else f"it raises {error!r:.200}"
        if layout == "tree" and not self.windows_handled:
            return "it does not use transformers' attention interface"
        if _gap(altered[-1], states[-1]) > self._sibling_tolerance:
            return "sequences would see each other"
        # The sequences are kept apart, so only its own answer can have changed this prompt.
        if _gap(altered[1][: len(_PROMPT)], states[1][: len(_PROMPT)]) > 10 * self._sibling_tolerance:
            raise InputError(f"{type(self.model).__name__} is not causal: its tokens see those that follow them.")
        if (gap := _gap(torch.cat(states), self._plain)) > self._tolerance:
            return f"its output would be off by {gap:.1e}"
        return None

    def _states(self, sequences: list[NDArray[np.int32]], layout: Layout) -> list[Tensor]:
        laid_out = lay_out(sequences, layout, self.precision.device, self.kernel)
        with attention_for(self.model, layout), self.precision.autocast():
            states = head_input(self.model, self.head, laid_out.model_inputs)[0].float().cpu()
        if layout == "tree":
            self.windows_handled |= laid_out.model_inputs["tree_pattern"].windows_used
        return [states[places] for places in laid_out.places]


def _gap(states: Tensor, expected: Tensor) -> float:
    """The mean relative error of a token. NaN counts only where the plain computation has none."""
    is_known = expected.isfinite()
    errors = (states - expected).where(is_known, 0).norm(dim=-1) / (expected.where(is_known, 0).norm(dim=-1) + 1e-30)
    return errors.mean().nan_to_num(torch.inf).item()
