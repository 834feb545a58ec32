"""The savings are counted in tokens, never timed."""

import pytest
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

from support.models import tiny_model
from support.runs import first_step, trainer
from support.tasks import pad
from support.text import token_rows
from truestep.scoring.planner import Planner

PROMPT = list(range(10, 40))


@pytest.mark.parametrize("options", [{}, {"packing": False}, {"packing": True, "max_length": 70}])
def test_a_shared_system_prompt_is_computed_once(options):
    rows = [{"input_ids": [*PROMPT, 50 + n, 5, 6], "labels": [-100] * 31 + [5, 6]} for n in range(8)]
    _, _, forwards = first_step("sft", rows, tiny_model(), **options)
    assert forwards.sizes == [30 + 8 * 2]  # a last token is only predicted, never read


def test_a_pair_shares_its_prompt_and_the_opening_of_its_answers():
    pair = {"prompt_ids": PROMPT, "chosen_ids": [5, 6, 7, 1], "rejected_ids": [5, 6, 8, 9, 1]}
    _, _, forwards = first_step("dpo", [pair], tiny_model())
    assert forwards.sizes == [30 + 2 + 1 + 2]


def test_logits_are_made_only_where_a_token_is_trained():
    run = trainer("sft", [{"input_ids": [*PROMPT, 5, 6, 7], "labels": [-100] * 30 + [5, 6, -100]}])
    rows_seen = []
    run.model.lm_head.register_forward_hook(lambda _, __, logits: rows_seen.append(logits.shape[1]))
    run.evaluate(run.train_dataset)
    # The new hook is tried twice. Then come the one row that the model's own forward pass is left with, and the two.
    assert rows_seen[2:] == [1, 2]


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_default_budget_stays_within_the_padded_batch_of_the_users_batch_size(objective, batch_size, layout):
    rows = token_rows(objective, 24)
    if objective == "sft":
        padded_example = max(len(row["input_ids"]) for row in rows)
    else:
        padded_example = 2 * max(len(r["prompt_ids"] + max(r["chosen_ids"], r["rejected_ids"], key=len)) for r in rows)
    _, _, forwards = first_step(
        objective, rows, tiny_model(), per_device_train_batch_size=batch_size, global_batch_size=24, layout=layout
    )
    assert batch_size * padded_example / 2 < max(forwards.sizes) <= batch_size * padded_example


def test_trainer_pads_less_by_sorting_a_step_only_where_the_loss_is_separable():
    def coupled(outputs, labels, num_items_in_batch):
        return outputs.logits[:, 1].mean(dim=0).square().mean()

    def sizes(**options):
        rows = [{"input_ids": [n] * n, "labels": [n] * n} for n in (2, 20, 3, 21)]
        forwards = first_step(
            "any", rows, tiny_model(), data_collator=pad, per_device_train_batch_size=2, global_batch_size=4, **options
        )[2]
        return forwards.sizes[-2:]

    assert (sizes(), sizes(compute_loss_func=coupled)) == ([42, 6], [40, 42])


def rows_after(prompt_length, own_length, count):
    prompt = [7] * prompt_length
    return [
        {
            "input_ids": prompt + [10 + n] * (own_length + 1),
            "labels": [-100] * prompt_length + [10 + n] * (own_length + 1),
        }
        for n in range(count)
    ]


def test_a_cpu_takes_small_micro_batches_unless_a_long_prefix_would_be_computed_again():
    assert first_step("sft", rows_after(4, 95, 8), tiny_model())[2].sizes == [4 + 4 * 95] * 2
    assert first_step("sft", rows_after(4, 95, 8), tiny_model(), bf16=True)[2].sizes == [4 + 8 * 95]
    assert first_step("sft", rows_after(300, 95, 8), tiny_model())[2].sizes == [300 + 8 * 95]


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU, or copy to one without pinned memory."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "new_tensor")
        self.count += function.__name__ in waits
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("objective", "options"), [("sft", {}), ("dpo", {"ld_alpha": 0.5})])
def test_more_micro_batches_read_no_more_values_back(objective, options):
    def reads(budget):
        run = trainer(
            objective, token_rows(objective, 8), global_batch_size=8, max_tokens_per_micro_batch=budget, **options
        )
        with HostReads() as seen:
            run.train()
        return seen.count

    reads(1)  # which fills the caches
    assert 0 < reads(1) == reads(10_000)


def test_the_next_step_is_planned_before_this_ones_results_are_read(monkeypatch):
    class Noting(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            events.append("update")

    def plan(*given, **named):
        events.append("plan")
        if events.count("plan") == 3:
            raise OSError("the disk is gone")
        return real_plan(*given, **named)

    events, real_plan = [], Planner.plan
    run = trainer("sft", token_rows("sft", 8), global_batch_size=2, callbacks=[Noting()])
    monkeypatch.setattr(Planner, "plan", plan)
    with pytest.raises(OSError, match="the disk is gone"):
        run.train()
    assert events == ["plan", "plan", "update", "plan", "update"]  # and the failure waits for its own step
