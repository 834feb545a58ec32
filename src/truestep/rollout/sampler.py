"""Samples completions from the policy. Each depends on its prompt, its key and the weights, and not on the layout."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from truestep.config.sampling import SamplingArguments
from truestep.distributed.base import Processes
from truestep.engine.footprint import least_free_bytes
from truestep.errors import InputError, TruestepError
from truestep.models.casts import keeping_casts
from truestep.models.out_of_memory import unless_out_of_memory
from truestep.parallel.placing import between_steps, bytes_to_cast, bytes_to_hold, held_whole
from truestep.rollout.records import Completion
from truestep.rollout.sampling.drafts import Drafts
from truestep.rollout.sampling.draws import seeds_of
from truestep.rollout.sampling.rules import Rules, rules_for
from truestep.rollout.sampling.waves import Prompts, Waves, share_of
from truestep.rollout.sampling.ways import RUN, Verdict, Way, probe_sampling, ready_to_sample
from truestep.scoring.scorer import Scorer
from truestep.scoring.watchers import Watchers

log = logging.getLogger(__name__)

_DESCRIPTIONS: dict[Way, str] = {
    "shared keys": "each prompt is read once, and its completions share its keys",
    "generate": "by `generate`, which is slower",
    "generate without padding": "by `generate` on prompts of one length at a time, which is slower",
    "no cache": "with a whole pass for each token, which is far slower",
}


class PolicySampler:
    """Samples a batch on all ranks together. It probes the model at the first call, and again if that has changed."""

    def __init__(self, processes: Processes) -> None:
        self.findings: dict[str, Any] = {}
        """What the probe found, for `run.json`."""
        self._processes = processes
        self._probed: tuple[Scorer, str, Verdict] | None = None
        self._most_rows: int | None = None
        """In a wave, once memory has run out."""
        self._said: set[str] = set()

    def sample(
        self,
        scorer: Scorer,
        prompts: Prompts,
        keys: Sequence[Sequence[int]],
        args: SamplingArguments,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        *,
        suppressed: Sequence[int] = (),
    ) -> list[Completion]:
        """Write a completion for each prompt, with the draws of its key. Every rank passes all, and gets all.

        The `suppressed` tokens are never drawn, like those that the settings name.
        """
        if not prompts:
            return []
        model, precision, processes = scorer.model, scorer.precision, self._processes
        rules, seeds = rules_for(scorer, args, tokenizer, self._say), seeds_of(keys)
        rules = replace(rules, suppress_tokens=[*rules.suppress_tokens, *suppressed])
        prompts = [np.asarray(it, dtype=np.int32) for it, _ in zip(prompts, keys, strict=True)]
        _check_lengths(prompts, rules)
        with between_steps(model):
            verdict = self._verdict(scorer, args.layout)
        free, whole = least_free_bytes(precision.device, processes), bytes_to_hold(model, precision.autocast_dtype)
        if not (is_whole := whole <= free // 2):
            self._say("The whole model does not fit beside its shards, so sampling gathers its layers for each token.")
        casts = bytes_to_cast(model, precision.autocast_dtype)
        if not (keeps_casts := casts <= free // 2):
            self._say("Half-precision copies of the weights do not fit, so sampling casts them for each token.")
        with (
            held_whole(model, precision.autocast_dtype) if is_whole else nullcontext(),
            ready_to_sample(scorer, in_training_mode=verdict.in_training_mode),
            keeping_casts(unless=not keeps_casts),
        ):
            waves = Waves(scorer, rules, prompts, free - whole * is_whole - casts * keeps_casts, self._most_rows)
            rows = share_of(prompts, processes.rank, processes.size)
            own = self._in_waves(waves, rows, seeds, verdict.way, may_retry=is_whole)
        found = {row: it for theirs in processes.gather("the sampled completions", own) for row, it in theirs.items()}
        return [found[row] for row in range(len(prompts))]

    def _verdict(self, scorer: Scorer, layout: str) -> Verdict:
        """Probe if any rank has to. All take the slowest way that any needs."""
        known = self._probed
        # A scorer is also replaced for a hook that only watches. Its fused layers are new only after another probe.
        is_known = known and known[0].fused is scorer.fused and known[1] == layout
        is_known = is_known and known and (known[0].planner, known[0].precision) == (scorer.planner, scorer.precision)
        if not all(self._processes.gather("the need to probe sampling", bool(is_known))) or not known:
            verdicts = self._processes.gather("the way of sampling", probe_sampling(scorer, layout))
            way, failures, _ = verdict = max(verdicts, key=lambda it: len(it.failures))
            known = self._probed = scorer, layout, verdict
            self.findings = {"way": way, "not_taken": failures}
            reason = f", as {list(failures.values())[-1]}" if failures else ""
            self._say(
                f"Sampling: {_DESCRIPTIONS[way]}{reason}.", logging.WARNING if way == "no cache" else logging.INFO
            )
        return known[2]

    def _in_waves(
        self, waves: Waves, rows: list[int], seeds: NDArray[np.int64], way: Way, *, may_retry: bool
    ) -> dict[int, Completion]:
        scorer, done = waves.scorer, dict[int, Completion]()
        watchers = scorer.effects.watchers if scorer.effects else Watchers()

        def run(way: Way, wave: list[int]) -> list[Completion]:
            drafts = Drafts(waves.rules, [waves.prompts[it] for it in wave], seeds[wave], scorer.precision.device)
            with watchers.checked():
                RUN[way](scorer, drafts)
            return drafts.completions()

        while left := [it for it in rows if it not in done]:
            # A hook that had only watched, and has begun to change tensors, gets the plain computation, as in training.
            was_caught = bool(watchers.caught)
            for its, wave in waves.plan(left, "no cache" if was_caught else way):
                if its != way and not was_caught:
                    self._say(f"Sampling of sequences that may grow too long for the usual way: {_DESCRIPTIONS[its]}.")
                completions = unless_out_of_memory(partial(run, its, wave)) if may_retry else run(its, wave)
                if completions is None:
                    waves = self._smaller(waves, wave)
                    break
                if watchers.caught and not was_caught:
                    break
                done.update(zip(wave, completions, strict=True))
        return done

    def _smaller(self, waves: Waves, failed: list[int]) -> Waves:
        if len(failed) == 1:
            raise TruestepError(
                f"Sampling ran out of memory on one completion of a prompt of {len(waves.prompts[failed[0]]):,} "
                "tokens. Lower max_completion_length, or use shorter prompts, bf16 or an adapter."
            )
        self._most_rows = (len(failed) + 1) // 2
        log.warning(f"Sampling ran out of memory. It goes on with at most {self._most_rows:,} completions at a time.")
        return Waves(waves.scorer, waves.rules, waves.prompts, waves.free_bytes, self._most_rows)

    def _say(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)


def _check_lengths(prompts: Prompts, rules: Rules) -> None:
    if not all(map(len, prompts)):
        raise InputError("A prompt has no tokens, so there is nothing to sample after.")
    if rules.room_after(longest := max(map(len, prompts))) < 1:
        raise InputError(
            f"A prompt has {longest:,} tokens, which leaves none of the model's {rules.positions:,} positions for a "
            "completion."
        )
