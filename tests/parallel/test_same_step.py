"""Several processes take the step that one takes."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig
from torch import distributed, nn
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap, loss_and_gradient
from support.processes import values
from support.runs import ForwardWatcher, GradientWatcher, history, trainer
from support.tasks import Tagger, pad, task, token_loss
from support.text import token_rows
from truestep import LossReport, Trainer

LAYOUTS = [(2, False), (3, False), (2, True), (3, True)]
on_each_layout = pytest.mark.parametrize(("size", "fsdp"), LAYOUTS, ids=["ddp2", "ddp3", "fsdp2", "fsdp3"])
ddp_and_fsdp = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


def record(make, **options):
    """The gradients, the final weights and the log of a run."""
    watcher = GradientWatcher()
    run = make(callbacks=[watcher], **options)
    run.train()
    rows = [{k: v for k, v in row.items() if "runtime" not in k and "second" not in k} for row in run.state.log_history]
    return watcher.gradients, flat_weights(run.model), rows


def assert_same_run(make, size, fsdp):
    gradients, weights, rows = record(make)
    for their_gradients, their_weights, their_rows in values(size, lambda _: record(make, fsdp=fsdp)):
        assert len(their_gradients) == len(gradients)
        assert max(map(gap, their_gradients, gradients)) < 1e-5
        assert gap(their_weights, weights) < 1e-6
        assert their_rows == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in rows]
    return their_gradients


@on_each_layout
@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
@pytest.mark.slow_unless(
    lambda objective, size, fsdp: objective == "sft" or (size == 2) == (fsdp == (objective == "dpo"))
)
def test_tied_weights_uneven_rows_and_a_last_step_with_fewer_rows_than_processes(objective, size, fsdp):
    model, rows = tiny_model("qwen3"), token_rows("dpo" if objective == "dpo" else "sft", 13)
    options = {"global_batch_size": 6, "per_device_train_batch_size": 1, "max_grad_norm": 1.0, "learning_rate": 0.02}
    options |= {"eval_dataset": rows[:5], "eval_strategy": "epoch", "per_device_eval_batch_size": 2}
    options |= {"data_collator": pad} if objective == "any" else {}
    options["max_grad_norm"] = 0 if size == 2 else 1.0

    gradients = assert_same_run(
        lambda **it: trainer(objective, rows, copy.deepcopy(model), **options, **it), size, fsdp
    )
    if size == 2:
        assert gap(gradients[0], loss_and_gradient(model, rows[:6], model if objective == "dpo" else None)[1]) < 1e-5


@ddp_and_fsdp
def test_one_target_on_one_process_and_thirty_one_on_the_other(fsdp):
    rows = [{"input_ids": list(range(4, 5 + n)), "labels": [-100, *range(5, 5 + n)]} for n in (1, 31)]
    make = lambda **it: trainer("sft", rows, global_batch_size=2, **it)  # noqa: E731
    assert gap(assert_same_run(make, 2, fsdp)[0], loss_and_gradient(tiny_model(), rows)[1]) < 1e-5


@ddp_and_fsdp
@pytest.mark.parametrize(
    ("objective", "family", "options"),
    [
        ("sft", "mixtral", {}),
        ("sft", "mamba", {}),
        ("sft", "gemma2", {"gradient_checkpointing": True}),
        ("sft", "llama", {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        ("sft", "llama", {"packing": True, "max_length": 40}),
        ("sft", "llama", {"label_smoothing_factor": 0.1}),
        ("dpo", "gpt2", {"ref_model": "another"}),
        ("dpo", "llama", {"peft_config": LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])}),
    ],
    ids=["experts", "padded", "checkpointing", "reentrant", "packing", "logits", "ref_model", "lora"],
)
@pytest.mark.slow_unless(lambda family, options, fsdp: fsdp or family == "mixtral" or "peft_config" in options)
def test_other_models_and_settings(objective, family, options, fsdp):
    def make(**more):
        given = copy.deepcopy(options) | ({"ref_model": tiny_model(family, seed=1)} if "ref_model" in options else {})
        return trainer(objective, token_rows(objective, 9), tiny_model(family), global_batch_size=5, **given, **more)

    assert_same_run(make, 2, fsdp)


@ddp_and_fsdp
@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.slow_unless(lambda objective, fsdp: fsdp or objective == "sft")
def test_sequences_that_run_alone_on_some_processes_only(objective, fsdp):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model(max_position_embeddings=20, rope_parameters=rope)
    rows = token_rows(objective, 8)
    assert_same_run(lambda **it: trainer(objective, rows, copy.deepcopy(model), global_batch_size=4, **it), 2, fsdp)


@ddp_and_fsdp
@pytest.mark.parametrize("name", ["T5", "masked LM", "image classification", "CTC sum", "plain module"])
@pytest.mark.slow_unless(lambda name, fsdp: fsdp != (name in ("image classification", "CTC sum")))
def test_other_tasks(name, fsdp):
    def make(**more):
        it = task(name)
        options = {"global_batch_size": 5, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        return trainer("any", it.rows, it.model, data_collator=pad, **options, **more)

    assert_same_run(make, 2, fsdp)


@ddp_and_fsdp
def test_micro_batches_without_labels(fsdp):
    rows = [
        row | {"labels": [-100] * len(row["labels"])} if n in (1, 3, 4, 5) else row
        for n, row in enumerate(task("masked LM").rows)
    ]
    options = {"data_collator": pad, "global_batch_size": 2, "per_device_train_batch_size": 1}
    assert_same_run(lambda **it: trainer("any", rows, task("masked LM").model, **options, **it), 2, fsdp)


class Router(nn.Module):
    """Each row goes to the expert that it names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(3, 1) for _ in range(4))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, expert, labels):
        outputs = torch.cat([self.experts[number](row) for number, row in zip(expert, x, strict=True)])
        return {"loss": (self.scale * outputs - labels).square().mean()}


