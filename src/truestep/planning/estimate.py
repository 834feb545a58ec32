"""A run's steps, tokens and peak of memory, with no weight read."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from truestep.data.sets import Prepared
from truestep.distributed.base import ALONE
from truestep.engine.memory import MemoryPlan
from truestep.engine.schedule import Schedule
from truestep.models.loading import ModelSource
from truestep.models.parts import head_of
from truestep.planning.counting import Counts, Steps
from truestep.planning.devices import Device
from truestep.planning.memory import FromTheConfig, Parts, Peaks
from truestep.planning.setup import Setup
from truestep.planning.skeletons import Skeleton, skeleton_of
from truestep.rollout.sampling.rules import Rules, rules_for
from truestep.rollout.sampling.waves import Waves, share_of
from truestep.scoring import limits
from truestep.scoring.classifiers import scalar_head
from truestep.scoring.head import VocabularyHead
from truestep.scoring.layouts import Layout
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import LogitTransform
from truestep.tasks.distillation import DistillationTask
from truestep.tasks.policy.budgeting import BudgetingWithCompletions
from truestep.tasks.router_loss import asks_for_router_loss
from truestep.tasks.sequences.budgeting import Budgeting
from truestep.tasks.sequences.splitter import SequenceSplitter
from truestep.tasks.teaching.rows import is_of_prompts

_SCORED_ON_A_CPU, _SCORED_ON_A_GPU = 2048, 8192  # tokens in a pass of the reference
_LIBRARIES_BYTES = 150e6  # the code and the kernels that a CPU's first passes bring in


@dataclass
class Estimate:
    """Builds the trainer at once, and works each figure out when it is first asked for."""

    setup: Setup
    device: Device
    most_examples: int
    """To go through. A longer run is judged by a sample of its steps."""
    process_bytes: int = 0
    """What the process holds before it loads a model. On a CPU that is part of the peak."""
    skeletons: dict[object, Skeleton] = field(default_factory=dict)
    """Shared among the estimates of one plan."""
    trainer: Any = None
    found: tuple[SequenceSplitter, MemoryPlan] | None = None
    """What a trial has found the run to choose, in place of what is assumed."""

    def __post_init__(self) -> None:
        self.trainer = self.trainer or self.setup.unloaded_trainer(self.device.precision)
        self.task, self.args = self.trainer._task, self.trainer.args

    @cached_property
    def schedule(self) -> Schedule:
        return self.trainer._schedule(self.task.sampler(self.task.train_set))

    @cached_property
    def steps(self) -> Steps:
        if not (rules := self._rules):
            return Steps(self.task.train_set, self.schedule)
        ends = [rules.positions, getattr(self.args, "_sampled_length", None)]
        return Steps(self.task.train_set, self.schedule, rules.max_new_tokens, min(filter(None, ends), default=None))

    @cached_property
    def counts(self) -> Counts:
        return self.steps.counted(self.splitter, self.setup.processes, self.most_examples)

    @cached_property
    def splitter(self) -> SequenceSplitter:
        return replace(self.found[0] if self.found else self.budgeting.splitter, room=self.plan.room)

    @cached_property
    def plan(self) -> MemoryPlan:
        return self.found[1] if self.found else self.budgeting.chosen(max(1, self._free_bytes))

    @property
    def is_checkpointing(self) -> bool:
        return self.plan.checkpointing or self.args._checkpoints_activations

    @property
    def peak_bytes(self) -> int:
        return round(sum(self.parts.values()))

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.device.usable_bytes

    @cached_property
    def parts(self) -> Parts:
        """What is held at the peak."""
        budgeting, peaks = self.budgeting, Peaks(self.budgeting, self.is_checkpointing, self._teacher)
        state = {"optimizer": budgeting.optimizer_state}
        between = {"exchange among processes": budgeting.exchanged} | (state if self.schedule.total_steps > 1 else {})
        phases = [between | peaks.of_a_pass(it, is_alone=is_alone) for is_alone, it in self.counts.largest.items()]
        phases.append(between | state | peaks.of_the_update())
        if self._rules:
            phases.append(between | self._sampling(peaks, self._rules, sum(between.values())))
        elif self._reference and not self._holds_reference:  # it scores before step 1, and is then freed
            other = self._reference.weight_bytes / self.setup.shards if self._reference is not self.policy else 0
            phases.append({"reference": other} | peaks.of_scoring(self._tokens_scored))
        peak = self._resident | max(phases, key=lambda it: sum(it.values()))
        return {name: it for name, it in peak.items() if it}

    @cached_property
    def policy(self) -> Skeleton:
        return self._skeleton(self.task.lm.sources[0], self.setup.arguments.get("peft_config"), is_trained=True)

    @cached_property
    def budgeting(self) -> FromTheConfig:
        task, args, model = self.task, self.args, self.policy.model
        objective = task.objective_class(self._scorer, args, args.max_tokens_per_micro_batch)
        if asks_for_router_loss(model, args.router_aux_loss_coef, by_default=task.balances_experts):
            objective = replace(objective, router_loss=True)  # a splitter asks only whether there is one
        kind = type("Planned", (FromTheConfig, BudgetingWithCompletions if self._rules else Budgeting), {})
        optimizer = self.trainer._new_optimizer(model)
        budgeting: FromTheConfig = kind(objective, optimizer, task.train_set, ALONE, None)
        budgeting.checkpointing = budgeting.pretending
        budgeting.skeleton, budgeting.process_count = self.policy, self.setup.processes
        budgeting.shards = self.setup.shards
        return budgeting

    @cached_property
    def _scorer(self) -> Scorer:
        model, config, head = self.policy.model, self.policy.config, head_of(self.policy.model)
        if self.task.lm.sources[0].as_classifier:
            scores: VocabularyHead = scalar_head(model, head or nn.Identity())
        else:
            scores = VocabularyHead(head or nn.Identity(), LogitTransform(), config.vocab_size)
        layout: Layout = self.args.layout
        if self.args.layout == "auto":
            layout = "padded" if head is None else "packed" if self.args.neftune_noise_alpha else "tree"
        row_limit = limits.row_limit(config, layout, {None, getattr(config, "sliding_window", None)})
        planner = Planner(
            layout, row_limit, limits.rope_limit(config), packing="pattern", is_half=self.policy.item_size < 4
        )
        return Scorer(model, scores, self.found[0].planner if self.found else planner, self.device.precision)

    @cached_property
    def _rules(self) -> Rules | None:
        """How completions are sampled, if they are."""
        if not is_of_prompts(self.task.train_set):
            return None
        return rules_for(self._scorer, self.args, self.task.lm.tokenizer, lambda _: None)

    @cached_property
    def _resident(self) -> Parts:
        """What is held from step 1 to the end."""
        others = {"teacher": [self._teacher] if self._teacher else []}
        sources = self.task.rewards.model_sources if hasattr(self.task, "rewards") else ()
        others["reward models"] = [self._skeleton(it) for it in sources]
        parts = {"weights": self.policy.weight_bytes, "reference": self._held_for_the_reference}
        parts |= {name: sum(it.weight_bytes for it in models) for name, models in others.items()}
        own = self.process_bytes + _LIBRARIES_BYTES if self.device.is_cpu else 0
        return {"Python, libraries and data": own} | {name: it / self.setup.shards for name, it in parts.items()}

    @property
    def _free_bytes(self) -> int:
        return round(self.device.bytes - sum(self._resident.values()))

    @cached_property
    def _teacher(self) -> Skeleton | None:
        if not isinstance(self.task, DistillationTask):
            return None
        teacher, source = self._skeleton(self.task._source), self.task._source
        if source.may_be_rounded and source.config.dtype == torch.bfloat16 and not self.device.precision.autocast_dtype:
            return replace(teacher, quantised_bytes=2)  # its layers are stored compactly
        return teacher

    @cached_property
    def _reference(self) -> Skeleton | None:
        if not self.task.reference_settings():
            return None
        return self._skeleton(sources[1]) if len(sources := self.task.lm.sources) > 1 else self.policy

    @property
    def _holds_reference(self) -> bool:
        """Whether steps need its weights. KTO's need them only if later epochs pair the answers anew."""
        is_redrawn = getattr(self.schedule.sampler, "is_redrawn", False) and self.task.scores_as_it_goes
        is_redrawn &= self.schedule.total_steps > self.schedule.steps_per_epoch
        return is_redrawn or not (
            self.task.reference_settings().precomputes and isinstance(self.task.train_set, Prepared)
        )

    @property
    def _held_for_the_reference(self) -> float:
        reference, model = self._reference, self.policy.model
        if reference is self.policy and hasattr(model, "peft_config"):  # the adapter as it began
            return sum(it.nbytes for it in model.parameters() if it.requires_grad)
        if not (reference and self._holds_reference):
            return 0
        if self.task.reference_settings().sync_steps:
            return sum(it.numel() for it in reference.model.parameters()) * 4
        is_rounded = reference is self.policy and self.device.precision.autocast_dtype == torch.bfloat16
        return sum(it.numel() for it in model.parameters()) * 2 if is_rounded else reference.weight_bytes

    @property
    def _tokens_scored(self) -> int:
        usual = self.args.max_tokens_per_micro_batch or (_SCORED_ON_A_CPU if self.device.is_cpu else _SCORED_ON_A_GPU)
        return max(min(usual, round(self.counts.computed)), *(it.size for it in self.counts.largest.values()))

    def _sampling(self, peaks: Peaks, rules: Rules, taken: float) -> Parts:
        """Cut a generation batch into waves as the sampler does, with the longest of some prompts."""
        rows = sorted(self.task.train_set.sample(256), key=lambda it: len(it.sequences[0]))[-self.args._stride[0] :]
        prompts = [it.sequences[0].ids for it in rows for _ in range(getattr(self.args, "num_generations", 1))]
        free = max(1, round(self._free_bytes - taken))
        whole = self.policy.item_size * sum(map(torch.numel, self.policy.model.parameters())) * (self.setup.shards > 1)
        copies = next((it for it in (whole, self.budgeting._copies) if 0 < it <= free // 2), 0)
        waves = Waves(self._scorer, rules, prompts, free - copies)
        planned = waves.plan(share_of(prompts, 0, self.setup.processes), "shared keys")
        wave = [prompts[it] for it in max((rows for _, rows in planned), key=len)]
        return {"half-precision copies": copies} | peaks.of_sampling(wave, rules.room_after(max(map(len, wave))))

    def _skeleton(self, source: ModelSource, peft_config: object = None, *, is_trained: bool = False) -> Skeleton:
        key = source.name, source.as_classifier, is_trained, repr(peft_config), repr(source.options)
        if key not in self.skeletons:
            self.skeletons[key] = skeleton_of(source, self.device.precision, peft_config, is_trained=is_trained)
        return self.skeletons[key]
