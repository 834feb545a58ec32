"""Direct preference optimisation."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from truestep.config.dpo import DPOConfig
from truestep.data.encoding import Encoder
from truestep.data.formats import pair_formats
from truestep.data.preparation import Truncation, prepare
from truestep.data.rows import read_table
from truestep.data.sets import ExampleSet
from truestep.engine.comparison import Way
from truestep.errors import InputError
from truestep.models.modes import DropoutSwitch
from truestep.objectives.balancing import balancing_of
from truestep.objectives.base import Objective
from truestep.objectives.dpo import DPOObjective
from truestep.objectives.reference import Reference
from truestep.packing.scorer import Scorer
from truestep.processes.joining import on_all_processes
from truestep.trainers import checks
from truestep.trainers.base import BaseTrainer, Use
from truestep.trainers.causal_lm import UNQUANTISED_ONLY, CausalLM, Rescorer, layout_findings, ways_of_scoring


class DPOTrainer(BaseTrainer):
    """Trains a causal language model to prefer each pair's chosen answer to its rejected one.

    The reference is `ref_model`, or else a frozen copy of `model` as it is now. Models and datasets are given as to
    `SFTTrainer`. The arguments are those of TRL's `DPOTrainer`.
    """

    args: DPOConfig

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
        checks.unsupported(UNQUANTISED_ONLY, quantization_config=quantization_config)
        checks.unsupported(
            "DPO lays out its own batches, and never makes whole logits",
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            compute_loss=getattr(self, "compute_loss", None),
        )
        args = checks.config_or_default(args, DPOConfig)
        super().__init__(args, train_dataset, optimizers, None)
        self._lm = CausalLM(model, processing_class, args, ref_model)
        self.processing_class = self._lm.processing_class
        self._take_data(train_dataset, eval_dataset)

        with self._display.tidy():
            model = self._lm.load(self._precision, peft_config)
            frozen = _frozen_copy(model) if ref_model is None and args._shards else None
            self._place(model)
            policy = self._lm.probed(model, self._precision)
            if frozen is not None:
                self._place(frozen)
                reference = self._lm.probed(frozen, self._precision, role="reference")
            else:
                reference = _frozen_copy(policy) if ref_model is None else self._load_reference(policy)
        self._objective = DPOObjective(
            policy,
            Reference(reference),
            args.beta,
            args.max_tokens_per_micro_batch,
            DropoutSwitch(policy.model) if args.disable_dropout else None,
            balancing_of(policy.model, args.router_aux_loss_coef, self._precision.device, by_default=True),
        )
        self._take_model(policy.model, callbacks)

    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        truncation = Truncation(self.args.max_length, keep_end=self.args.truncation_mode == "keep_end")
        table, encoder = read_table(dataset, name), Encoder(self._lm.tokenizer)
        return self._lm.tokenised(table, name, lambda: prepare(table, pair_formats(), encoder, truncation, pairs=True))

    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        return self._current_objective(), layout_findings(self._objective.scorer)

    def _assess(self, examples: ExampleSet, ignore_keys: Any, generation: dict[str, Any]) -> dict[str, Any]:
        checks.unsupported("DPO's evaluation makes no predictions", **generation)
        return self._pass_over(examples, self._current_objective())

    def _metric_names(self) -> Sequence[str]:
        return DPOObjective.METRIC_NAMES

    def _ways(self, examples: list[Any]) -> Iterator[Way]:
        objective = self._current_objective()

        def objective_with(change: Rescorer, budget: int | None) -> Objective:
            reference = Reference(change(objective.reference.scorer))
            return replace(objective, scorer=change(objective.scorer), reference=reference, token_budget=budget)

        return ways_of_scoring(objective_with, examples, self.args, objective.scorer.planner.layout)

    def _current_objective(self) -> DPOObjective:
        checks.model_is_unchanged(self.model, self._objective.scorer.model)
        return replace(self._objective, beta=self.args.beta, token_budget=self.args.max_tokens_per_micro_batch)

    def _load_reference(self, policy: Scorer) -> Scorer:
        model = self._lm.sources[1].load()
        trained = {weight for weight in policy.parameters() if weight.requires_grad}
        if not trained.isdisjoint(model.parameters()):
            raise InputError("ref_model shares trained weights with model, so it would move. Leave it None for a copy.")
        if (model.dtype, policy.model.dtype) == (torch.float16, torch.float32):
            model.float()  # as the policy was, so that rewards start at 0
        self._place(model)
        return self._lm.probed(model, self._precision, role="reference")


def _frozen_copy(policy: Any) -> Any:
    # An adapter's base never changes, so the copy shares it. Other frozen weights might be unfrozen later.
    has_adapter = isinstance(policy, Scorer) and hasattr(policy.model, "peft_config")
    shared = {id(weight): weight for weight in policy.parameters() if has_adapter and not weight.requires_grad}
    return copy.deepcopy(policy, memo=shared).requires_grad_(False)
