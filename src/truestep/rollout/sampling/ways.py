"""The ways of running the model while it samples, and the probe that finds the fastest one that suits it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.models.devices import sent_to
from truestep.models.modes import (
    DropoutSwitch,
    attending_by,
    configs_of,
    in_mode,
    is_flash,
    keeping_buffers,
    overriding,
    without_functional_dropout,
)
from truestep.models.out_of_memory import is_out_of_memory
from truestep.models.precision import Precision, is_coarse, split_tolerance
from truestep.randomness import isolated
from truestep.rollout.sampling.decoding import on_shared_keys
from truestep.rollout.sampling.drafts import Drafts
from truestep.rollout.sampling.fallback import by_generate, plain_logits, without_a_cache
from truestep.rollout.sampling.rules import Rules
from truestep.scoring import limits
from truestep.scoring.as_if_trained import AsIfTrained
from truestep.scoring.hooks import skipping
from truestep.scoring.layouts import has_pattern
from truestep.scoring.scorer import Scorer
from truestep.scoring.trial import gap_between, reason_of

Way = Literal["shared keys", "generate", "generate without padding", "no cache"]

RUN: dict[Way, Callable[[Scorer, Drafts], None]] = {
    "shared keys": on_shared_keys,
    "generate": by_generate,
    "generate without padding": by_generate,
    "no cache": without_a_cache,
}
"""The fastest first."""

# Indices into six tokens: a prompt twice, and one of another length that opens alike.
_PROMPTS = [[3, 0, 5, 1], [3, 0, 5, 1], [3, 0, 2, 4, 1, 5]]
_NEW_TOKENS = 4
_NUDGES = 3  # several, as a router's choice flips only now and then
_CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")


class Verdict(NamedTuple):
    way: Way
    failures: dict[Way, str]
    """Why each faster way was not taken."""
    in_training_mode: bool


@contextmanager
def ready_to_sample(scorer: Scorer, *, in_training_mode: bool) -> Iterator[None]:
    """Turn off gradients, dropout, NEFTune and activation checkpointing, and leave no trace in the random state."""
    model, effects = scorer.model, scorer.effects
    routed = [it for it in configs_of(model) if getattr(it, "output_router_logits", False)]
    with (
        overriding((it, "output_router_logits", False) for it in routed),  # or each pass would compute their loss
        torch.no_grad(),
        isolated(scorer.precision.device),
        in_mode(model, training=in_training_mode),
        skipping(effects.untried if effects else ()),
    ):
        if not in_training_mode:
            yield
            return
        model.get_input_embeddings().eval()
        flags = [(it, name, False) for it in model.modules() for name in _CHECKPOINTING if vars(it).get(name) is True]
        with overriding(flags), DropoutSwitch(model).off(), without_functional_dropout(), keeping_buffers(model):
            yield


def probe_sampling(scorer: Scorer, requested: str) -> Verdict:
    """Sample a few tokens in each way, until one gives the plain model's logits. `requested` is the `layout`."""
    effects = scorer.effects
    has_unknown_layers = bool(effects and effects.alterations.has_unknown_layers)
    with AsIfTrained(scorer.model).applied() if has_unknown_layers else nullcontext():
        # A user's code may act only in training mode. If it then draws random numbers, no key would decide a sample.
        in_training_mode = scorer.runs_users_code and not _is_random_in_training(scorer)
        failures: dict[Way, str] = {}
        with ready_to_sample(scorer, in_training_mode=in_training_mode):
            for way in list(RUN)[:-1]:
                if not (failure := _known_failure(scorer, way, requested) or _failure(scorer, way)):
                    return Verdict(way, failures, in_training_mode)
                failures[way] = failure
    return Verdict("no cache", failures, in_training_mode)


def _known_failure(scorer: Scorer, way: Way, requested: str) -> str | None:
    planner, effects = scorer.planner, scorer.effects
    if effects and effects.by_row:  # a short trial could miss the place at which it acts
        return f"a token's place or its row may matter to {effects.by_row[0]}"
    if way != "shared keys":
        return None
    if requested == "padded":
        return "layout='padded' is set"
    if planner.mixing:
        return "it has convolutions or scans"
    return None if has_pattern(planner.layout, planner.packing) else "it is not trained with the tree's attention"