@ddp_and_fsdp
def test_experts_that_one_process_uses_or_none_does(fsdp):
    rows = [{"x": torch.randn(3), "expert": number, "labels": 1.0} for number in (0, 1, 0, 1, 2, 2, 1, 0)]
    options = {
        "global_batch_size": 4,
        "per_device_train_batch_size": 1,
        "optim": "adamw_torch_fused",
        "weight_decay": 0.5,
    }
    assert_same_run(lambda **it: trainer("any", rows, Router(), **options, **it), 2, fsdp)


@ddp_and_fsdp
def test_a_loss_that_couples_examples_keeps_the_users_micro_batches(fsdp):
    class Contrastive(Trainer):
        def compute_loss(self, model, inputs, **_):
            means = model.head(model.embedding(inputs["input_ids"][:, :2])).mean(dim=1)
            loss = nn.functional.cross_entropy(means @ means.T * self.temperature, torch.arange(len(means)))
            return LossReport(loss, metrics={"rows": float(len(means))})

    def make(**more):
        it = task("plain module")
        temperature = nn.Parameter(torch.tensor([0.1]))
        optimizer = torch.optim.SGD([*it.model.parameters(), temperature], lr=0.1, momentum=0.9)
        options = {"global_batch_size": 8, "per_device_train_batch_size": 3, "num_train_epochs": 2}
        run = trainer(
            "any", it.rows, it.model, Contrastive, data_collator=pad, optimizers=(optimizer, None), **options, **more
        )
        run.temperature = temperature
        return run

    assert_same_run(make, 2, fsdp)


