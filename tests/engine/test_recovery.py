"""Running out of memory, and steps that are not finite."""

from pathlib import Path

import pytest
import torch

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import outcomes, values
from support.runs import StopAt, history, trainer
from support.tasks import pad, task
from support.text import token_rows
from truestep import TruestepError
from truestep.versions import is_checkpointing


def with_room_for(tokens, model=None, in_backward=False):
    """A larger pass asks the real allocator for more than there is, unless its activations are checkpointed."""
    model = model or tiny_model()

    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def see(_, __, states):
        room = tokens * (2 if is_checkpointing(model) else 1)
        if states.requires_grad and model.training and states.shape[:2].numel() > room:
            states.register_hook(exhaust) if in_backward else exhaust()

    model.model.norm.register_forward_hook(see)
    return model


def train(objective, model, **options):
    options = {"global_batch_size": 8, "num_train_epochs": 2, **options}
    if objective == "any":  # to one length, so that rows which are cut from a batch are those that it would collate
        filler = {"input_ids": [0] * 30, "labels": [0] * 30}
        options["data_collator"] = lambda rows: {name: it[1:] for name, it in pad([filler, *rows]).items()}
    rows = token_rows("dpo" if objective == "dpo" else "sft", 16)
    rows.sort(key=lambda row: -len(row.get("input_ids", ())))  # as a step is sorted
    run = trainer(objective, rows, model, **options)
    run.train()
    return run


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
def test_the_same_step_is_taken_in_smaller_parts_and_that_is_remembered(objective, in_backward, said):
    expected, found = train(objective, tiny_model()), train(objective, with_room_for(60, in_backward=in_backward))
    assert gap(flat_weights(found.model), flat_weights(expected.model)) < 1e-6
    assert history(found) == pytest.approx(history(expected), rel=1e-5)
    assert "Step 1 ran out of memory. It is taken again" in said()
    assert said().count("ran out of memory") < 4


def test_the_random_state_is_restored_and_a_resumed_run_remembers(said):
    def noisy():
        return with_room_for(60, tiny_model(attention_dropout=0.3))

    found = train("any", noisy(), max_steps=1)
    assert "at most 2 rows" in said()
    fits = train("any", tiny_model(attention_dropout=0.3), max_steps=1, per_device_train_batch_size=2)
    assert history(found) == history(fits)

    unbroken = train("sft", noisy())
    train("sft", noisy(), save_strategy="steps", save_steps=2, callbacks=[StopAt(2)])
    before = said().count("ran out of memory")
    resumed = train("sft", noisy(), resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(unbroken.model))
    assert said().count("ran out of memory") == before


def test_at_one_example_activations_are_checkpointed_and_then_it_is_named(said):
    run = train("sft", with_room_for(15))
    assert "with activation checkpointing" in said()
    assert not is_checkpointing(run.model)
    assert gap(flat_weights(run.model), flat_weights(train("sft", tiny_model()).model)) < 1e-6
    with pytest.raises(
        TruestepError, match=r"Step 1 ran out of memory on train_dataset, row \d+ \(index \d+\), .* Lower max_length"
    ):
        train("sft", with_room_for(3))


def test_a_loss_that_couples_examples_is_never_halved(said):
    def coupled(outputs, labels, num_items_in_batch):
        return outputs.logits[:, 6].mean(dim=0).square().mean()

    with pytest.raises(TruestepError, match="ran out of memory"):
        train("any", with_room_for(60), compute_loss_func=coupled, loss_averages_over="examples")
    assert "micro-batches of at most" not in said()


@pytest.mark.parametrize("in_backward", [False, True])
def test_one_process_of_ddp_runs_out(in_backward):
    def on(rank):
        return flat_weights(train("sft", with_room_for(35 if rank else 999, in_backward=in_backward)).model)

    first, second = values(2, on)
    assert torch.equal(first, second)
    assert gap(first, flat_weights(train("sft", tiny_model()).model)) < 1e-6


def test_under_fsdp_all_stop_and_the_examples_are_named():
    for outcome in outcomes(2, lambda rank: train("sft", with_room_for(35 if rank else 999), fsdp=True)):
        assert "Rank 1, in step 1, ran out of memory on train_dataset, row" in str(outcome.error)


@pytest.mark.parametrize(("size", "options"), [(1, {}), (1, {"fp16": True}), (2, {}), (2, {"fsdp": True})], ids=str)
def test_non_finite_steps_can_be_skipped_and_are_counted(size, options):
    def weights(broken, **more):
        it = task("regression")
        data = (
            [*it.rows[:2], it.rows[2] | {"labels": float("nan")}, *it.rows[3:]] if broken else it.rows[:2] + it.rows[4:]
        )
        run = trainer(
            "any", data, it.model, data_collator=pad, global_batch_size=2, learning_rate=0.01, **options, **more
        )
        run.train()
        return flat_weights(run.model), history(run, "skipped_steps")

    found, counts = values(size, lambda _: weights(True, skip_non_finite_steps=True))[0]
    assert counts == [0, 1, 1, 1]
    assert gap(found, weights(False)[0]) < 1e-6


def failing_without_gradients(tokens, model, message):
    def see(_, __, states):
        if not torch.is_grad_enabled() and states.shape[:2].numel() > tokens:
            raise RuntimeError(message)

    model.model.norm.register_forward_hook(see)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        ("sft", {}, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        ("dpo", {"precompute_ref_log_probs": False}, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        ("dpo", {"loss_type": "aot"}, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        ("any", {"data_collator": pad}, "CUDA out of memory"),
    ],
    ids=["sft", "reference", "aot", "any"],
)
def test_evaluation_and_the_reference_go_on_in_halves(objective, options, message, said, monkeypatch):
    def figures(room):
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path(f"cache-{room}").absolute()))
        rows, seen = token_rows("dpo" if objective == "dpo" else "sft", 16), []
        more = {"ref_model": tiny_model(seed=1)} if objective == "dpo" else {}
        if objective == "any":
            more["compute_metrics"] = lambda it: seen.append(it.label_ids) or {}
        run = trainer(objective, rows, **options, **more)
        run.evaluate(rows[:1])  # by which the models have been probed
        for model in filter(None, (run.model, more.get("ref_model"))):
            failing_without_gradients(room, model, message)
        metrics = run.evaluate(rows)
        return {name: it for name, it in metrics.items() if "second" not in name and "time" not in name}, seen

    (expected, labels), (found, found_labels) = figures(9999), figures(70)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert [it.tolist() for it in found_labels] == [it.tolist() for it in labels]
    assert "Evaluation ran out of memory. It goes on" in said()
    assert ("The reference ran out of memory. It goes on" in said()) == (objective == "dpo")
    with pytest.raises(TruestepError, match=r"(Evaluation|reference's pass .*) ran out of memory"):
        figures(3)


def test_another_failure_of_cublas_is_not_taken_for_want_of_memory():
    run = trainer("sft", rows := token_rows("sft", 8))
    failing_without_gradients(70, run.model, "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        run.evaluate(rows)


def test_ddp_survives_a_last_backward_pass_that_is_its_largest_yet():
    rows = [{"input_ids": [5 + n] * length, "labels": [5 + n] * length} for n, length in enumerate([8] * 12 + [20] * 4)]

    def weights(room):
        run = trainer("sft", rows, with_room_for(room, in_backward=True), global_batch_size=4)
        run.train()
        return flat_weights(run.model)

    first, second = values(2, lambda rank: weights(30 if rank else 999))
    assert torch.equal(first, second)
    assert gap(first, weights(999)) < 1e-6
