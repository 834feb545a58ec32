"""Weights that the data gives to rows and turns, against the plain computation."""

import copy

import pytest
import torch

from support.models import tiny_model
from support.oracle import flat_gradient, gap, token_log_probs
from support.runs import first_step, trainer
from support.text import assistant, rows, tokenizer, user
from truestep.tasks.collated.collation import pad_rows

WEIGHTS = [(0.5, 2.0, 1.0), (1.0, 1.0, 3.0), (1.0, 1.0, 1.0), (0.0, 0.25, 2.0)]  # two turns', and the row's
DATA = [
    {
        "messages": [
            *(user("why" + " red" * number), assistant("the fox") | {"loss_weight": first}),
            *(user("today"), assistant("no" + " rain" * number) | {"loss_weight": second}),
        ],
        "sample_weight": of_the_row,
    }
    for number, (first, second, of_the_row) in enumerate(WEIGHTS)
]


def plain_loss(model):
    tok, total, count = tokenizer(), 0, 0
    for row in DATA:
        for end in (1, 3):
            answer = row["messages"][end]
            prompt = tok.apply_chat_template(row["messages"][:end], add_generation_prompt=True, return_dict=False)
            log_probs = token_log_probs(model, prompt + tok(answer["content"] + "<|close|>")["input_ids"], len(prompt))
            total -= row["sample_weight"] * answer["loss_weight"] * log_probs.sum()
            count += len(log_probs) if answer["loss_weight"] else 0
    return total / count


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "layout": "padded"},
        {"packing": True, "max_length": 100},
    ],
    ids=["whole", "split", "packed"],
)
def test_a_tokens_loss_is_multiplied_by_its_turns_weight_and_its_rows(options):
    model = tiny_model()
    loss, gradient, _ = first_step("sft", DATA, model, **options)
    (expected := plain_loss(model := copy.deepcopy(model))).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gap(gradient, flat_gradient(model)) < 1e-5


def test_rows_that_are_joined_keep_their_weights():
    doubled = [row | {"sample_weight": 2} for row in rows("text", 6)]
    options = {"packing": True, "packing_strategy": "wrapped", "max_length": 16}
    once, twice = (first_step("sft", it, tiny_model(), **options)[1] for it in (rows("text", 6), doubled))
    assert gap(twice, 2 * once) < 1e-5


def test_the_eval_loss_is_weighted_with_compute_metrics_too():
    run = trainer("sft", DATA, eval_dataset=DATA, compute_metrics=lambda _: {"one": 1})
    with torch.no_grad():
        assert run.evaluate()["eval_loss"] == pytest.approx(plain_loss(run.model).item(), rel=1e-5)


def test_a_pairs_weight_gives_the_step_that_weight_column_does():
    data = [row | {"sample_weight": 0.5 + number} for number, row in enumerate(rows("chat pair", 4))]
    found, expected = (first_step("dpo", data, tiny_model(), weight_column=it)[1] for it in (None, "sample_weight"))
    assert gap(found, expected) < 1e-5 < gap(found, first_step("dpo", rows("chat pair", 4), tiny_model())[1])


@pytest.mark.parametrize(
    ("objective", "data", "options", "message"),
    [
        ("sft", DATA, {"data_collator": lambda it: pad_rows(it, 1)}, "are not applied with data_collator"),
        ("dpo", [it | {"sample_weight": 2} for it in rows("pair", 2)], {"loss_type": "aot"}, "do not apply to aot"),
        (
            "dpo",
            [{"prompt": [user("why")], "chosen": [assistant("no") | {"weight": 0.5}], "rejected": [assistant("yes")]}],
            {},
            "a turn's weight has no effect on a pair",
        ),
    ],
)
def test_a_weight_that_cannot_be_applied_is_warned_of(objective, data, options, message, said):
    trainer(objective, data, max_steps=1, **options).train()
    assert message in said()