@ddp_and_fsdp
@pytest.mark.slow_unless(lambda fsdp: fsdp)
def test_a_stream_that_shuffles_itself(fsdp):
    class Shuffling(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (task("plain module").rows[index] for index in torch.randperm(8))

    options = {"data_collator": pad, "global_batch_size": 3, "max_steps": 5}
    assert_same_run(lambda **it: trainer("any", Shuffling(), task("plain module").model, **options, **it), 2, fsdp)


@ddp_and_fsdp
def test_weights_that_a_callback_unfreezes(fsdp):
    class Unfreezing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.requires_grad_(True)

    def make(callbacks, **more):
        it = task("plain module")
        optimizer = torch.optim.SGD(it.model.parameters(), lr=0.1)
        it.model.embedding.requires_grad_(False)
        options = {"data_collator": pad, "global_batch_size": 4, "optimizers": (optimizer, None)}
        return trainer("any", it.rows, it.model, callbacks=[*callbacks, Unfreezing()], **options, **more)

    assert_same_run(make, 2, fsdp)


@ddp_and_fsdp
def test_fp16_steps_are_retaken_on_all_processes(fsdp):
    def train(_):
        run = trainer("sft", token_rows("sft", 8), global_batch_size=4, fp16=True, fsdp=fsdp)
        run.train()
        return history(run), flat_weights(run.model)

    (losses, weights), (_, other_weights) = values(2, train)
    assert torch.equal(weights, other_weights)
    assert losses == pytest.approx(train(0)[0], rel=2e-2)


def test_sparse_gradients_on_one_process_only():
    def make(**more):
        it = task("plain module")
        it.model.embedding.sparse = True
        return trainer("any", it.rows[:5], it.model, data_collator=pad, global_batch_size=4, **more)

    assert_same_run(make, 2, False)


@ddp_and_fsdp
def test_processes_start_from_the_weights_of_process_0_and_end_with_its_statistics(fsdp):
    class Normed(Tagger):
        def __init__(self, seed):
            torch.manual_seed(seed)
            super().__init__()
            self.norm = nn.BatchNorm1d(8)

        def forward(self, input_ids, labels):
            states = self.norm(self.embedding(input_ids).mT).mT
            return {"loss": token_loss({"logits": self.head(states)}, labels)}

    def train(rank):
        run = trainer(
            "any", task("plain module").rows, Normed(rank), data_collator=pad, per_device_train_batch_size=2, fsdp=fsdp
        )
        start = flat_weights(run.model)
        run.train()
        return start, run.model.norm.running_mean

    (start, mean), (other_start, other_mean) = values(2, train)
    assert torch.equal(start, flat_weights(Normed(0)))
    assert torch.equal(other_start, start)
    assert mean.any()
    assert torch.equal(other_mean, mean)


def test_a_step_grows_with_the_processes_unless_it_is_fixed_and_each_row_is_computed_once():
    rows = [{"input_ids": [10 + n, 5, 6]} for n in range(24)]

    def train(_):
        run = trainer("sft", rows, per_device_train_batch_size=2, gradient_accumulation_steps=3)
        forwards = ForwardWatcher(run.model)
        run.train()
        return run.state.global_step, [t for call in forwards.calls for t in call["input_ids"][0].tolist() if t >= 10]

    (steps, seen), (_, others) = values(2, train)
    assert (steps, len(seen), sorted(seen + others)) == (2, 12, list(range(10, 34)))


def test_ddp_syncs_once_a_step_and_metrics_add_no_collective(monkeypatch):
    def collectives(metric_count, batch_size):
        class Reporting(Trainer):
            def compute_loss(self, model, inputs, **_):
                return LossReport(model(**inputs)["loss"], metrics={f"m{n}": 1.0 for n in range(metric_count)})

        it = task("plain module")
        options = {"data_collator": pad, "global_batch_size": 8, "per_device_train_batch_size": batch_size}
        run = trainer("any", it.rows, it.model, Reporting, num_train_epochs=3, **options)
        with torch.profiler.profile() as profile:
            run.train()
        events = profile.profiler.kineto_results.events()  # `profile.events()` would build a tree of them all
        names = [event.name() for event in events if event.name().startswith("c10d::")]
        return names.count("c10d::allreduce_"), len(names)

    few, many, accumulating = values(2, lambda _: [collectives(1, 4), collectives(30, 4), collectives(1, 1)])[0]
    assert few == many == accumulating
    assert few[0] == 3 * 2  # the gradients, and which weights were used


def test_fsdp_never_holds_a_whole_gradient_between_micro_batches():
    class Measuring(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            self.share = sum(w.grad.to_local().numel() for w in model.parameters()) / model.num_parameters()

    def train(_):
        run = trainer(
            "sft", token_rows("sft", 8), callbacks=[it := Measuring()], max_tokens_per_micro_batch=1, fsdp=True
        )
        run.train()
        return it.share, distributed.get_backend()

    assert values(2, train) == [(0.5, "gloo")] * 2


def test_rows_that_a_dataset_crops_at_random_are_each_trained_once():
    class Cropping:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            ids = [10 + index] + [5] * np.random.default_rng().integers(1, 20)
            return {"input_ids": ids, "labels": ids}

    def train(_):
        run = trainer("any", Cropping(), data_collator=pad, callbacks=[Watching()])
        run.train()
        return [row for call in run.model.forwards.calls for row in call["input_ids"][:, 0].tolist()]

    class Watching(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.forwards = ForwardWatcher(model)

    first, second = values(2, train)
    assert sorted(first + second) == list(range(10, 26))


def test_a_models_own_reentrant_checkpointing():
    class Checkpointed(Tagger):
        def forward(self, input_ids, attention_mask, labels):
            logits = torch.utils.checkpoint.checkpoint(self.head, self.embedding(input_ids), use_reentrant=True)
            return {"loss": token_loss({"logits": logits}, labels)}

    def make(**more):
        return trainer("any", task("plain module").rows, Checkpointed(), data_collator=pad, global_batch_size=2, **more)

    assert_same_run(make, 2, False)
