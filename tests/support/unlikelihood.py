"""A whole method in one file: weighted unlikelihood training (Welleck et al. 2019), on three sequences an example.

A row has a `prompt`, a `good` answer, two answers to avoid, and a `weight`.
"""

from dataclasses import dataclass, replace
from functools import partial

from truestep.config.language_model import LanguageModelArguments
from truestep.config.values import setting
from truestep.data.formats.catalog import completions_format
from truestep.objective import Sums, Term, summed
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.task import LanguageModelTask
from truestep.trainers.base import BaseTrainer

ANSWERS = ("good", "bad", "worse")


@dataclass(kw_only=True)
class UnlikelihoodConfig(LanguageModelArguments):
    alpha: float = setting(0.5, "The weight of the answers to avoid.", least=0)


class UnlikelihoodObjective(SequenceObjective):
    def loss(self, batch):
        log_probs = batch.scores.log_probs
        likely = -batch.by_sequence(log_probs).sum(dim=1).view(-1, 3)[:, 0]
        unlikely = -batch.by_sequence((-log_probs.expm1()).log()).sum(dim=1).view(-1, 3)[:, 1:].sum(dim=1)
        losses = batch.column("scale") * (likely + self.args.alpha * unlikely)
        return Sums({"loss": Term(losses.sum(), "examples")}, {"unlikelihood": summed(unlikely)})

    @property
    def splitter(self):
        return replace(super().splitter, sequences_per_example=3)


class UnlikelihoodTask(LanguageModelTask):
    """A row's weight counts relative to the mean of all that training has drawn so far."""

    name, objective_class, columns = "unlikelihood", UnlikelihoodObjective, ("weight",)

    def __init__(self, context, model):
        super().__init__(context, model)
        self.weights = []

    def examples(self, dataset, name, use):
        recipe = replace(self.lm.tokenising.recipe([completions_format(*ANSWERS)]), needs_every_sequence=True)
        return self.lm.tokenising.examples(dataset, name, use, recipe)

    def collect(self, examples, *, training):
        drawn = [example.fields["weight"] for example in examples]
        self.weights += drawn if training else []
        mean = sum(self.weights) / len(self.weights) if self.weights else 1
        return [replace(it, fields={"scale": weight / mean}) for it, weight in zip(examples, drawn, strict=True)]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class UnlikelihoodTrainer(BaseTrainer):
    task_class, _config_class = UnlikelihoodTask, UnlikelihoodConfig

    def __init__(self, model, args, **more):
        super().__init__(partial(self.task_class, model=model), args, **more)
