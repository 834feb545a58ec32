"""Direct preference optimisation."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truestep.checkpoint.finding import Checkpoint
from truestep.compat.arguments import takes_older_arguments
from truestep.config.dpo import DPOConfig
from truestep.data.sets import ExampleSet, Prepared
from truestep.distributed.joining import on_all_processes
from truestep.engine.comparison import Way
from truestep.engine.schedule import Schedule
from truestep.errors import InputError
from truestep.models.modes import DropoutSwitch
from truestep.objective import Objective
from truestep.scoring.planner import Group
from truestep.scoring.reference.identity import Digests, digests_of
from truestep.scoring.reference.in_run import InRun
from truestep.scoring.reference.models import EarlierPolicy, OtherModel, ReferenceModel, Rounding
from truestep.scoring.reference.scores import Reference
from truestep.scoring.scorer import Scorer
from truestep.tasks.dpo import DPOObjective, sorts
from truestep.tasks.router_loss import router_loss_of
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.trainers import checks
from truestep.trainers.base import BaseTrainer
from truestep.trainers.core import Use
from truestep.trainers.verifying import Rescorer, ways_of_scoring

log = logging.getLogger(__name__)


class DPOTrainer(BaseTrainer):
    """Trains a causal language model to prefer each pair's chosen answer to its rejected one.

    The reference is `ref_model`, or else `model` as it is now, with any adapter that it has. Models and datasets are
    given as to `SFTTrainer`. The arguments are those of TRL's `DPOTrainer`.
    """

    args: DPOConfig
    _method = "dpo"

    @takes_older_arguments(DPOConfig)
    @on_all_processes
    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        checks.unsupported(
            "DPO lays out its own batches, and never makes whole logits",
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            compute_loss=getattr(self, "compute_loss", None),
        )
        args = checks.config_or_default(args, DPOConfig)
        super().__init__(args, train_dataset, optimizers, None)
        if not args._needs_reference:
            checks.unsupported("this loss_type needs no reference", ref_model=ref_model)
        self._lm = CausalLM(model, processing_class, args, self._precision, peft_config, quantization_config, ref_model)
        self.processing_class = self._lm.processing_class
        self._take_data(train_dataset, eval_dataset)

        with self._display.tidy():
            digests: Digests = {}
            model = self._lm.load(partial(self._add_digests, digests)) if ref_model is None else self._lm.load()
            self._adopt(model)
            policy = self._lm.probed(model)
            reference = self._reference_model(policy, digests) if args._needs_reference else None
            self._reference = Reference(reference, args, self._processes) if reference else None
        self._objective = DPOObjective(
            policy,
            self._reference,
            args,
            args.max_tokens_per_micro_batch,
            DropoutSwitch(model) if args.disable_dropout else None,
            router_loss_of(model, args.router_aux_loss_coef, self._precision.device, by_default=True),
        )
        self._take_model(model, callbacks)
        self._current_objective()

    def _adopt(self, model: Any) -> None:
        self._lm.make_ready(model)
        super()._adopt(model)

    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        return self._lm.tokenising.pairs(dataset, name, use)

    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        objective = self._current_objective()
        identity = {"reference": self._reference.model.fingerprint} if objective.reference and self._reference else {}
        return objective, self._lm.findings(objective.scorer) | identity

    @property
    def _reference_in_run(self) -> InRun | None:
        if not (self._reference and self.args._needs_reference):
            return None
        return InRun(self._reference, self.model, self.args, is_first_policy=len(self._lm.sources) == 1)

    def _identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        own, in_run = super()._identity(checkpoint), self._reference_in_run
        return own | ({"reference": {"fingerprint": in_run.fingerprint(checkpoint)}} if in_run else {})

    def _before_steps(self, timetable: Schedule, checkpoint: Checkpoint | None) -> None:
        if not (in_run := self._reference_in_run):
            return
        args = self.args
        in_run.begin(checkpoint)
        if args.sync_ref_model:
            return
        precomputes = args._precomputes and isinstance(self._training_examples, Prepared)
        if args.precompute_ref_log_probs and not precomputes:
            log.warning("precompute_ref_log_probs has no effect on a stream, whose pairs are scored as they come.")
        with self._display.tidy():
            if precomputes:
                reached = timetable.reached() if args.precompute_ref_log_probs is None else None
                pairs = _pairs(self._training_examples, reached)
                pairs += [pair for examples in self._eval_sets.values() for pair in _pairs(examples)]
                in_run.reference.precompute(pairs, self._display.counter)
            is_replaced = Path(self._lm.sources[-1].name).resolve() == args._folder.resolve()
            in_run.put_away(is_needed=not precomputes, is_source_replaced=is_replaced)

    def _after_step(self) -> None:
        if in_run := self._reference_in_run:
            in_run.after_step(self.state.global_step)

    def _save_more(self, folder: Path) -> None:
        if in_run := self._reference_in_run:
            in_run.add_to_checkpoint(folder)

    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        checks.unsupported("DPO's evaluation makes no predictions", **generation)
        objective = self._current_objective()
        if objective.reference and self._reference and self.args._precomputes:
            with self._display.tidy():
                self._reference.precompute(_pairs(examples), self._display.counter)
        figures = self._pass_over(examples, objective)
        if self._reference and self.args.sync_ref_model:
            self._reference.forget()
        return figures

    def _eval_group_size(self, objective: Objective) -> int:
        return 2**31 if any(map(sorts, self.args.loss_type)) else super()._eval_group_size(objective)

    def _metric_names(self) -> Sequence[str]:
        return DPOObjective.metric_names(self.args)

    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        objective = self._current_objective()
        model = self._reference.model if self._reference and objective.reference else None
        # One that is rounded cannot score finely enough to be compared with itself.
        scored_once = Reference(model, self.args, self._processes) if model and model.is_rounded else None

        def objective_with(change: Rescorer, budget: int | None) -> Objective:
            reference = scored_once or (Reference(model, self.args, self._processes, change) if model else None)
            return replace(objective, scorer=change(objective.scorer), reference=reference, token_budget=budget)

        return ways_of_scoring(objective_with, examples, self.args, objective.scorer.planner.layout)

    def _current_objective(self) -> DPOObjective:
        args = self.args
        if not self._objective.scorer.was_measured_on(self.model):
            raise InputError(
                "trainer.model was replaced, or its head was, after the trainer had measured it. Build a new trainer."
            )
        if args.sync_ref_model and hasattr(self.model, "peft_config"):
            raise InputError(
                "sync_ref_model cannot be used with an adapter: a mix of two adapters is no mix of models."
            )
        if self._reference:
            self._reference.args = args
        elif args._needs_reference:
            raise InputError(
                "This loss_type needs a reference, but the trainer was built without one. Build a new one."
            )
        reference = self._reference if args._needs_reference else None
        return replace(self._objective, args=args, reference=reference, token_budget=args.max_tokens_per_micro_batch)

    def _reference_model(self, policy: Scorer, digests: Digests) -> ReferenceModel:
        """`digests` are of the policy's rounded weights."""
        lm, source = self._lm, self._lm.sources[-1]
        load = partial(lm.load_reference, policy.model, rounds=False)
        if len(lm.sources) == 1:
            return EarlierPolicy(policy, self._processes, None if source.is_loaded else load, digests)

        rounds, digests = lm.rounds(source) and not self.args.sync_ref_model, {}
        model = load(rounds=rounds, before_rounding=partial(self._add_digests, digests))
        if not {weight for weight in policy.parameters() if weight.requires_grad}.isdisjoint(model.parameters()):
            raise InputError("ref_model shares trained weights with model, so it would move. Leave it None for a copy.")
        source.let_go()
        load_again = None if source.is_loaded else partial(load, rounds=rounds)
        probe = partial(lm.probed, role="reference")
        rounding = Rounding(digests, load) if rounds else None
        return OtherModel(model, self._processes, self._precision, load_again, self._place, probe, rounding)

    def _add_digests(self, digests: Digests, model: Any, weights: list[torch.nn.Parameter]) -> None:
        """A reference is known by its weights as they were loaded, whatever type they are then held in."""
        if self.args._needs_reference:
            digests |= digests_of(model, weights, self._processes)


def _pairs(examples: ExampleSet, indices: list[int] | None = None) -> list[Group]:
    if not isinstance(examples, Prepared):  # a stream's pairs are scored as they come
        return []
    return [it.sequences for it in examples.fetch(list(range(examples.count or 0)) if indices is None else indices)]
