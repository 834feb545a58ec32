"""A method that is one task in one file gets all that the built-in ones have."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import truestep
from support.models import tiny_model
from support.oracle import flat_gradient, flat_weights, gap, token_log_probs
from support.processes import values
from support.runs import PLAIN, ForwardWatcher, GradientWatcher, StopAt, history
from support.text import rows, tokenizer
from support.unlikelihood import (
    ANSWERS,
    UnlikelihoodConfig,
    UnlikelihoodObjective,
    UnlikelihoodTask,
    UnlikelihoodTrainer,
)
from truestep.data.examples import TokenSequence
from truestep.objective import Sums, Term

ROWS = [
    {"prompt": it["prompt"][:-1], "good": " " + it["chosen"], "bad": " " + it["rejected"], "worse": " " + other["text"]}
    | {"weight": 1 + number % 4}
    for number, (it, other) in enumerate(zip(rows("pair", 11), rows("text", 11, seed=1), strict=True))
]


def build(task=UnlikelihoodTask, callbacks=(), eval_dataset=None, data=ROWS, **settings):
    args = UnlikelihoodConfig("out", **(PLAIN | {"global_batch_size": 5, "learning_rate": 0.01} | settings))
    kind = type("Trainer", (UnlikelihoodTrainer,), {"task_class": task})
    data = {"train_dataset": data, "eval_dataset": eval_dataset}
    return kind(tiny_model(), args, processing_class=tokenizer(), callbacks=callbacks, **data)


def gradients(task=UnlikelihoodTask, **settings):
    build(task, [watcher := GradientWatcher()], **settings).train()
    return watcher.gradients


def sequences_of(row):
    tok = tokenizer()
    prompt = tok(row["prompt"])["input_ids"]
    return [prompt + tok(row[it])["input_ids"] + [tok.eos_token_id] for it in ANSWERS], len(prompt)


def plain_loss(model, step, mean_weight):
    losses = []
    for row in step:
        sequences, first = sequences_of(row)
        good, *others = (token_log_probs(model, ids, first) for ids in sequences)
        unlikely = -sum(torch.log(1 - it.exp()).sum() for it in others)
        losses.append(row["weight"] / mean_weight * (-good.sum() + 0.5 * unlikely))
    return torch.stack(losses).mean()


def plain_gradients(loss_of, steps=(ROWS[:5], ROWS[5:10], ROWS[10:])):
    model, found, seen = tiny_model(), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in steps:
        seen += [row["weight"] for row in step]
        optimizer.zero_grad()
        loss_of(model, step, np.mean(seen)).backward()
        found.append(flat_gradient(model))
        optimizer.step()
    return found


def assert_alike(found, expected):
    assert max(gap(*pair) for pair in zip(found, expected, strict=True)) < 1e-5


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@pytest.mark.parametrize("budget", [1, 90, None])
@pytest.mark.slow_unless(lambda layout, budget: layout == "tree" or budget == 90)
def test_it_takes_the_plain_steps_however_they_are_split(layout, budget):
    assert_alike(gradients(layout=layout, max_tokens_per_micro_batch=budget), plain_gradients(plain_loss))


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_take_the_plain_steps(fsdp):
    for found in values(2, lambda _: gradients(fsdp=fsdp)):
        assert_alike(found, plain_gradients(plain_loss))


def test_it_resumes_with_its_state_bit_for_bit():
    settings = {"num_train_epochs": 2, "train_sampling_strategy": "random", "optim": "adamw_torch"}
    (whole := build(**settings)).train()
    build(callbacks=[StopAt(2)], save_strategy="steps", save_steps=2, overwrite_output_dir=True, **settings).train()
    (resumed := build(**settings)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    assert history(resumed) == history(whole)


def test_the_column_that_it_names_is_checked_before_step_1_and_on_resuming():
    with pytest.raises(truestep.InputError, match=r"row 11.*'weight' must be a number"):
        build(data=[*ROWS[:10], ROWS[10] | {"weight": None}]).train()
    build(callbacks=[StopAt(1)], save_strategy="steps", save_steps=1).train()
    with pytest.raises(truestep.InputError, match=r"The data has changed .* 'weight'"):
        build(data=[*ROWS[:10], ROWS[10] | {"weight": 9}]).train(resume_from_checkpoint=True)


def test_its_bad_rows_are_named_its_tokens_are_cached_and_weights_that_it_would_ignore_are_refused(said):
    with pytest.raises(truestep.InputError, match=r"row 2.*field 'worse' is null"):
        build(data=[ROWS[0], ROWS[1] | {"worse": None}])
    build()
    with pytest.raises(truestep.InputError, match="weight_column"):
        build(weight_column="weight")
    build()
    assert "come from the cache" in said()


def test_a_misspelt_unit_is_named():
    class Objective(UnlikelihoodObjective):
        def loss(self, batch):
            return Sums({"loss": Term(batch.scores.log_probs.sum(), "example")})

    with pytest.raises(KeyError, match="averages over 'example'"):
        build(type("Task", (UnlikelihoodTask,), {"objective_class": Objective})).train()


def test_it_evaluates_verifies_and_shares_its_prompts(said):
    run = build(eval_dataset=ROWS[:7], per_device_eval_batch_size=2)
    assert run.evaluate()["eval_loss"] == pytest.approx(plain_loss(tiny_model(), ROWS[:7], 1).item(), rel=1e-5)
    assert [row["same"] for row in run.verify()] == [True] * 4
    forwards = ForwardWatcher(run.model)
    run.train()
    assert sum(forwards.sizes) < sum(
        len(ids) - 1 - 2 * first / 3 + 1 for its, first in map(sequences_of, ROWS) for ids in its
    )
    assert len(history(run, "unlikelihood")) == 3
    assert "does not weight" not in said()


def test_a_step_that_runs_out_of_memory_is_not_collected_again(said):
    def refuse_large(_, __, inputs):
        if torch.is_grad_enabled() and run.state.global_step == 1 and inputs["input_ids"].numel() > 60:
            raise torch.OutOfMemoryError

    run = build(callbacks=[watcher := GradientWatcher()])
    run.model.register_forward_pre_hook(refuse_large, with_kwargs=True)
    run.train()
    assert "Step 2 ran out of memory" in said()
    assert run._task.weights == [row["weight"] for row in ROWS]
    assert_alike(watcher.gradients, plain_gradients(plain_loss))


class Sampling(UnlikelihoodTask):
    """Its worst answer is drawn from the model, as the model is at that step."""

    def collect(self, examples, *, training):
        def with_a_sample(example):
            prompt = torch.tensor(example.sequences[0].ids[: example.sequences[0].targets[0]]).long()[None]
            ids = self.model.generate(prompt, do_sample=True, max_new_tokens=3, min_new_tokens=3, pad_token_id=1)[0]
            sample = TokenSequence(ids.numpy(), np.arange(len(ids)) >= prompt.numel())
            return replace(example, sequences=(*example.sequences[:2], sample))

        return super().collect(list(map(with_a_sample, examples)), training=training)


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_a_task_that_samples_from_its_model_takes_the_same_steps_on_two_processes(fsdp):
    alone = gradients(Sampling)
    assert gap(alone[0], plain_gradients(plain_loss)[0]) > 1e-3
    for found in values(2, lambda _: gradients(Sampling, fsdp=fsdp, overwrite_output_dir=True)):
        assert_alike(found, alone)


def test_a_task_may_replace_the_sampler():
    class HeaviestTwice:
        steps_per_epoch = 2

        def indices(self, epoch, position):
            return [3, 3, position]

    class Task(UnlikelihoodTask):
        def sampler(self, examples):
            return HeaviestTwice()

    steps = [[ROWS[3], ROWS[3], ROWS[position]] for position in range(2)]
    assert_alike(gradients(Task), plain_gradients(plain_loss, steps))


class Values(NamedTuple):
    values: torch.Tensor


@dataclass(frozen=True)
class LastState:
    """A scalar for each sequence, as a reward model has."""

    reads_every_token = True

    def __call__(self, states, sequences, places):
        return Values(states[[int(at[-1]) for at in places], 0])


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_a_task_may_replace_the_head(layout):
    class Objective(UnlikelihoodObjective):
        head = LastState()

        def loss(self, batch):
            losses = -batch.scores.values.view(-1, 3).log_softmax(dim=1)[:, 0]
            return Sums({"loss": Term(losses.sum(), "examples")})

    class Task(UnlikelihoodTask):
        objective_class = Objective

    def plain(model, step, _):
        every = [ids for row in step for ids in sequences_of(row)[0]]
        last = torch.stack([model.model(torch.tensor([ids])).last_hidden_state[0, -1, 0] for ids in every])
        return -last.view(-1, 3).log_softmax(dim=1)[:, 0].mean()

    assert_alike(gradients(Task, layout=layout, max_tokens_per_micro_batch=70), plain_gradients(plain))
    assert all(row["same"] for row in build(Task, layout=layout).verify())


def test_the_public_trainers_are_at_most_three_of_our_classes_deep():
    for kind in (truestep.Trainer, truestep.SFTTrainer, truestep.DPOTrainer):
        assert sum(it.__module__.startswith("truestep") for it in kind.__mro__) <= 3
