"""What FSDP2 sends, keeps and computes besides the step itself. Everything is counted, on two processes."""

import copy
import itertools
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_gradient, gap, loss_and_gradient
from support.processes import outcomes, values
from support.runs import ForwardWatcher, GradientWatcher, history, trainer
from support.tasks import pad
from support.text import token_rows
from truestep import InputError, Trainer, TruestepError

LAYERS = 4


def text(length, first=5):
    ids = [first, *range(20, 19 + length)]
    return {"input_ids": ids, "labels": [-100, *ids[1:]]}


class Traffic(TorchDispatchMode):
    """Counts collectives. Those between the hosts are list all-gathers; FSDP's are of single tensors."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.name()
        if name == "c10d::allgather_":
            self.counts["host"] += 1
        elif name == "c10d::_allgather_base_":
            self.counts["gathered bytes"] += arguments[0].nbytes
        elif name == "c10d::_reduce_scatter_base_":
            self.counts[f"reduced in {arguments[1].dtype}"] += arguments[1].numel()
        elif name == "aten::_local_scalar_dense":
            self.counts["reads"] += 1
        return operator(*arguments, **(keywords or {}))


class InStep2(TrainerCallback):
    def __init__(self, context):
        self.context = context

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.context.__enter__()

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            self.context.__exit__(None, None, None)


def traffic_of_a_step(objective="sft", model=None, each=1, **options):
    """Of the second step, in which each process has `each` micro-batches."""
    rows = token_rows("dpo", 4 * each) if objective == "dpo" else [text(8, 5 + n) for n in range(4 * each)]
    options |= {"data_collator": pad} if objective == "any" else {"max_tokens_per_micro_batch": 1}
    options |= {"per_device_train_batch_size": 1, "global_batch_size": 2 * each, "fsdp": True}
    model = model or tiny_model(num_hidden_layers=LAYERS)
    trainer(objective, rows, model, callbacks=[InStep2(traffic := Traffic())], **options).train()
    return traffic.counts


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_matrices_of_blocks_are_gathered_in_half_and_all_is_reduced_in_fp32(precision):
    model = tiny_model(num_hidden_layers=LAYERS)
    matrices, norms = (sum(it.numel() for it in model.model.layers.parameters() if it.ndim == n) for n in (2, 1))
    root = model.num_parameters() - matrices - norms
    counts = values(2, lambda _: traffic_of_a_step(**{precision: True}))[0]
    passes = counts["reduced in torch.float32"] / model.num_parameters()  # fp16 takes a step again if it overflows
    assert passes == 1 or (precision == "fp16" and passes > 1)
    assert counts["gathered bytes"] == passes * (2 * (2 * matrices + 4 * norms) + 4 * root)
    assert [name for name in counts if name.startswith("reduced")] == ["reduced in torch.float32"]


def test_no_copy_of_a_blocks_weights_is_kept_for_the_backward_pass():
    def kept_bytes(_):
        model, saved, kept = tiny_model(num_hidden_layers=LAYERS, intermediate_size=1000), [], []

        def count(*_):
            kept.append(sum(it.untyped_storage().nbytes() for it in saved if sorted(it.shape) == [32, 1000]))

        model.model.norm.register_forward_hook(count)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it)
        options = {"global_batch_size": 2, "bf16": True, "fsdp": True, "callbacks": [InStep2(hooks)]}
        trainer("any", [text(8)] * 4, model, data_collator=pad, **options).train()
        return kept[-1], sum(sorted(it.shape) == [32, 1000] for it in saved)

    assert values(2, kept_bytes) == [(0, 3 * LAYERS)] * 2


def frozen_in_bf16():
    return with_lora(tiny_model().bfloat16())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny_model("gpt2"), {"gradient_checkpointing": True}),
        (tiny_model, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        (frozen_in_bf16, {}),
    ],
    ids=["tied and checkpointed", "reentrant", "lora"],
)
@pytest.mark.slow_unless(lambda options: "gradient_checkpointing_kwargs" not in options)
def test_bf16_rounds_as_plain_autocast_does(make, options):
    rows = [text(9, 5), text(9, 6)]
    losses, gradients = [], []
    for row in rows:
        model = make()
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(model(**pad([row])).loss / 2)
        losses[-1].backward()
        for name, weight in model.named_parameters():
            if weight.requires_grad and re.search(r"\.\d+\.", name):  # a block's norms and biases too, as its matrices
                weight.grad = weight.grad.bfloat16().float()
        gradients.append(flat_gradient(model))

    def train(_):
        more = {"per_device_train_batch_size": 1, "bf16": True, "callbacks": [watcher := GradientWatcher()]}
        (run := trainer("any", rows, make(), data_collator=pad, fsdp=True, **options, **more)).train()
        return history(run)[0], watcher.gradients[0]

    loss, gradient = values(2, train)[0]
    assert loss == pytest.approx(sum(losses).item(), rel=1e-6)
    assert gap(gradient, sum(gradients)) < 1e-6


def test_outside_autocast_a_model_that_trains_in_bf16_runs_in_fp32():
    """In `verify`, in a callback on one process while the other evaluates in bf16, and under a later trainer."""
    rows, prompt = token_rows("sft", 4), torch.tensor([[5, 6, 7]])
    options = {"learning_rate": 0.0, "global_batch_size": 4, "per_device_eval_batch_size": 1, "fsdp": True}

    class Peeking(TrainerCallback):
        @torch.no_grad()
        def on_prediction_step(self, args, state, control, model, **_):
            self.logits = model(prompt).logits if state.is_world_process_zero else None

    def main(_):
        run = trainer("sft", rows, bf16=True, callbacks=[peeking := Peeking()], max_tokens_per_micro_batch=1, **options)
        run.train()
        run.evaluate(rows * 2)
        gaps = [row["gradient_gap"] for row in run.verify()]
        trainer("sft", rows, run.model, callbacks=[watcher := GradientWatcher()], **options).train()
        return peeking.logits, gaps, watcher.gradients[0]

    logits, gaps, gradient = values(2, main)[0]
    torch.testing.assert_close(logits, tiny_model()(prompt).logits)
    assert max(gaps) < 1e-5
    assert gap(gradient, loss_and_gradient(tiny_model(), rows)[1]) < 1e-5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return x + self.norm(self.linear(x))


class Stack(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList([Block(), Block(), Block()]), nn.Linear(4, 1)
        self.order = [0, 1, 2]

    def forward(self, x, labels):
        for number in self.order:
            x = self.blocks[number](x)
        with torch.autocast("cpu", enabled=False):
            return {"loss": (self.head(x.float())[:, 0] - labels).square().mean()}


def stack_trainer(steps, model, subclass=None, **options):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "labels": float(n % 3)} for n in range(8 * steps)]
    options |= {"global_batch_size": 8, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    return trainer("any", rows, model, subclass, **options)


def test_float_inputs_batch_norm_and_a_block_that_is_unfrozen_later_in_bf16():
    class Unfreezing(GradientWatcher):
        def on_step_end(self, args, state, control, model, **_):
            model.requires_grad_(True)

    def train(_, **more):
        (model := Stack()).blocks[1].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        stack_trainer(2, model, bf16=True, optimizers=(optimizer, None), callbacks=[it := Unfreezing()], **more).train()
        return it.gradients

    assert max(map(gap, values(2, lambda rank: train(rank, fsdp=True))[0], train(0))) < 2**-8  # one rounding to bf16


def test_a_block_cannot_be_trained_under_autocast_and_then_outside_it():
    class Both(Trainer):
        def compute_loss(self, model, inputs, **_):
            first = model(**inputs)["loss"]
            with torch.autocast("cpu", enabled=False):
                return first + model(**inputs)["loss"]

    for outcome in outcomes(2, lambda _: stack_trainer(1, Stack(), Both, bf16=True, fsdp=True).train()):
        assert isinstance(outcome.error, InputError)
        assert "blocks.0 first under autocast and then outside it" in str(outcome.error)


@pytest.mark.parametrize(("family", "caches"), [("llama", 1), ("mixtral", 2)])
def test_reference_scores_that_one_process_cached_change_no_reward(family, caches):
    options = {"bf16": True, "global_batch_size": 2, "max_tokens_per_micro_batch": 1}

    def rewards(cache, **more):
        run = trainer("dpo", None, tiny_model(family), ref_cache_dir=cache, **options, **more)
        return run.evaluate(token_rows("dpo", 2))["eval_rewards/chosen"]

    rewards("filled")
    cached, fresh = values(2, lambda _: [rewards(cache, fsdp=True) for cache in ("filled", "empty")])[0]
    assert cached == pytest.approx(fresh, abs=1e-7)
    assert len(list(Path("filled").glob("*/*"))) == caches


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("sft", {"bf16": True}),
        ("dpo", {}),
        ("any", {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
)
def test_micro_batches_and_layers_add_no_host_collective(objective, options):
    def count(_):
        few = traffic_of_a_step(objective, tiny_model(num_hidden_layers=1), **options)
        return few, traffic_of_a_step(objective, each=3, **options)

    for few, many in values(2, count):
        assert 0 < few["host"] == many["host"] <= 5
        assert objective == "any" or few["reads"] == many["reads"]  # transformers reads a padded batch's mask


def test_a_pass_without_gradients_makes_one_host_collective_for_all_layers():
    def count(layers):
        run = trainer("dpo", None, tiny_model(num_hidden_layers=layers), per_device_eval_batch_size=1, fsdp=True)
        with Traffic() as traffic:
            run.evaluate(token_rows("dpo", 3))
        return traffic.counts["host"]

    for few, many in values(2, lambda _: (count(1), count(LAYERS))):
        assert 0 < few == many


def test_a_pass_without_gradients_may_skip_layers_or_raise_on_one_process():
    x = torch.randn(4, 4)

    class Peeking(TrainerCallback):
        @torch.no_grad()
        def on_train_begin(self, args, state, control, model, **_):
            self.losses = []
            for order in ([0], [1, 0, 9], [0, 2], [2, 2, 1]) if state.is_world_process_zero else ([0, 1, 2],):
                model.order = order
                try:
                    self.losses.append(model(x, 0.0)["loss"].item())
                except IndexError:
                    self.losses.append(None)
            model.order = [0, 1, 2]

    def train(_, **more):
        stack_trainer(1, Stack(), callbacks=[it := Peeking()], **more).train()
        return it.losses

    assert values(2, lambda rank: train(rank, fsdp=True))[0] == train(0)


class Rerouting(GradientWatcher):
    def __init__(self, orders):
        super().__init__()
        self.orders = orders

    def on_step_begin(self, args, state, control, model, **_):
        model.order = self.orders[state.global_step]


def test_all_processes_may_change_their_layers_together():
    orders = [[0, 1, 2], [0, 1, 2], [0, 2], [0, 2], [0, 2, 1], [0, 2, 1], [0], [0], [0]]

    def train(_, **more):
        stack_trainer(len(orders), Stack(), callbacks=[it := Rerouting(orders)], **more).train()
        return it.gradients

    assert max(map(gap, values(2, lambda rank: train(rank, fsdp=True))[0], train(0))) < 1e-5


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ([[0, 1, 2], [0, 2, 1]], "rank 1 has come to the layer blocks.2, but another to the layer blocks.1"),
        ([[0, 2], [0, 1]], "a change of route after 1 layers, but rank 1 to a change of route after 2 layers"),
    ],
    ids=["one", "both"],
)
def test_layers_of_one_shape_that_differ_late_in_a_run_are_named(late, message):
    def train(rank):
        run = stack_trainer(3, Stack(), callbacks=[Rerouting([[0, 1, 2]] * 2 + [late[rank]])], fsdp=True)
        with pytest.raises(TruestepError, match=message):
            run.train()
        return run.state.global_step

    assert values(2, train) == [2, 2]


@pytest.mark.parametrize("where", ["callback", "loss"])
def test_generating_on_one_process_between_or_inside_micro_batches(where):
    rows, prompt = [text(8, 5 + n) for n in range(12)], torch.tensor([[5, 6, 7]])

    def train(rank, **more):
        answers = []

        def answer(model, length):
            answers.append(model.generate(prompt, max_new_tokens=length, use_cache=False).tolist())

        class Answering(TrainerCallback):
            def on_substep_end(self, args, state, control, model, **_):
                if rank == 0 and state.global_step:
                    answer(model, 2)

        class Sampling(Trainer):
            def compute_loss(self, model, inputs, **_):
                if self.generates:
                    answer(model, 1 + rank * self.state.global_step)
                return model(**inputs).loss

        callbacks = [watcher := GradientWatcher(), *[Answering()] * (where == "callback" and rank == 0)]
        options = {"global_batch_size": 4, "per_device_train_batch_size": 1, "callbacks": callbacks}
        run = trainer("any", rows, None, Sampling, data_collator=pad, **options, **more)
        run.generates = where == "loss"
        run.train()
        return watcher.gradients, answers[-1:]

    (gradients, answers), expected = values(2, lambda rank: train(rank, fsdp=True))[0], train(0)
    assert max(map(gap, gradients, expected[0])) < 1e-5
    assert answers == expected[1] != []


def pair(length, first):
    return {"prompt_ids": [first], "chosen_ids": [7] * (length // 2), "rejected_ids": [8] * (length // 2)}


@pytest.mark.parametrize("objective", ["sft", "dpo", "any"])
@pytest.mark.slow_unless(lambda objective: objective != "sft")
def test_filler_is_never_the_longest_pass_of_a_turn(objective):
    """One process has a long row, and the other four that together are as long."""
    rows = [(pair if objective == "dpo" else text)(length, 9 + n) for n, length in enumerate([26, 20, 100, 30, 24])]
    options = {"data_collator": pad} if objective == "any" else {"max_tokens_per_micro_batch": 1}
    options |= {"global_batch_size": 5, "per_device_train_batch_size": 1, "fsdp": True}

    def train(_):
        run = trainer(objective, rows, callbacks=[watcher := GradientWatcher()], **options)
        forwards = ForwardWatcher(run.model)
        run.train()
        return forwards.sizes[-4:], watcher.gradients[0]

    (short, _), (long, gradient) = sorted(values(2, train), key=lambda it: it[0])
    assert all(first > second for first, second in itertools.pairwise(short))
    assert max(long[1:]) <= (20 if objective == "any" else 13)
    model = tiny_model()
    assert gap(gradient, loss_and_gradient(model, rows, copy.deepcopy(model) if objective == "dpo" else None)[1]) < 1e-5


def test_filler_of_a_collated_batch_is_one_row_and_leaves_unused_weights_without_a_gradient():
    class Experts(nn.Module):
        """Only filler reaches the second."""

        def __init__(self):
            super().__init__()
            self.experts, self.rows = nn.ModuleList(nn.Linear(2, 1) for _ in range(2)), []

        def forward(self, x, labels):
            self.rows.append(len(x))
            is_filler = self.has_begun and len(x) == 1 and distributed.get_rank() == 1
            return {"loss": (self.experts[is_filler](x)[:, 0] - labels).square().mean()}

    class Checking(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.has_begun, model.rows = True, []

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            self.has_gradient = [it.weight.grad is not None for it in model.experts]

    def train(_):
        (model := Experts()).has_begun = False
        rows = [{"x": torch.tensor([1.0, n]), "labels": float(n)} for n in range(7)]
        options = {"global_batch_size": 7, "per_device_train_batch_size": 3, "fsdp": True}
        trainer("any", rows, model, callbacks=[it := Checking()], **options).train()
        return model.rows, it.has_gradient

    assert values(2, train) == [([3, 1], [True, False])] * 2
