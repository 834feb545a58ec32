"""Distillation: at each token of given text or of its own answers, the student learns the teacher's distribution."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from truestep.checkpoint.finding import Checkpoint
from truestep.config import generation as of_generation
from truestep.config.base import changed_names, raise_all
from truestep.config.distillation import OF_GIVEN_TEXT, OF_SAMPLING, DistillationConfig
from truestep.data.sampling import Sampler
from truestep.data.sets import ExampleSet, Use
from truestep.engine.comparison import Variant
from truestep.engine.loader import Loader, Work
from truestep.engine.memory import MemoryPlan
from truestep.models.precision import is_coarse
from truestep.objective import Objective
from truestep.parallel.placing import between_steps
from truestep.rollout.sampler import PolicySampler
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import Scorer
from truestep.scoring.teacher import TeacherStates
from truestep.tasks.base import Checkpointing, Context, Options
from truestep.tasks.collated.task import Predicted
from truestep.tasks.policy.generating import IN_EVALUATION
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import Tokenising
from truestep.tasks.teaching import samples
from truestep.tasks.teaching.budgeting import BudgetingWithSamples, BudgetingWithTeacher
from truestep.tasks.teaching.objective import DistillationObjective
from truestep.tasks.teaching.rows import is_of_prompts, tokenised
from truestep.tasks.teaching.teacher import check_is_apart, fingerprint_of, load_teacher, teacher_source
from truestep.tasks.teaching.vocabulary import check_vocabulary

log = logging.getLogger(__name__)

_WHOLE_SET = 2**62


class DistillationTask(LanguageModelTask[DistillationConfig]):
    name, objective_class = "distillation", DistillationObjective
    applies_weights, balances_experts = True, False

    def __init__(self, context: Context, model: object, teacher_model: object, **loading: Any) -> None:
        super().__init__(context, model, **loading)
        lm, self._given = self.lm, teacher_model if isinstance(teacher_model, nn.Module) else None
        self._source = teacher_source(teacher_model, self.args, self.precision.device)
        check_vocabulary(lm.sources[0], lm.tokenizer, self._source)
        lm.tokenising = Tokenising(lm.tokenizer, self.args, [*lm.sources, self._source])  # rows must fit both models
        self._teacher: Scorer | None = None
        self._sampler = PolicySampler(self.processes)

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        examples = tokenised(self.lm.tokenising, self.args, dataset, name, use)
        if is_sampled := is_of_prompts(examples):
            raise_all(of_generation.problems_of(self.args.generation_kwargs or {}))
            self.say_once(f"{name}: the student samples an answer to each prompt, and is distilled on that.")
        elif use == "train" or is_of_prompts(self.context.train_set):
            self.say_once(
                f"{name}: the student is distilled on the text that the rows give. Unlike in TRL, it samples no "
                "answers unless on_policy=True."
            )
        idle, reason = (OF_GIVEN_TEXT, "are sampled") if is_sampled else (OF_SAMPLING, "are not sampled")
        for setting in changed_names(self.args) if use == "train" else ():
            if setting in idle:
                self.say_once(f"{setting} has no effect on {name}, whose answers {reason}.")
        return examples

    def metric_names(self) -> Sequence[str]:
        of_lengths = [f"{it}_{kind}length" for it in ("mean", "min", "max") for kind in ("", "terminated_")]
        is_sampled = any(map(is_of_prompts, self.context.eval_sets.values()))
        return (
            "loss",
            "aux_loss",
            "entropy",
            *(f"completions/{it}" for it in (*of_lengths, "clipped_ratio") if is_sampled),
        )

    def attach_model(self, model: nn.Module) -> None:
        if self._given is not None:  # before sharding hides it
            check_is_apart(self._given, model, in_shards=self.args._is_sharded)
        super().attach_model(model)

    @cached_property
    def teacher_model(self) -> PreTrainedModel:
        """The teacher, on its device. It is loaded after the student, whose adapter is thus drawn as without it."""
        with self.context.display.tidy():
            self.place(model := load_teacher(self._source, self.precision, in_shards=self.args._is_sharded))
        return model

    def current_teacher(self) -> Scorer:
        """Return the teacher's scorer, after probing it again if it has been changed."""
        self._teacher = self.lm.prober.probed(self.teacher_model, "teacher", self._teacher, self._some_rows)
        return self._teacher

    def objective(self) -> DistillationObjective:
        objective: Any = super().objective()
        check_is_apart(self.teacher_model, self.model, in_shards=False)  # a shared weight may have been unfrozen
        return replace(objective, teacher=self.current_teacher())

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        objective, findings = super().begin_run()
        name = self._source.name or type(self.teacher_model).__name__
        return objective, findings | {"teacher": {"name": name, "layout": asdict(self.current_teacher().planner)}}

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        found = fingerprint_of(self.teacher_model, self.processes)
        return super().identity(checkpoint) | {"teacher": {"fingerprint": found}}

    def plan_memory(self, stored: MemoryPlan | None, checkpointing: Checkpointing) -> MemoryPlan | None:
        self.budgeting_class = BudgetingWithSamples if is_of_prompts(self.train_set) else BudgetingWithTeacher
        return super().plan_memory(stored, checkpointing)

    def loader(self, examples: ExampleSet, sampler: Sampler, objective: Objective, *, training: bool) -> Loader:
        loader = super().loader(examples, sampler, objective, training=training)
        return loader if is_of_prompts(examples) else replace(loader, collect=None)  # which can work a step ahead

    def collect(self, examples: list[Any], *, training: bool) -> list[Any]:
        """Have the student answer each prompt, within `max_length` and the teacher's positions and vocabulary."""
        if not examples[0].is_prompt:
            return examples
        args, tokenizer, step = self.args, self.lm.tokenizer, self.context.callbacks.state.global_step
        limit = min(filter(None, [args._sampled_length, self.lm.tokenising.positions]), default=None)
        keys = [(args.seed, step if training else IN_EVALUATION, place, 0) for place in range(len(examples))]
        prompts, known = [it.sequences[0].ids for it in examples], self._sampler.findings
        student, within = self.current_scorer(), samples.within(args, examples, limit)
        unknown = range(self.current_teacher().head.vocabulary_size, student.head.vocabulary_size)
        drawn = self._sampler.sample(student, prompts, keys, within, tokenizer, suppressed=unknown)
        drawn = [samples.cut(it, row, limit) for it, row in zip(drawn, examples, strict=True)]
        if training and (not step or self._sampler.findings != known):
            self.context.record({"sampling": self._sampler.findings})
        self.context.show_groups(samples.as_groups(examples, drawn, tokenizer, step + training, training=training))
        return samples.answered(examples, drawn)

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        """Sample for all prompts together, so that the draws depend on no batch size."""
        with self.evaluating(examples, generation) as objective:
            return self.evaluate_objective(examples, objective, _WHOLE_SET if is_of_prompts(examples) else None)

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        checked: Any = super().check_step(objective, work, number)
        return checked if (teacher := self.current_teacher()) is checked.teacher else replace(checked, teacher=teacher)

    def predict(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> Predicted:
        """Evaluate. As in TRL, there are no predictions."""
        return self.evaluate(examples, ignore_keys, generation), {"predictions": None, "label_ids": None}

    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        """Vary both models. The plain variant has their own logits, and the public loss under autograd."""
        teacher, taught = self.current_teacher(), None
        if is_coarse(teacher.model):  # it rounds too much to be compared with itself, so it reads each example once
            with between_steps(teacher.model):
                taught = TeacherStates.of(teacher, examples, most=1)
        for number, variant in enumerate(super().variants(examples)):
            objective: Any = variant.objective
            ours = objective.scorer
            theirs = replace(teacher, precision=ours.precision)
            if not number:
                ours, theirs = _plain(ours), _plain(theirs)
            yield variant._replace(objective=replace(objective, scorer=ours, teacher=theirs, taught=taught))


def _plain(scorer: Scorer) -> Scorer:
    head, planner = VocabularyHead.of_logits(scorer.head.vocabulary_size), scorer.planner
    return Scorer(scorer.model, head, Planner("alone", rope_limit=planner.rope_limit), scorer.precision)
