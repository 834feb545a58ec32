"""The budget of a micro-batch, and activation checkpointing, as chosen from free memory."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import ForwardWatcher, StopAt, trainer
from truestep.data.examples import Example, TokenSequence
from truestep.engine import footprint
from truestep.scoring.planner import Planner
from truestep.tasks.sequences.splitter import SequenceSplitter
from truestep.versions import is_checkpointing

MB = 10**6


def rows_of(objective, count, length):
    ids = np.random.RandomState(0).randint(2, 400, (count, length)).tolist()
    if objective == "sft":
        return [{"input_ids": it, "labels": it} for it in ids]
    third = length // 3
    return [{"prompt_ids": it[:third], "chosen_ids": it[third:-third], "rejected_ids": it[-third:]} for it in ids]


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(footprint, "free_bytes", lambda _: size)


def recorded():
    return json.loads(Path("out/run.json").read_bytes())["memory"]


class Peak(TrainerCallback):
    """The most that the steps take from torch's allocator, by its own account."""

    def on_train_begin(self, *_, **__):
        gc.collect()  # or what an earlier run frees would be taken off
        self.profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profile.start()

    def on_train_end(self, *_, **__):
        self.profile.stop()
        events = [it for it in self.profile.profiler.kineto_results.events() if it.name() == "[memory]"]
        self.bytes = np.cumsum([it.nbytes() for it in sorted(events, key=lambda it: it.start_ns())]).max()


def peak_of(objective, rows, model, **options):
    options = {"per_device_train_batch_size": len(rows), "num_train_epochs": 2, "optim": "adamw_torch", **options}
    trainer(objective, rows, model, callbacks=[peak := Peak()], **options).train()
    return peak.bytes


@pytest.mark.parametrize(
    ("objective", "family", "changes", "options"),
    [
        ("sft", "llama", {}, {}),
        ("dpo", "llama", {}, {"bf16": True}),
        ("sft", "gpt2", {"attn_pdrop": 0.1, "resid_pdrop": 0.1}, {"layout": "packed"}),
        ("sft", "llama", {}, {"gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_the_real_peak_stays_under_the_free_memory(objective, family, changes, options, free, said):
    def model():
        return tiny_model(family, **changes, **({"n_layer": 4} if family == "gpt2" else {"num_hidden_layers": 4}))

    rows = rows_of(objective, 12, 30)
    unbounded = peak_of(objective, rows, model(), **options)
    free(size := int(0.9 * unbounded))
    assert size / 4 < peak_of(objective, rows, model(), **options) < size
    assert f"micro-batches of at most {recorded()['room']} tokens." in said()
    assert recorded()["free_bytes"] == size
    assert "does not fit" not in said()


def test_activations_are_checkpointed_if_the_longest_example_needs_it(free, said):
    def peak(**options):
        return peak_of("sft", rows_of("sft", 1, 400), tiny_model(num_hidden_layers=16), optim="sgd", **options)

    free(size := int(0.9 * peak()))
    assert not recorded()["checkpointing"]
    assert peak() < size
    assert recorded()["checkpointing"]
    assert "with activation checkpointing for the longest example" in said()
    assert "does not fit" not in said()
    assert peak(gradient_checkpointing=False) > size
    assert "the longest example, of up to 408 tokens, does not fit" in said()


def test_a_budget_that_is_asked_for_is_honoured(free, said):
    free(2 * MB)
    run = trainer("sft", rows_of("sft", 12, 31), global_batch_size=12, max_tokens_per_micro_batch=1000)
    forwards = ForwardWatcher(run.model)
    run.train()
    assert forwards.sizes[-1] > 350
    assert "max_tokens_per_micro_batch=1000 does not fit" in said()


def test_ample_memory_costs_no_pass_and_trials_leave_no_trace(free):
    def run(size):
        free(size)
        it = trainer("sft", rows_of("sft", 2, 30), tiny_model(attention_dropout=0.3), global_batch_size=2)
        forwards = ForwardWatcher(it.model)
        it.train()
        return len(forwards.calls), flat_weights(it.model)

    (few, expected), (more, found) = run(10_000 * MB), run(2 * MB)
    assert (few, more) == (1, 4)
    assert torch.equal(found, expected)


def test_a_resumed_run_keeps_the_choice(free, said):
    def run(**options):
        model = tiny_model(attention_dropout=0.3)
        trainer("sft", rows_of("sft", 24, 30), model, per_device_train_batch_size=8, **options).train()
        return flat_weights(model)

    free(10_000 * MB)
    with_plenty = run()
    free(2 * MB)
    unbroken = run()
    run(save_strategy="steps", save_steps=1, callbacks=[StopAt(1)])
    free(10_000 * MB)
    assert torch.equal(run(resume_from_checkpoint=True), unbroken)
    assert not torch.equal(with_plenty, unbroken)
    assert "Memory: as in the checkpoint" in said()


@pytest.mark.parametrize("fsdp", [False, True])
def test_ranks_go_by_the_least_free_memory_and_share_their_hosts(fsdp, free):
    def run(size, **options):
        free(size)
        it = trainer("sft", rows_of("sft", 24, 30), per_device_train_batch_size=12, global_batch_size=24, **options)
        forwards = ForwardWatcher(it.model)
        it.train()
        return max(forwards.sizes), is_checkpointing(it.model), flat_weights(it.model)

    ranks = values(2, lambda rank: run(6 * MB if rank else 10_000 * MB, fsdp=fsdp))
    assert recorded()["free_bytes"] == 3 * MB
    assert all(29 < largest <= recorded()["room"] < 200 for largest, _, _ in ranks)
    assert gap(ranks[0][2], run(10_000 * MB)[2]) < 1e-6


def sizes_on_a_gpu(prefix, own, count, room, batch_size=1):
    sequences = [[7] * prefix + [10 + number] * (own + 1) for number in range(count)]
    examples = [Example((TokenSequence(ids, [True] * len(ids)),), "") for ids in sequences]
    split = SequenceSplitter(Planner("tree"), torch.device("cuda"), None, routed=False, room=room)
    return [prefix + own * len(batch.inputs.sequences) for batch in split(examples, batch_size)]


def test_a_gpu_takes_even_passes_of_about_8192_tokens_whatever_the_batch_size():
    assert sizes_on_a_gpu(0, 500, 32, room=10**6) == sizes_on_a_gpu(0, 500, 32, 10**6, batch_size=64) == [8000] * 2
    assert sizes_on_a_gpu(0, 500, 18, room=10**6) == [4500] * 2
    assert sizes_on_a_gpu(0, 500, 9, room=2048) == [1500] * 3
    assert sizes_on_a_gpu(4000, 500, 32, room=10**6) == [20_000]  # the prefix is computed once
    assert sizes_on_a_gpu(4000, 500, 32, room=16_384) == [12_000] * 2
