"""Evaluation with `compute_metrics`, `predict`, and generation."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from support.models import tiny_model
from support.runs import trainer
from support.tasks import pad, task
from support.text import assistant, tokenizer, user
from truestep import InputError, Trainer


def evaluator(it, **options):
    return trainer("any", None, it.model, **{"data_collator": pad, "per_device_eval_batch_size": 3, **options})


def seen_by_compute_metrics(it, **options):
    seen = []
    evaluator(it, compute_metrics=lambda prediction: seen.append(prediction) or {}, **options).evaluate(it.rows)
    [prediction] = seen
    return prediction


@pytest.mark.parametrize(
    "name", ["sequence classification", "token classification", "T5", "regression", "plain module"]
)
def test_predictions_are_those_of_transformers_trainer(name):
    it = task(name)
    args = hf.TrainingArguments("theirs", per_device_eval_batch_size=3, use_cpu=True, disable_tqdm=True)
    expected, found = hf.Trainer(copy.deepcopy(it.model), args, pad).predict(it.rows), evaluator(it).predict(it.rows)
    torch.testing.assert_close(found.predictions, expected.predictions)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    assert expected.metrics.keys() - found.metrics.keys() <= {"test_model_preparation_time"}


def test_several_labels_and_outputs_come_as_tuples():
    prediction = seen_by_compute_metrics(task("extractive QA"))
    assert [part.shape for part in prediction.predictions] == [(8, 20), (8, 20)]
    assert prediction.label_ids[1].tolist() == [row["end_positions"] for row in task("extractive QA").rows]


def test_metrics_are_prefixed_logged_and_the_same_every_time():
    it = task("sequence classification")

    def metrics(prediction):
        logits, labels = prediction
        return {"accuracy": np.float32((logits.argmax(-1) == labels).mean()), "table": np.eye(2), "gap": float("nan")}

    run = evaluator(it, compute_metrics=metrics, eval_dataset={"all": it.rows, "two": it.rows[:2]})
    results = [run.evaluate() for _ in range(3)]
    hits = it.model.eval()(**pad(it.rows)).logits.argmax(-1) == pad(it.rows)["labels"]
    assert [result["eval_all_accuracy"] for result in results] == [hits.float().mean().item()] * 3
    assert results[0]["eval_two_accuracy"] == hits[:2].float().mean().item()
    row = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[0])
    assert (row["eval_all_table"], row["eval_all_gap"]) == ([[1, 0], [0, 1]], None)


def test_logits_can_be_reduced_first_kept_in_batches_or_given_with_inputs():
    it = task("token classification")
    whole = seen_by_compute_metrics(it, include_for_metrics=["inputs", "loss"])
    assert (whole.predictions.shape, whole.inputs.shape, whole.losses.shape) == ((8, 20, 60), (8, 20), (8,))

    reduced = seen_by_compute_metrics(it, preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))
    is_labelled = whole.label_ids != -100
    assert reduced.predictions[is_labelled].tolist() == whole.predictions.argmax(-1)[is_labelled].tolist()

    batches = seen_by_compute_metrics(it, eval_do_concat_batches=False)
    assert [labels.shape for labels in batches.label_ids] == [(3, 20), (3, 11), (2, 14)]


def test_prediction_loss_only_skips_the_metrics():
    it = task("plain module")
    metrics = evaluator(it, compute_metrics=lambda _: {"mine": 1}, prediction_loss_only=True).evaluate(it.rows)
    assert ("eval_loss" in metrics, "eval_mine" in metrics) == (True, False)


@pytest.mark.parametrize("name", ["sequence classification", "plain module"])
def test_rows_without_labels_get_predictions_and_no_loss(name):
    it = task(name)
    run = evaluator(it, compute_metrics=lambda prediction: {"labels": len(prediction.label_ids)})
    output = run.predict([{key: value for key, value in row.items() if key != "labels"} for row in it.rows])
    assert (output.label_ids, "test_loss" in output.metrics, "test_labels" in output.metrics) == (None, False, False)
    np.testing.assert_array_equal(output.predictions, run.predict(it.rows).predictions)


def test_a_compute_loss_that_withholds_its_outputs_is_told_so():
    class Terse(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs)["loss"]

    it = task("plain module")
    assert evaluator(it, subclass=Terse).evaluate(it.rows)["eval_loss"] > 0
    with pytest.raises(InputError, match=r"must return \(loss, outputs\)"):
        evaluator(it, subclass=Terse).predict(it.rows)


def without_padding(tokens, pad_token_id):
    return np.trim_zeros(np.array(tokens.tolist()) - pad_token_id, "b").tolist()


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_generates_as_it_does_for_each_row_alone(batch_size, beams):
    it = task("T5")
    it.model.eval()
    collator = hf.DataCollatorForSeq2Seq(tokenizer(), it.model)
    settings = {"predict_with_generate": True, "generation_max_length": 7, "generation_num_beams": beams}
    output = evaluator(it, data_collator=collator, per_device_eval_batch_size=batch_size, **settings).predict(it.rows)
    for row, generated, labels in zip(it.rows, output.predictions, output.label_ids, strict=True):
        alone = it.model.generate(torch.tensor([row["input_ids"]]), max_length=7, num_beams=beams)[0]
        assert without_padding(generated, 0) == without_padding(alone, 0)
        assert labels[labels != -100].tolist() == row["labels"]
    assert output.metrics["test_loss"] == pytest.approx(it.model(**pad(it.rows)).loss.item(), rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_decoder_continues_the_prompt_and_never_sees_its_answer(batch_size):
    model, prompts = tiny_model(), [list(range(10, 10 + n)) for n in (1, 7, 3, 12)]
    rows = [
        {"input_ids": [*p, 5, 6], "attention_mask": [1] * (len(p) + 2), "labels": [-100] * len(p) + [5, 6]}
        for p in prompts
    ]
    settings = {"predict_with_generate": True, "generation_max_length": 5, "per_device_eval_batch_size": batch_size}
    run = trainer("any", None, model, data_collator=pad, **settings)
    output = run.predict(rows)
    expected = [model.generate(torch.tensor([p]), max_new_tokens=5)[0, len(p) :].tolist() for p in prompts]
    assert (output.predictions.tolist(), output.label_ids.tolist()) == (expected, [[5, 6]] * 4)

    unlabelled = [{"input_ids": p, "attention_mask": [1] * len(p)} for p in prompts]
    assert run.predict(unlabelled, max_new_tokens=2).predictions.tolist() == [tokens[:2] for tokens in expected]
    with pytest.raises(InputError, match="no prompt to continue"):
        run.predict([row | {"labels": row["input_ids"]} for row in rows])


def test_sft_metrics_can_judge_the_generated_last_answer():
    tok, seen = tokenizer(), []
    messages = [user("why"), assistant("rain"), user("today"), assistant("the red fox")]
    settings = {"predict_with_generate": True, "generation_max_length": 4}
    run = trainer("sft", None, compute_metrics=lambda prediction: seen.extend(prediction) or {}, **settings)
    run.evaluate([{"messages": messages}])
    prompt = tok.apply_chat_template(messages[:3], add_generation_prompt=True, return_tensors="pt")
    assert seen[0].tolist() == run.model.generate(**prompt, max_new_tokens=4)[:, -4:].tolist()
    assert tok.decode([token for token in seen[1][0] if token != -100]) == "the red fox<|close|>"


def test_options_of_generation_are_not_ignored():
    it = task("plain module")
    with pytest.raises(InputError, match="num_beams: options of generation need predict_with_generate"):
        evaluator(it).evaluate(it.rows, num_beams=2)
    with pytest.raises(InputError, match="Tagger cannot generate"):
        evaluator(it, predict_with_generate=True)


def test_a_list_of_outputs_is_joined_output_by_output():
    it = task("sequence classification")
    prediction = seen_by_compute_metrics(it, preprocess_logits_for_metrics=lambda logits, _: [logits, logits[:, :2]])
    assert [part.shape for part in prediction.predictions] == [(8, 3), (8, 2)]


def test_sft_predicts_in_the_datasets_order_even_where_it_trains_shuffled_and_packed():
    rows = [{"input_ids": [5, *[10 + n] * (1 + n % 3)]} for n in range(9)]
    output = trainer("sft", None, shuffle_dataset=True, packing=True, packing_strategy="wrapped").predict(rows)
    assert output.label_ids[:, 1].tolist() == list(range(10, 19))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_models_own_max_length_does_not_count_the_padded_prompt(batch_size):
    model = tiny_model("mixtral", output_router_logits=True, eos_token_id=None)
    model.generation_config.max_length = 16
    rows = [{"input_ids": [5] * n, "attention_mask": [1] * n} for n in (3, 12)]
    run = trainer(
        "any", None, model, data_collator=pad, predict_with_generate=True, per_device_eval_batch_size=batch_size
    )
    assert run.predict(rows).predictions.shape == (2, 16)


def test_generation_max_length_wins_over_the_models_max_new_tokens():
    it = task("T5")
    it.model.generation_config.update(max_new_tokens=12, eos_token_id=None)
    assert evaluator(it, predict_with_generate=True, generation_max_length=4).predict(it.rows).predictions.shape == (
        8,
        4,
    )


def test_rows_without_labels_are_generated_from_with_no_forward_pass_before():
    it = task("T5")
    rows = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in it.rows]
    run = trainer("any", None, it.model, data_collator=pad, predict_with_generate=True, generation_max_length=5)
    found = run.predict(rows)
    assert found.predictions.tolist() == it.model.eval().generate(**pad(rows), max_length=5).tolist()
    assert found.label_ids is None
