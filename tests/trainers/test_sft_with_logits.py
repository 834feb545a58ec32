"""On `SFTTrainer`, what reads logits selects padded rows, says so, and gives the same step."""

import pytest

from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.runs import ForwardWatcher, first_step, history, trainer
from support.tasks import next_token_loss, pad
from support.text import rows, token_rows
from truestep import InputError, SFTTrainer


class OwnLoss(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return next_token_loss(model(**inputs), labels)


def summed_and_divided(outputs, labels, num_items_in_batch):
    return next_token_loss(outputs, labels, "sum") / num_items_in_batch


def collator(batch):
    return pad([row | {"attention_mask": [1] * len(row["input_ids"])} for row in batch])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("data_collator", {"data_collator": collator}),
        ("compute_loss_func", {"compute_loss_func": summed_and_divided}),
        ("compute_loss", {"subclass": OwnLoss}),
    ],
)
@pytest.mark.slow_unless(lambda family, cause: family == "mixtral" or cause == "data_collator")
def test_the_padded_step_is_the_plain_one(said, family, cause, options):
    data, model = token_rows("sft", 7), tiny_model(family)
    loss, gradient, forwards = first_step(
        "sft", data, model, per_device_train_batch_size=3, global_batch_size=7, **options
    )
    expected_loss, expected_gradient = loss_and_gradient(model, data)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert gap(gradient, expected_gradient) <= 1e-5
    assert forwards.layouts == {"padded"}
    assert f"padded rows with whole logits, for {cause}." in said()


@pytest.mark.parametrize("packing", [False, True])
def test_padded_rows_log_what_the_tree_logs(packing):
    settings = {"packing": packing, "max_length": 64, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    runs = [trainer("sft", rows("messages", 8), **settings, **options) for options in ({}, {"data_collator": collator})]
    for run in runs:
        run.train()
    for key in ("loss", "grad_norm", "entropy", "mean_token_accuracy", "num_tokens"):
        assert history(runs[1], key) == pytest.approx(history(runs[0], key), rel=1e-5), key


def test_a_metric_pads_only_the_evaluation(said):
    data = token_rows("sft", 5)
    run = trainer("sft", data, compute_metrics=lambda prediction: {"shape": prediction.predictions.shape[::2]})
    forwards = ForwardWatcher(run.model)
    run.train()
    assert forwards.layouts == {"tree"}
    metrics = run.evaluate(data)
    assert metrics["eval_shape"] == (5, 400)
    assert metrics["eval_loss"] == pytest.approx(loss_and_gradient(run.model, data)[0], rel=1e-5)
    assert "Evaluation uses padded rows" in said()


def test_a_collator_gets_the_other_columns_on_request():
    seen = set()

    def watching(batch):
        seen.update(batch[0])
        return collator([{name: row[name] for name in ("input_ids", "labels")} for row in batch])

    data = [row | {"weight": 2} for row in rows("text", 2)]
    trainer("sft", data, data_collator=watching).train()
    assert seen == {"input_ids", "labels"}
    trainer("sft", data, data_collator=watching, remove_unused_columns=False).train()
    assert seen == {"input_ids", "labels", "text", "weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "tree", "label_smoothing_factor": 0.1}, "layout='tree' cannot be used with label_smoothing_factor"),
        ({"max_tokens_per_micro_batch": 9, "data_collator": collator}, "Unset max_tokens_per_micro_batch"),
        ({"loss_averages_over": "examples"}, "describes a compute_loss or a compute_loss_func of your own"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        trainer("sft", None, **options)


def test_a_family_whose_balancing_loss_is_missing_is_named(said):
    trainer("sft", None, tiny_model("llama4_text", router_aux_loss_coef=0.01))
    assert "has no balancing loss of the usual form" in said()
