"""Measuring which shortcuts leave a model's output as it is: before step 1, and again when the model is changed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, first_few
from truestep.models.modes import DropoutSwitch, attending_by, in_mode, is_flash, on_trial, without_functional_dropout
from truestep.models.parts import Signature, head_of, is_classifier
from truestep.models.precision import Precision
from truestep.scoring import limits
from truestep.scoring.as_if_trained import AsIfTrained
from truestep.scoring.attention import kernel_for_trees
from truestep.scoring.effects import Effects, effects_of
from truestep.scoring.fusing import FusedLayers, find_fused_layers
from truestep.scoring.head import VocabularyHead
from truestep.scoring.hooks import skipping
from truestep.scoring.kernel_check import FLEX, VARLEN
from truestep.scoring.layouts import Layout, Packing, has_pattern, lay_out
from truestep.scoring.mixers.switching import Mixing, mixings_for
from truestep.scoring.planner import Planner
from truestep.scoring.recognising import norms_before_products
from truestep.scoring.scorer import Scorer, head_input
from truestep.scoring.scores import LogitTransform
from truestep.scoring.trial import Ids, NotCausal, Trial

log = logging.getLogger(__name__)

Rows = Callable[[], Sequence[Ids]]
"""Fetches a few real sequences."""
_ENDS_OF_A_ROW = 64  # tokens from each


def probe(
    model: PreTrainedModel,
    precision: Precision,
    requested: str,
    role: str = "model",
    *,
    effects: Effects | None = None,
    rows: Rows = list,
    may_share: bool = True,
) -> Scorer:
    """Build a scorer on the fastest layout that suits the model, or on the requested one. The model is not changed.

    The layout is chosen without autocast, as faults show more sharply at the weights' own precision. Then the model
    runs once in the run's precision, with its attention kernel and its fused layers.
    """
    device, config, name = precision.device, model.config.get_text_config(), type(model).__name__
    own, effects = config._attn_implementation or "eager", effects or effects_of(model, precision)
    with skipping(effects.untried):
        with torch.no_grad(), on_trial(model), norms_before_products(model) as norms:
            head = _measure_head(model, device, effects)
        fused = find_fused_layers(model, norms)  # outside a trial, which would hide dropout
        with torch.no_grad(), on_trial(model):
            trial = Trial(model, head.module, Precision(device))
            layouts = [it for it in _fastest_first(model, own) if requested in ("auto", it[0])]
            layouts = [it for it in layouts if may_share or it[0] != "tree" or requested == "tree"]
            planner, failures = _choose_layout(trial, layouts, own, effects, rows, is_asked=requested != "auto")
            if requested != "auto" and failures:
                reason = next(iter(failures.values()))
                raise InputError(f"layout={requested!r} does not suit {name}: {reason}. Use layout='auto'.")
            planner = _with_limits(planner, trial, precision, own)

            with attending_by(model, lambda it: own if is_flash(own) else it):
                if is_flash(own):
                    _check_flash(model, head.module, precision, planner)
                if failure := trial.failure_of_fusing(planner, precision, fused):
                    log.warning(f"{name} runs without fused layers, which is slower: with them, {failure}.")
                    fused = FusedLayers()

    kernels = " and ".join(sorted(trial.kernels_used)) or own
    log.info(f"Layout of the {role}: {_describe(planner, failures)}. Attention: {kernels}.")
    if own == FLEX and planner.attention != own:
        log.warning(f"A tree cannot use attn_implementation={own!r} on {device.type}; layout='packed' would.")
    if planner.attention in (VARLEN, FLEX) and (rates := DropoutSwitch(model).of_attention()):
        log.info(f"While attention dropout ({rates[0]}) is on, the slower SDPA over tiles runs in place of {kernels}.")
    if isinstance(head.module, nn.Identity):
        cause = f", with {effects.logits_touched_by}," if effects.logits_touched_by else ""
        log.warning(
            f"{name}{cause} makes its logits in a way that cannot be done in chunks, so they take their full memory."
        )
    return Scorer(model, head, planner, precision, fused, effects)


def _with_limits(planner: Planner, trial: Trial, precision: Precision, own: str) -> Planner:
    model, config = trial.model, trial.model.config.get_text_config()
    is_ours = has_pattern(planner.layout, planner.packing)
    return replace(
        planner,
        row_limit=limits.row_limit(config, planner.layout, trial.windows_handled),
        rope_limit=limits.rope_limit(config),
        attention=kernel_for_trees(own, precision.device, getattr(model, "_supports_sdpa", True)) if is_ours else own,
        is_half=(precision.autocast_dtype or model.dtype).itemsize < 4,
    )


def _describe(planner: Planner, failures: dict[str, str]) -> str:
    remarks = [f"not {layout}, as {reason}" for layout, reason in failures.items()]
    if planner.mixing:
        remarks.append(f"convolutions and scans run along its {planner.mixing}")
    if planner.row_limit:
        remarks.append(f"examples of over {planner.row_limit:,} tokens are padded")
    if planner.rope_limit:
        remarks.append(f"sequences of {planner.rope_limit:,} tokens or more run alone, as they change the model's RoPE")
    return f"{planner.layout} ({'; '.join(remarks)})" if remarks else planner.layout


def _choose_layout(
    trial: Trial, layouts: list[tuple[Layout, Packing]], own: str, effects: Effects, rows: Rows, *, is_asked: bool
) -> tuple[Planner, dict[str, str]]:
    """Find the first layout that passes, and why each one before it does not. No kernel here needs compiling."""
    alterations, alone = effects.alterations, Planner("alone")
    if effects.by_row and not is_asked:
        hooks = first_few(list(map(str, effects.by_row)), ", ", shown=2)
        return alone, {"with others": f"a token's place or its row may matter to {hooks}"}

    trials = [trial]
    if alterations.has_unknown_layers or effects.acting:
        trials.append(_further_trial(trial, rows, training=True))
        if trials[-1].is_random():
            if not is_asked:
                return alone, {"with others": "its layers draw random numbers in training mode, besides dropout"}
            log.warning("The model's layers draw random numbers in training mode, so it was probed in eval mode only.")
            trials[-1] = _further_trial(trial, rows, training=False)

    mixings = mixings_for(trial.model, trial.precision.device)
    # In training mode, a mixer may hand all its work to one kernel.
    if any(mixings) and len(trials) == 1 and any(has_pattern(*it) for it in layouts):
        trials.append(_further_trial(trial, list, training=True))
        trials = trials[:1] if trials[-1].is_random() else trials

    failures: dict[str, str] = {}
    for layout, packing in layouts:
        if has_pattern(layout, packing) and failures:
            continue
        planner = Planner(layout, attention="eager" if own == "eager" else "sdpa", packing=packing)
        try:
            if not (failure := limits.failure_of_alora(alterations.invocations, layout)):
                planner, failure = _with_mixing(planner, trials, mixings)
        except NotCausal as error:
            if not (alterations.layers or effects.acting):
                raise
            log.warning(f"{error} It has layers or hooks of your own, so it is trained as it is.")
            return alone, {"with others": "its tokens see those that follow them"}
        if not failure:
            planner = replace(planner, reads_every_token=bool(alterations.invocations))
            return planner, {it: reason for it, reason in failures.items() if it != layout}
        failures[layout] = failure
    return alone, failures


def _with_mixing(planner: Planner, trials: list[Trial], mixings: list[Mixing | None]) -> tuple[Planner, str | None]:
    """Find the first way for the mixers to follow the layout with which it passes, or else why the last one fails."""
    failure = None
    for mixing in mixings if has_pattern(planner.layout, planner.packing) else [None]:
        planner = replace(planner, mixing=mixing)
        if not (failure := next(filter(None, (it.failure(planner) for it in trials)), None)):
            break
    return planner, failure


def _further_trial(trial: Trial, rows: Rows, *, training: bool) -> Trial:
    """Prepare a trial for unknown code: on real rows too, and with adapters that do something."""
    model, noise, end = trial.model, AsIfTrained(trial.model), _ENDS_OF_A_ROW

    @contextmanager
    def state() -> Iterator[None]:
        with noise.applied(), in_mode(model, training=training), without_functional_dropout():
            model.get_input_embeddings().eval()  # NEFTune's noise is no fault of a layout
            yield

    limit = limits.within_all(model.config.get_text_config(), most=8 * end)
    real = [it if len(it) <= 2 * end else np.concatenate([it[:end], it[-end:]]) for it in rows()]
    real = [it for it, total in zip(real, np.cumsum(list(map(len, real))), strict=True) if total <= limit]
    return Trial(model, trial.head, trial.precision, real, state)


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


def _measure_head(model: PreTrainedModel, device: torch.device, effects: Effects) -> VocabularyHead:
    """Put known values in place of the head's output, and see which logits the model makes of them."""
    module = head_of(model)
    inputs = lay_out([np.array([1], dtype=np.int32)], "alone", device).model_inputs
    if module is not None and is_classifier(model):  # `classifiers.py` has measured it: a vocabulary of one
        head_input(model, module, inputs)
        return VocabularyHead(module, LogitTransform(), 1)
    tiny, huge = 2.0**-16, 2.0**40
    given: list[Tensor] = []

    def substitute(_: nn.Module, __: object, output: Tensor) -> Tensor:
        given.append(torch.linspace(-64, 64, output.shape[-1], device=output.device))
        given[-1][:2] = torch.tensor([tiny, huge])
        return given[-1].clone().expand_as(output) if output.ndim == 3 else output

    with (module or nn.Identity()).register_forward_hook(substitute):
        logits = head_input(model, nn.Identity(), inputs)[0][0].float()
    # aLoRA tells an adapted head where it applies only within the model's own pass.
    is_touched = effects.logits_touched_by or (effects.alterations.invocations and hasattr(module, "lora_A"))
    if module is not None and len(given) == 1 and given[0].shape == logits.shape and not is_touched:
        scale, ceiling = logits[0].item() / tiny, logits[1].item()
        transform = LogitTransform(scale, cap=ceiling if 0 < ceiling < scale * huge / 2 else None)
        if torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-6):
            return VocabularyHead(module, transform, len(logits), adds_in_place=True)
    return VocabularyHead.of_logits(len(logits))
