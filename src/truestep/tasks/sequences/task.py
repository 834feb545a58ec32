"""What the methods share that train a causal language model on token sequences."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from truestep.checkpoint.finding import Checkpoint
from truestep.config.language_model import LanguageModelArguments
from truestep.data.examples import Example
from truestep.data.sampling import Sampler, StepOrder
from truestep.data.sets import ExampleSet, Prepared, checksum
from truestep.distributed.agreement import require_same
from truestep.engine.comparison import Variant
from truestep.engine.loader import Loader, Work
from truestep.engine.memory import MemoryPlan
from truestep.engine.schedule import Schedule
from truestep.errors import InputError, refuse_unsupported
from truestep.models.frozen import rounded_weights
from truestep.models.kinds import without_compiling
from truestep.models.modes import DropoutSwitch
from truestep.models.precision import Precision
from truestep.objective import Objective
from truestep.parallel.placing import between_steps
from truestep.randomness import seeded
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import Planner
from truestep.scoring.reference.earlier_policy import EarlierPolicy
from truestep.scoring.reference.identity import Digests
from truestep.scoring.reference.in_run import ReferenceInRun
from truestep.scoring.reference.scores import Reference, ReferenceSettings
from truestep.scoring.scorer import Scorer
from truestep.scoring.trial import Ids
from truestep.tasks.base import Checkpointing, Context, Options, Task
from truestep.tasks.sequences.budgeting import Budgeting
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.splitter import SequenceSplitter
from truestep.tasks.sequences.user_loss import check_columns, dry_run

log = logging.getLogger(__name__)

Args = TypeVar("Args", bound=LanguageModelArguments)
NO_REFERENCE = "This loss_type needs a reference, but the trainer was built without one. Build a new one."
_UNBOUNDED = 2**62
_ROWS_PROBED = 4


class LanguageModelTask(Task[Args]):
    """Gives a method the tree, a plan for memory, evaluation, `verify` and, if it asks for one, a cached reference.

    A subclass sets `objective_class` and defines `examples`. `loading` goes to `CausalLM`.
    """

    objective_class: type[SequenceObjective[Args]] = SequenceObjective
    budgeting_class: type[Budgeting] = Budgeting
    balances_experts = True
    columns: tuple[str, ...] = ()
    """The numeric columns that the method reads. Every row must have them, and a resumed run the same values."""
    applies_weights = False
    """Whether the method reads `weight_column`, which is refused otherwise."""
    takes_virtual_tokens = False
    """Whether the method can train an adapter that adds tokens, which a tree has no place for."""

    def __init__(self, context: Context, model: object, **loading: Any) -> None:
        super().__init__(context)
        if not self.applies_weights:
            refuse_unsupported(f"{self.name} does not weight rows", weight_column=self.args.weight_column)
        self.lm = CausalLM(model, context.trainer.processing_class, self.args, self.precision, **loading)
        context.trainer.processing_class = self.lm.processing_class
        self.lm.tokenising.defers_numbers |= bool(self.columns)
        self.reference: Reference | None = None
        self._scorer: Scorer | None = None
        self._room: int | None = None
        self._remarks: set[str] = set()

    @property
    def trains_own_loss(self) -> bool:
        """Whether the method trains a loss that the model computes itself, where it has one."""
        return False

    @property
    def may_round(self) -> bool:
        """Whether frozen weights may be held in bf16."""
        return True

    @property
    def scores_as_it_goes(self) -> bool:
        """Whether steps may bring the reference sequences that the dataset does not have."""
        return self.collects

    def reference_settings(self) -> ReferenceSettings | None:
        """Ask for a reference: the `ref_model`, or else the model as it was given. By default, only a `ref_model`."""
        return ReferenceSettings() if len(self.lm.sources) > 1 else None

    def also_scored(self, examples: Prepared, schedule: Schedule | None) -> list[Example]:
        """List what the reference is to score ahead besides the examples: for a run's steps, or for an evaluation."""
        return []

    def objective(self) -> SequenceObjective[Args]:
        """Build the objective for the settings and the model as they are now."""
        args, settings = self.args, self.reference_settings()
        scorer = self.current_scorer()
        if settings:
            if self.reference is None:
                raise InputError(NO_REFERENCE)
            self.reference.args, self.reference.settings = args, settings
            self.reference.follow(scorer)
        dropout = DropoutSwitch(self.model) if getattr(args, "disable_dropout", False) else None
        reference = self.reference if settings else None
        budget = args.max_tokens_per_micro_batch
        return self.objective_class(scorer, args, budget, reference, self.router_loss, dropout)

    def current_scorer(self) -> Scorer:
        """Return the scorer, after probing the model again if it has been changed."""
        earlier = self._scorer if self._scorer and self._scorer.was_probed_on(self.model) else None
        if self.reference and not earlier:
            raise InputError(
                "trainer.model was replaced, or its head was, after the trainer had measured it. Build a new one."
            )
        self._scorer = self.lm.prober.probed(self.model, earlier=earlier, rows=self._some_rows)
        return self._scorer

    def set_up(self) -> None:
        settings = self.reference_settings()
        digests: Digests | None = {} if settings and len(self.lm.sources) == 1 else None
        with self.context.display.tidy():
            self.attach_model(model := self.lm.load(digests, may_round=self.may_round))
            self._scorer = self.current_scorer()
            if settings:
                with between_steps(model):
                    in_fp32 = bool(settings.sync_steps) or not self.may_round
                    frozen = self.lm.reference(self._scorer, digests or {}, self.place, in_fp32)
                self.reference = Reference(frozen, self.args, settings, self.processes)
        self.objective()  # which may refuse a setting, now that the model is known

    def attach_model(self, model: nn.Module) -> None:
        if not self.takes_a_compiled_model:
            model = without_compiling(model, "model")  # which a script may have assigned
        tags = getattr(self.context.trainer, "_tag_names", [self.name])
        self.lm.make_ready(model, list(tags), takes_virtual_tokens=self.takes_virtual_tokens)
        super().attach_model(model)

    @property
    def takes_a_compiled_model(self) -> bool:
        return False

    def load_as(self, class_name: str | None) -> None:
        if self.lm.turn_to_language_model(class_name):
            self.reference = self._scorer = None
            self.set_up()

    def lay_out_as(self, checkpoint: Checkpoint) -> None:
        if self._scorer and self._scorer.planner.mixing and self.lm.prober.keep_padded(checkpoint):
            self._scorer = self.lm.prober.probed(self.model, rows=self._some_rows)

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        objective, read = self.objective(), self.columns_read(self.train_set, warns=True)
        check_columns(read, "train_dataset", self.train_set.statistics)
        for name, examples in self.context.eval_sets.items():
            check_columns(read, f"eval_dataset {name}".strip(), examples.statistics)
        self._name_a_loss_left_out(objective.scorer)
        for _, name, rate in () if objective.dropout else DropoutSwitch(self.model).besides_dropout()[:1]:
            log.info(f"{name}={rate} makes training random. As with dropout, the draws follow the split.")
        findings: dict[str, object] = {"layout": asdict(objective.scorer.planner), **self.lm.findings}
        if objective.reference:
            findings["reference"] = objective.reference.model.fingerprint
        return objective, findings

    def columns_read(self, examples: ExampleSet, *, warns: bool = False) -> set[str]:
        """Name the columns that are read: the method's, the weights, and those that a user's loss asks for."""
        found = dry_run(self.objective(), examples, warns=warns) if self.args._has_user_loss else ()
        return {*self.columns, *filter(None, [self.args.weight_column]), *found}

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        identity, examples = super().identity(checkpoint), self.train_set
        checksums = {f"the checksum of {it!r}": checksum(examples, it) for it in sorted(self.columns_read(examples))}
        require_same(self.processes, "data", checksums)
        identity["data"] |= checksums
        return identity | ({"reference": {"fingerprint": it.fingerprint(checkpoint)}} if (it := self._in_run) else {})

    def before_steps(self, schedule: Schedule, checkpoint: Checkpoint | None) -> None:
        if not (in_run := self._in_run):
            return
        in_run.begin(checkpoint)
        settings, display, train_set = in_run.reference.settings, self.context.display, self.train_set
        if settings.sync_steps:
            return
        precomputes = settings.precomputes and isinstance(train_set, Prepared)
        if settings.precompute and not precomputes:
            log.warning("precompute_ref_log_probs has no effect on a stream, whose rows are scored as they come.")
        with display.tidy():
            if precomputes and isinstance(train_set, Prepared):
                count = train_set.count or 0
                takes_all = settings.precompute or not isinstance(schedule.sampler, StepOrder)  # or asking would draw
                examples = train_set.fetch(list(range(count)) if takes_all else schedule.reached(count))
                examples += self.also_scored(train_set, schedule)
                examples += [example for it in self.context.eval_sets.values() for example in self._all_of(it)]
                in_run.reference.precompute(examples, display.counter)
            is_replaced = Path(self.lm.sources[-1].name).resolve() == self.args._folder.resolve()
            has_own_loader = not hasattr(schedule.sampler, "indices")
            is_needed = not precomputes or self.scores_as_it_goes or has_own_loader
            in_run.store_and_release(is_needed=is_needed, is_source_replaced=is_replaced)

    def plan_memory(self, stored: MemoryPlan | None, checkpointing: Checkpointing) -> MemoryPlan | None:
        if stored:
            plan = stored._replace(checkpointing=stored.checkpointing and not self.args._refuses_checkpointing)
            remark = ", with activation checkpointing" if plan.checkpointing else ""
            log.info(f"Memory: as in the checkpoint, micro-batches of at most {plan.room:,} tokens{remark}.")
        else:
            objective, optimizer = self.objective(), self.context.trainer.optimizer
            plan = self.budgeting_class(objective, optimizer, self.train_set, self.processes, checkpointing).plan()
        self._room = plan.room  # which evaluations keep to as well
        return plan

    def loader(self, examples: ExampleSet, sampler: Sampler, objective: Objective, *, training: bool) -> Loader:
        loader = super().loader(examples, sampler, objective, training=training)
        if isinstance(loader.splitter, SequenceSplitter):
            loader.splitter = replace(loader.splitter, room=self._room)
        return loader

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        if not isinstance(objective, SequenceObjective) or (scorer := self.current_scorer()) is objective.scorer:
            return objective
        dropout = objective.dropout and DropoutSwitch(self.model)  # of any new layers too
        changed = replace(objective, scorer=scorer, dropout=dropout)
        if scorer.own_loss != objective.scorer.own_loss:
            self._name_a_loss_left_out(scorer)
        return changed

    def after_step(self, step: int) -> None:
        if in_run := self._in_run:
            in_run.after_step(step)

    def add_to_checkpoint(self, folder: Path) -> None:
        if in_run := self._in_run:
            in_run.add_to_checkpoint(folder)

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        with self.evaluating(examples, generation) as objective:
            return self.evaluate_objective(examples, objective, _UNBOUNDED if objective.couples_a_step else None)

    @contextmanager
    def evaluating(self, examples: ExampleSet, generation: Options) -> Iterator[SequenceObjective[Args]]:
        """Check an eval set, and have the reference score it."""
        refuse_unsupported(f"{self.name.upper()}'s evaluation makes no predictions", **generation)
        objective, display = self.objective(), self.context.display
        check_columns(self.columns_read(examples), "the eval set", examples.statistics)
        self.warn_if_compared_with_itself()
        if (reference := objective.reference) and reference.settings.precomputes:
            with display.tidy():
                reference.precompute(self._all_of(examples), display.counter)
        yield objective
        if reference and reference.settings.sync_steps:
            reference.forget()

    def variants(self, examples: list[Any]) -> Iterator[Variant]:
        objective, args = self.objective(), self.args
        layout, own = objective.scorer.planner.layout, objective.reference
        plain = partial(_plain, with_own_logits=isinstance(objective.head, VocabularyHead))
        variants: list[tuple[str, Callable[[Scorer], Scorer], int | None]] = [
            ("plain: a sequence at a time", plain, 1),
            (f"{layout}, whole", _without_autocast, _UNBOUNDED),
            (f"{layout}, split as configured", _without_autocast, args.max_tokens_per_micro_batch),
            (f"{layout}, an example at a time", _without_autocast, 1),
        ]
        # A reference that is rounded cannot score finely enough to be compared with itself.
        scored_once = Reference(own.model, args, own.settings, self.processes) if own and own.model.is_rounded else None
        for name, change, budget in variants:
            reference = scored_once or (own and Reference(own.model, args, own.settings, self.processes, change))
            changed = replace(objective, scorer=change(objective.scorer), reference=reference, token_budget=budget)
            yield Variant(name, changed, changed.splitter(examples, args.per_device_train_batch_size))

    def warn_if_compared_with_itself(self) -> None:
        """Warn before an evaluation whose figures are the same for any model, however well it was trained."""
        if not (self.reference and self.reference_settings()) or self.reference.model.has_begun:
            return
        if isinstance(reference := self.reference.model, EarlierPolicy):
            cause = "there is no ref_model and this trainer has not trained" if reference.is_the_policy else ""
        else:
            names = {None if it.is_loaded else os.path.realpath(it.name) for it in self.lm.sources}
            cause = "ref_model is the model" if len(names) == 1 and None not in names else ""
        if cause:
            self.say_once(
                f"The model is compared with itself, since {cause}. So what is measured against the reference "
                "(implicit rewards, their accuracy and loss, the KL) says nothing of it. For a finished model, pass "
                "the one that it started from as ref_model, or run `truestep eval --model M --baseline B`.",
                logging.WARNING,
            )

    def say_once(self, remark: str, level: int = logging.INFO) -> None:
        if remark not in self._remarks:
            self._remarks.add(remark)
            log.log(level, remark)

    def _some_rows(self) -> list[Ids]:
        dataset = self.context.train_set
        # Once training has begun, a stream would lose the rows that are read from it here.
        if dataset is None or (self._scorer and not isinstance(dataset, Prepared)):
            return []
        with seeded(0):
            examples = dataset.sample(_ROWS_PROBED)
        return [it.ids for example in examples for it in getattr(example, "sequences", ())][:_ROWS_PROBED]

    def _name_a_loss_left_out(self, scorer: Scorer) -> None:
        if (own := scorer.own_loss) and own.differs and not self.trains_own_loss:
            log.warning(
                f"The model has a loss of its own ({own.source}), which is not trained: with these settings, "
                f"{self.name.upper()} computes its loss from the logits alone."
            )

    @property
    def _in_run(self) -> ReferenceInRun | None:
        reference = self.reference if self.reference_settings() else None
        return ReferenceInRun(reference, self.model, self.args._folder) if reference else None

    def _all_of(self, examples: ExampleSet) -> list[Example]:
        """Fetch all that the reference scores of an eval set. A stream's examples are scored as they come."""
        if not isinstance(examples, Prepared):
            return []
        return examples.fetch(list(range(examples.count or 0))) + self.also_scored(examples, None)


def _without_autocast(scorer: Scorer) -> Scorer:
    """Turn autocast off, unless frozen weights are held in bf16 and need it."""
    return scorer if rounded_weights(scorer.model) else replace(scorer, precision=Precision(scorer.precision.device))


def _plain(scorer: Scorer, *, with_own_logits: bool) -> Scorer:
    """Make a scorer that uses the model's own layers and attention."""
    head = VocabularyHead.of_logits(scorer.head.vocabulary_size) if with_own_logits else scorer.head
    planner = Planner("alone", rope_limit=scorer.planner.rope_limit)
    return Scorer(scorer.model, head, planner, _without_autocast(scorer).precision, images=scorer.images)
