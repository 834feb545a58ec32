"""Distillation on given text: at each trained token, the student learns the teacher's whole distribution."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from truestep.checkpoint.finding import Checkpoint
from truestep.config.distillation import DistillationConfig
from truestep.data.formats.catalog import sft_formats
from truestep.data.sets import ExampleSet, Use
from truestep.engine.comparison import Variant
from truestep.engine.loader import Work
from truestep.errors import InputError
from truestep.models.precision import is_coarse
from truestep.objective import Objective
from truestep.parallel.placing import between_steps
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import Scorer
from truestep.scoring.teacher import TeacherStates
from truestep.tasks.base import Context, Options
from truestep.tasks.collated.task import Predicted
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.tasks.sequences.tokenising import Tokenising
from truestep.tasks.teaching.budgeting import BudgetingWithTeacher
from truestep.tasks.teaching.objective import DistillationObjective
from truestep.tasks.teaching.teacher import check_is_apart, fingerprint_of, load_teacher, teacher_source
from truestep.tasks.teaching.vocabulary import check_vocabulary

log = logging.getLogger(__name__)

_OF_PROMPTS_ALONE = ("so there is no answer to train", "no turn is the assistant's")
"""What the errors for rows without an answer say."""


def tokenised(tokenising: Tokenising, args: DistillationConfig, dataset: object, name: str, use: Use) -> ExampleSet:
    """Read the rows as SFT does."""
    recipe = tokenising.recipe(sft_formats(args.dataset_text_field, args.as_chat))
    recipe = replace(
        recipe,
        truncation=replace(recipe.truncation, splits_text=args.truncation_mode == "keep_start"),
        text_field=args.dataset_text_field,
        completion_only=args.completion_only_loss,
        assistant_only=args.assistant_only_loss,
    )
    try:
        return tokenising.examples(dataset, name, "eval" if use == "predict" else use, recipe)
    except InputError as error:
        if not any(it in str(error) for it in _OF_PROMPTS_ALONE):
            raise
        raise InputError(
            f"{error}\nDistillation needs rows with answers, since truestep does not sample them from the student as "
            "TRL does. Give each prompt one: your own, or one that the teacher or the student has written."
        ) from None


class DistillationTask(LanguageModelTask[DistillationConfig]):
    name, objective_class, budgeting_class = "distillation", DistillationObjective, BudgetingWithTeacher
    applies_weights, balances_experts = True, False

    def __init__(self, context: Context, model: object, teacher_model: object, **loading: Any) -> None:
        super().__init__(context, model, **loading)
        lm, self._given = self.lm, teacher_model if isinstance(teacher_model, nn.Module) else None
        self._source = teacher_source(teacher_model, self.args, self.precision.device)
        check_vocabulary(lm.sources[0], lm.tokenizer, self._source)
        lm.tokenising = Tokenising(lm.tokenizer, self.args, [*lm.sources, self._source])  # rows must fit both models
        self._teacher: Scorer | None = None

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        examples = tokenised(self.lm.tokenising, self.args, dataset, name, use)
        if use == "train":
            log.info("The student is distilled on the text that the rows give. Unlike in TRL, it samples no answers.")
        return examples

    def metric_names(self) -> Sequence[str]:
        return "loss", "aux_loss", "entropy"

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