def _failure(scorer: Scorer, way: Way) -> str | None:
    """Compare at the weights' own precision, where faults show sharply, and then in the run's."""
    prompts = _prompts(scorer)[: 2 if way == "generate without padding" else None]
    exact = replace(scorer, precision=Precision(scorer.precision.device))
    exact = replace(exact, planner=replace(scorer.planner, attention="sdpa"))  # which needs no compiling
    # FlashAttention cannot run in fp32.
    plain = attending_by(scorer.model, lambda own: "eager" if is_flash(own) or own == "flex_attention" else own)
    # A family's own cache may be a little off, as where it clamps a scan's steps only in whole passes. That is how
    # it will be served, and no reason for a whole pass for each token.
    is_as_served = way == "generate without padding" and not scorer.runs_users_code
    try:
        with plain:
            trial = _Trial(exact, way, prompts)
            gap = gap_between(trial.logits, trial.expected(exact))
            is_close = gap <= max(split_tolerance(scorer.model), 1e-2 * is_as_served) or trial.may_round_by(gap, exact)
        if is_close:
            if not scorer.precision.autocast_dtype:
                return None
            trial = _Trial(scorer, way, prompts)
            with attending_by(scorer.model, lambda _: "eager"):
                expected, rounded = trial.expected(exact), trial.expected(scorer)
            # Some models round more than others, and the way answers only for what it adds to that.
            gap = gap_between(trial.logits, expected)
            if gap <= max(split_tolerance(scorer.model, scorer.precision), 3 * gap_between(rounded, expected)):
                return None
            if trial.may_round_by(gap, scorer):
                return None
    except Exception as error:  # a family that does not expect these inputs can fail in any way
        if is_out_of_memory(error):
            raise
        return reason_of(error)
    return f"its logits would be off by {gap:.1e}"


def _is_random_in_training(scorer: Scorer) -> bool:
    tokens = sent_to(scorer.precision.device, _prompts(scorer)[-1], torch.long)
    with ready_to_sample(scorer, in_training_mode=True):
        return gap_between(*(plain_logits(scorer, tokens, 0).float() for _ in range(2))) > 1e-5


def _prompts(scorer: Scorer) -> list[NDArray[np.int32]]:
    size, config = scorer.head.vocabulary_size, scorer.model.config.get_text_config()
    tokens = np.linspace(size // 8, size // 2, num=6, dtype=np.int32)
    longest = max(1, min(limits.rope_limit(config) or 99, scorer.planner.row_limit or 99) - _NEW_TOKENS)
    return [tokens[it[:longest]] for it in _PROMPTS]


class _Trial(Drafts):
    """Samples in one way, and keeps the logits. It goes on where those are NaN: that is for real samples to report."""

    def __init__(self, scorer: Scorer, way: Way, prompts: list[NDArray[np.int32]]) -> None:
        # The last tokens of a vocabulary are often special, such as an image's.
        rules = Rules(
            max_new_tokens=_NEW_TOKENS, suppress_tokens=range((size := scorer.head.vocabulary_size) // 2, size)
        )
        super().__init__(rules, prompts, np.arange(len(prompts)), scorer.precision.device)
        self._seen: list[Tensor] = []
        RUN[way](scorer, self)
        self.logits = _centred(torch.stack(self._seen, dim=1).flatten(0, 1))

    def extend(self, logits: Tensor) -> Tensor:
        self._seen.append(logits.clone())
        return super().extend(logits.nan_to_num(0, 0, 0))

    def expected(self, scorer: Scorer) -> Tensor:
        pairs = zip(self.prompts, self.completions(), strict=True)
        sequences = [(sent_to(self.device, np.append(it, its.ids[:-1]), torch.long), len(it) - 1) for it, its in pairs]
        return _centred(torch.cat([plain_logits(scorer, *it) for it in sequences]))

    def may_round_by(self, gap: float, scorer: Scorer) -> bool:
        """Tell whether the plain model moves about as far when its embeddings change in bf16's last digit.

        That makes every later layer round anew. A deep model amplifies it, and a router then picks other experts.
        """
        if not is_coarse(scorer.model, scorer.precision):
            return False
        expected, draws = self.expected(scorer), np.random.default_rng(0)

        def nudged(_: nn.Module, __: object, states: Tensor) -> Tensor:
            factors = 1 + torch.finfo(torch.bfloat16).eps * draws.integers(-1, 2, states.shape)
            return states * sent_to(states.device, factors, states.dtype)

        with scorer.model.get_input_embeddings().register_forward_hook(nudged):
            return any(gap <= 2 * gap_between(self.expected(scorer), expected) for _ in range(_NUDGES))


def _centred(logits: Tensor) -> Tensor:
    """Take off each row's median, which changes no probability. A ruled-out token's huge logit would hide the rest."""
    logits = logits.float().clamp(-1e4, 1e4)
    medians = logits.cpu().nanmedian(dim=1, keepdim=True).values  # which a GPU refuses under `full_determinism`
    return (logits - medians.to(logits.device)).where(logits > -1e4, 0)
