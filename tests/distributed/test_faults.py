"""Whatever goes wrong on one process ends all of them, and says where and why."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights
from support.processes import outcomes, values
from support.runs import trainer
from support.tasks import pad, task
from support.text import rows, token_rows
from truestep import InputError, NonFiniteError, Trainer, TruestepError
from truestep.distributed import group
from truestep.distributed.joining import join

ddp_and_fsdp = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


class At(TrainerCallback):
    """Acts before step 2."""

    def __init__(self, act):
        self.act = act

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 1:
            self.act(model)


@pytest.fixture
def _reports_soon(monkeypatch):
    """For a test in which a failure cannot be reported in an exchange, however long that is tried."""
    monkeypatch.setattr(group, "_SECONDS_TO_REPORT", 0.5)


def fail(*_):
    raise ValueError("the disk is on fire")


def run_with(rank, faulty, act, **options):
    return trainer("sft", token_rows("sft", 24), global_batch_size=6, callbacks=[At(act)] * (rank == faulty), **options)


@ddp_and_fsdp
@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.slow_unless(lambda faulty, fsdp: faulty == fsdp)
def test_an_exception_is_raised_on_all_and_they_can_go_on(faulty, fsdp):
    def train(rank):
        run = run_with(rank, faulty, fail, fsdp=fsdp)
        with pytest.raises((ValueError, TruestepError)) as caught:
            run.train()
        run.save_model()
        return caught.value

    errors = values(3, train)
    assert errors.pop(faulty).__notes__ == [f"This is rank {faulty} of 3."]
    assert list(map(str, errors)) == [f"Rank {faulty} failed: ValueError: the disk is on fire"] * 2
    assert Path("out/model.safetensors").exists()


@ddp_and_fsdp
@pytest.mark.usefixtures("_reports_soon")
def test_an_exception_while_the_others_wait_for_gradients(fsdp):
    def fail_in_backward(model):
        model.model.norm.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)

    first, second = outcomes(2, lambda rank: run_with(rank, 1, fail_in_backward, fsdp=fsdp).train())
    assert str(first.error) == "Rank 1 failed: ValueError: the disk is on fire"
    assert isinstance(second.error, ValueError)


def test_a_failure_that_names_its_rank_is_passed_on_as_it_is():
    def send(rank):
        with join().calling("a call"):
            join().gather("a value", (lambda: None) if rank else None)

    assert all(str(it.error).startswith("Rank 1 cannot pickle a value") for it in outcomes(2, send))


@pytest.mark.parametrize(("faulty", "fsdp"), [(0, False), (1, False), (2, True)])
@pytest.mark.slow_unless(lambda faulty: faulty != 1)
def test_a_killed_process_is_named(faulty, fsdp):
    results = outcomes(
        3, lambda rank: run_with(rank, faulty, lambda _: os.kill(os.getpid(), signal.SIGKILL), fsdp=fsdp).train()
    )
    assert results.pop(faulty).exit_code == -signal.SIGKILL
    assert [str(it.error) for it in results] == [f"Rank {faulty} was killed, or crashed."] * 2


def test_a_process_that_is_stuck_is_ended_when_another_is_killed(monkeypatch):
    monkeypatch.setattr(group, "_SECONDS_TO_STOP", 1)
    acts = [lambda _: time.sleep(600), lambda _: os.kill(os.getpid(), signal.SIGKILL)]
    stuck, _ = outcomes(2, lambda rank: run_with(rank, rank, acts[rank]).train())
    assert stuck.exit_code == 1
    assert "rank 0 stops. Rank 1 was killed" in stuck.stderr


def test_a_process_that_does_not_come_is_waited_for_until_the_timeout():
    first, _ = outcomes(2, lambda rank: run_with(rank, 1, lambda _: time.sleep(5), ddp_timeout=1.5).train())
    assert "ddp_timeout" in str(first.error)


@ddp_and_fsdp
def test_a_nan_on_one_process_reaches_no_weight_and_its_row_is_named(fsdp):
    def train(_):
        it = task("regression")
        it.rows[2]["labels"] = float("nan")
        options = {"data_collator": pad, "global_batch_size": 2, "per_device_train_batch_size": 1, "fsdp": fsdp}
        run = trainer("any", it.rows, it.model, **options)
        with pytest.raises(NonFiniteError) as caught:
            run.train()
        return str(caught.value), flat_weights(run.model).isfinite().all(), run.state.global_step

    for message, is_finite, steps in values(2, train):
        assert "The loss of step 2, on rank 1, is not finite" in message
        assert "It comes from: train_dataset, row 3 (index 2)." in message
        assert (is_finite, steps) == (True, 1)


@ddp_and_fsdp
@pytest.mark.slow_unless(lambda fsdp: fsdp)
def test_a_nan_in_evaluation(fsdp):
    def evaluate(_):
        it = task("regression")
        it.rows[3]["labels"] = float("nan")
        trainer("any", None, it.model, data_collator=pad, per_device_eval_batch_size=2, fsdp=fsdp).evaluate(it.rows)

    for outcome in outcomes(2, evaluate):
        assert isinstance(outcome.error, NonFiniteError)
        assert "on rank 1 is not finite" in str(outcome.error)
        assert "row 4 (index 3)" in str(outcome.error)


@ddp_and_fsdp
@pytest.mark.slow_unless(lambda fsdp: fsdp)
def test_a_metric_that_breaks_on_one_process_does_not_cost_the_run(fsdp):
    def train(rank):
        it = task("sequence classification")
        options = {"eval_dataset": it.rows, "eval_strategy": "epoch", "save_strategy": "steps", "fsdp": fsdp}
        options |= {"max_steps": 5, "compute_metrics": fail if rank else lambda _: {}}
        trainer("any", it.rows, it.model, data_collator=pad, **options).train()

    assert all("the disk is on fire" in str(it.error) for it in outcomes(2, train))
    assert Path("out/checkpoint-1/model.safetensors").exists()


def changed(data, rank):
    return [*data[:-1], data[0]] if rank else data


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda rank: trainer("sft", rows("text", 4), learning_rate=1 + rank),
            "learning_rate is 1.0 on rank 0 and 2.0 on",
        ),
        (
            lambda rank: trainer("sft", rows("text", 4 + rank)),
            "number of rows in train_dataset is 4 on rank 0 and 5 on",
        ),
        (lambda rank: trainer("dpo", changed(rows("pair", 99), rank)), "different data: the digest of train_dataset"),
        (
            lambda rank: trainer("any", changed(token_rows("sft", 99), rank)),
            "different data: the digest of train_dataset",
        ),
        (lambda rank: trainer("any", iter(token_rows("sft", 9)[rank:]), max_steps=1), "different data: the digest of"),
        (lambda rank: trainer("sft", rows("text", 4), tiny_model(num_hidden_layers=1 + rank)), "different models"),
        (lambda rank: trainer("sft", [{"text": 5}]), "train_dataset, row 1"),
    ],
)
def test_differences_and_mistakes_are_told_to_all_before_step_1(build, message):
    for outcome in outcomes(2, build):
        assert isinstance(outcome.error, InputError)
        assert message in str(outcome.error)


def test_a_call_that_only_one_process_makes_is_an_error_not_a_hang():
    def main(rank):
        run = trainer("sft", rows("text", 4), eval_dataset=rows("text", 2))
        run.train() if rank else run.evaluate()

    for outcome in outcomes(2, main):
        assert "rank 0 has come to the start of `evaluate`, but rank 1 to the start of `train`" in str(outcome.error)


def test_shards_that_train_through_different_layers_are_an_error_not_a_hang():
    class Twice(Trainer):
        def compute_loss(self, model, inputs, **_):
            return sum(model(**inputs).loss for _ in range(1 + self.is_in_a_step * torch.distributed.get_rank()))

    def train(_):
        it = task("causal LM")
        starts = At(lambda _: setattr(run, "is_in_a_step", True))
        run = trainer(
            "any", it.rows, it.model, Twice, data_collator=pad, global_batch_size=4, callbacks=[starts], fsdp=True
        )
        run.is_in_a_step = False
        run.train()

    assert all("out of step" in str(it.error) for it in outcomes(2, train))


@pytest.mark.parametrize(
    ("leave", "message"), [(fail, "Rank 1 failed: ValueError: the disk"), (int, "Rank 1 has ended")]
)
def test_a_process_that_leaves_between_calls(leave, message):
    def main(rank):
        run = trainer("sft", rows("text", 4))
        leave() if rank else run.train()

    assert message in str(outcomes(2, main)[0].error)


def test_a_process_that_never_starts():
    first, _ = outcomes(2, lambda rank: rank or trainer("sft", None, ddp_timeout=1))
    assert "The rendezvous of 2 ranks failed" in str(first.error)


def test_a_fault_early_in_a_long_evaluation_still_leaves_a_checkpoint():
    class Slow(TrainerCallback):
        def on_prediction_step(self, args, state, control, **_):
            time.sleep(2 * state.is_world_process_zero)

    def train(_):
        it = task("regression")
        broken = [it.rows[0], it.rows[1] | {"labels": float("nan")}, *it.rows * 3]
        options = {"eval_dataset": broken, "eval_strategy": "epoch", "save_strategy": "epoch", "callbacks": [Slow()]}
        trainer("any", it.rows, it.model, data_collator=pad, per_device_eval_batch_size=1, **options).train()

    assert [type(it.error) for it in outcomes(2, train)] == [NonFiniteError] * 2
    assert Path("out/checkpoint-1/model.safetensors").exists()
