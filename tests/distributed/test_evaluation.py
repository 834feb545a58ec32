"""Evaluation gives every example once, in order and as it was, on any number of processes."""

import gc
import threading
import weakref
from dataclasses import dataclass

import accelerate
import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from support.models import tiny_model
from support.oracle import loss_and_gradient
from support.processes import outcomes, values
from support.runs import trainer
from support.tasks import pad, task, token_loss
from support.text import token_rows
from truestep import InputError, Trainer, TruestepError

ddp_and_fsdp = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


def listed(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@dataclass(frozen=True)
class Detection:
    boxes: torch.Tensor
    caption: str


class Detector(nn.Module):
    """Finds as many boxes as it is told to."""

    def __init__(self, outputs=("found",)):
        super().__init__()
        self.weight, self.outputs = nn.Parameter(torch.ones(4)), outputs

    def forward(self, count, labels=None):
        found = [Detection(self.weight * torch.full((n, 4), n), f"{n} boxes") for n in count]
        everything = {
            "found": found,
            "boxes": [it.boxes for it in found],
            "scores": torch.tensor(count).bfloat16(),
            "nested": {"captions": tuple(it.caption for it in found), "first": torch.tensor(count)[:, None]},
            "all_boxes": torch.cat([it.boxes for it in found]),
            "lock": [threading.Lock() if n == 3 else None for n in count],
        }
        loss = torch.stack([it.boxes.mean() for it in found]).mean()
        return {"loss": loss} | {name: everything[name] for name in self.outputs}


def detection_rows(counts):
    return [
        {"count": n, "labels": {"boxes": torch.ones(n, 4), "name": f"image {place}"}} for place, n in enumerate(counts)
    ]


def predictor(model, **options):
    return trainer("any", None, model, **{"data_collator": listed, "per_device_eval_batch_size": 2, **options})


@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, False), (3, False), (2, True)])
@pytest.mark.slow_unless(lambda size, fsdp: fsdp or size != 2)
def test_ragged_objects_come_back_once_in_order_and_as_they_were(size, fsdp):
    all_counts = [[3], [2, 2], [1, 3, 2, 2, 5], [1, 3, 1, 1, 2, 2, 4], list(range(1, 60))]

    def predict(_):
        run = predictor(Detector(), eval_use_gather_object=True, fsdp=fsdp)
        return [run.predict(detection_rows(counts)) for counts in all_counts * 2]

    for outputs in values(size, predict):
        for output, counts in zip(outputs, all_counts * 2, strict=True):
            assert [(type(it), it.caption) for it in output.predictions] == [(Detection, f"{n} boxes") for n in counts]
            assert [it.boxes.tolist() for it in output.predictions] == [[[n] * 4] * n for n in counts]
            assert [it["name"] for it in output.label_ids] == [f"image {place}" for place in range(len(counts))]
            assert [it["boxes"].shape for it in output.label_ids] == [(n, 4) for n in counts]
            assert output.metrics["test_loss"] == pytest.approx(np.mean(counts))


def test_several_outputs_come_as_a_dict_by_name():
    run = predictor(Detector(("boxes", "scores", "nested")), eval_use_gather_object=True)
    [_, second, _] = run.predict(detection_rows([1, 3, 2])).predictions
    assert second["nested"].pop("captions") == "3 boxes"
    expected = {
        "boxes": torch.full((3, 4), 3.0),
        "scores": torch.tensor(3).bfloat16(),
        "nested": {"first": torch.tensor([3])},
    }
    torch.testing.assert_close(second, expected)

    it = task("extractive QA")
    output = predictor(it.model, data_collator=pad, eval_use_gather_object=True).predict(it.rows)
    assert output.predictions[2].keys() == {"start_logits", "end_logits"}
    assert output.label_ids[2] == {name: it.rows[2][name] for name in ("start_positions", "end_positions")}


@pytest.mark.parametrize(("counts", "batch_size"), [([1, 3], 1), ([1, 3], 2), ([2, 2], 2), ([1, 1, 1], 1)])
def test_what_cannot_be_arrays_takes_the_object_path_with_one_line(counts, batch_size, said):
    run = predictor(Detector(("boxes",)), per_device_eval_batch_size=batch_size)
    rows = [{"count": n, "labels": torch.ones(n, 4)} for n in counts]
    for _ in range(2):
        output = run.predict(rows)
        assert (
            [it.shape for it in output.predictions] == [it.shape for it in output.label_ids] == [(n, 4) for n in counts]
        )
    assert said().count("eval_use_gather_object") == 1


def test_an_output_without_a_row_for_each_example_is_not_cut_even_where_its_length_fits(said):
    output = predictor(Detector(("all_boxes", "scores")), eval_use_gather_object=True).predict(
        detection_rows([1, 1, 2, 3])
    )
    assert [len(it["all_boxes"]) for it in output.predictions] == [2, 2, 5, 5]
    assert "predictions['all_boxes'] has no row for each example" in said()


def test_an_unpicklable_result_is_named_on_all_processes():
    def predict(_):
        predictor(Detector(("lock",)), eval_use_gather_object=True).predict(detection_rows([1, 2, 3, 4]))

    for outcome in outcomes(2, predict):
        assert isinstance(outcome.error, TruestepError)
        assert "Rank 1 cannot pickle the results of the batch that opens with example 3" in str(outcome.error)
    assert len(predictor(Detector(("lock",))).predict(detection_rows([1, 2, 3, 4])).predictions) == 4


@ddp_and_fsdp
@pytest.mark.parametrize("settings", [{"eval_use_gather_object": True}, {}, {"eval_do_concat_batches": False}], ids=str)
@pytest.mark.slow
def test_yolos_shows_the_metric_what_it_shows_on_one_process(settings, fsdp):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.YolosForObjectDetection(hf.YolosConfig(image_size=[8, 8], patch_size=4, num_detection_tokens=5, **sizes))
    rows = [
        {
            "pixel_values": torch.randn(3, 8, 8),
            "labels": {"class_labels": torch.ones(n).long(), "boxes": torch.rand(n, 4) / 2},
        }
        for n in (1, 3, 2, 2, 0, 4, 1)
    ]

    def collate(rows):
        return listed(rows) | {"pixel_values": torch.stack([row["pixel_values"] for row in rows])}

    def seen(_, **more):
        calls = []
        if more:  # as scripts do, and which makes transformers' loss reduce across processes
            torch.distributed.init_process_group("gloo")
            accelerate.PartialState(cpu=True)
        run = predictor(
            model, data_collator=collate, compute_metrics=lambda it: calls.append(tuple(it)) or {}, **settings, **more
        )
        return [run.evaluate(rows[:count])["eval_loss"] for count in (1, 5, 7) * 2], calls

    on_two, on_one = values(2, lambda rank: seen(rank, fsdp=fsdp)), seen(0)
    for found in on_two:
        torch.testing.assert_close(found, on_one)
    if "eval_do_concat_batches" not in settings:
        predictions, labels = on_one[1][2]
        torch.testing.assert_close(labels, [row["labels"] for row in rows])
        torch.testing.assert_close(predictions[6]["pred_boxes"], model(rows[6]["pixel_values"][None]).pred_boxes[0])


@ddp_and_fsdp
@pytest.mark.parametrize("name", ["token classification", "regression", "text encoder-decoder"])
@pytest.mark.slow_unless(lambda name, fsdp: fsdp == (name == "text encoder-decoder"))
def test_arrays_are_those_of_one_process(name, fsdp):
    def predict(_, **more):
        it = task(name)
        output = predictor(it.model, data_collator=pad, include_for_metrics=["loss"], **more).predict(
            it.rows * 9 + it.rows[:5]
        )
        return output.predictions, output.label_ids, output.metrics["test_loss"]

    for found in values(3, lambda rank: predict(rank, fsdp=fsdp)):
        torch.testing.assert_close(found, predict(0))


@ddp_and_fsdp
@pytest.mark.parametrize("name", ["T5", "causal LM"])
@pytest.mark.slow_unless(lambda name, fsdp: fsdp == (name == "T5"))
def test_generation_of_uneven_lengths_with_idle_processes(name, fsdp):
    def predict(_, **more):
        it = task(name)
        rows = [row | {"labels": [-100, *row["labels"][1:]]} for row in it.rows] if name == "causal LM" else it.rows
        it.model.generation_config.eos_token_id = list(range(0, it.model.config.vocab_size, 4))
        run = predictor(it.model, data_collator=pad, predict_with_generate=True, generation_max_length=9, **more)
        return [run.predict(part).predictions.tolist() for part in (rows[:1], rows[:5], rows)]

    assert values(2, lambda rank: predict(rank, fsdp=fsdp)) == [predict(0)] * 2


@ddp_and_fsdp
def test_the_eval_loss_of_very_uneven_rows_is_their_token_mean(fsdp):
    rows = [{"input_ids": list(range(4, 4 + n)), "labels": [-100, *range(5, 4 + n)]} for n in (2, 3, 30, 31, 7)]
    found = values(
        2, lambda _: trainer("sft", None, per_device_eval_batch_size=1, fsdp=fsdp).evaluate(rows)["eval_loss"]
    )
    assert found == pytest.approx([loss_and_gradient(tiny_model(), rows)[0]] * 2, rel=1e-6)


def test_a_pair_won_on_one_process_and_lost_on_the_other_is_an_accuracy_of_a_half():
    [pair] = token_rows("dpo", 1)
    rows = [pair, pair | {"chosen_ids": pair["rejected_ids"], "rejected_ids": pair["chosen_ids"]}]
    evaluate = lambda _: trainer("dpo", None, ref_model=tiny_model(seed=1)).evaluate(rows)  # noqa: E731
    assert [it["eval_rewards/accuracies"] for it in values(2, evaluate)] == [0.5, 0.5]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("as_objects", [False, True])
def test_streamed_metrics_see_every_batch_once_and_in_order(size, as_objects):
    it = task("sequence classification")
    rows = it.rows * 5 + it.rows[:1]

    def evaluate(_):
        labels, flags = [], []

        def compute_metrics(batch, compute_result):
            assert isinstance(batch.predictions, list if as_objects else torch.Tensor)
            labels.extend(map(int, batch.label_ids))
            flags.append(compute_result)
            return {"seen": len(labels)} if compute_result else None

        options = {"compute_metrics": compute_metrics, "batch_eval_metrics": True, "eval_use_gather_object": as_objects}
        return predictor(it.model, data_collator=pad, **options).evaluate(rows)["eval_seen"], labels, flags

    assert values(size, evaluate) == [(41, [row["labels"] for row in rows], [False] * 20 + [True])] * size
    with pytest.raises(InputError, match="must take `compute_result`"):
        predictor(it.model, compute_metrics=lambda batch: {}, batch_eval_metrics=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compute_metrics": lambda batch, compute_result: {}, "batch_eval_metrics": True},
        {"compute_metrics": lambda _: {}, "preprocess_logits_for_metrics": lambda logits, _: logits[:, 0, 0]},
    ],
    ids=["loss alone", "streamed", "a slice"],
)
def test_logits_are_not_kept(options):
    it, logits, most = task("plain module"), [], []
    shape = torch.Size([2, 20, 60])

    def count_live_logits(_, __, outputs):
        logits.append(weakref.ref(outputs["logits"].untyped_storage()))
        if len(logits) % 40 == 0:
            copies = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == shape]
            most.append(max(len(copies), sum(storage() is not None for storage in logits)))

    it.model.register_forward_hook(count_live_logits)
    predictor(it.model, data_collator=pad, **options).evaluate(it.rows[:2] * 80)
    assert 0 < max(most) <= 12


@pytest.mark.parametrize("settings", [{}, {"eval_use_gather_object": True}], ids=str)
def test_a_list_of_two_outputs_is_not_taken_for_a_batch_of_two_examples(settings):
    it = task("sequence classification")
    both = {"preprocess_logits_for_metrics": lambda logits, _: [logits.argmax(-1), logits], "data_collator": pad}
    found = predictor(it.model, **both, **settings).predict(it.rows[:4]).predictions
    shapes = [[part.shape for part in entry] for entry in found] if settings else [part.shape for part in found]
    assert shapes == ([[(), (3,)]] * 4 if settings else [(4,), (4, 3)])


def test_streamed_entries_have_one_form():
    seen = []

    def compute_metrics(batch, compute_result):
        seen.extend(len(entry["all_boxes"].shape) for entry in batch.predictions)
        return {}

    options = {"compute_metrics": compute_metrics, "batch_eval_metrics": True, "eval_use_gather_object": True}
    predictor(Detector(("all_boxes", "scores")), **options).evaluate(detection_rows([3, 1, 1, 1]))
    assert seen == [2] * 4


def test_a_random_collator_draws_the_same_on_any_number_of_processes():
    def masking(rows):
        batch = pad(rows)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) < 0.7)}

    it = task("plain module")
    evaluate = lambda _: predictor(it.model, data_collator=masking).evaluate(it.rows)["eval_loss"]  # noqa: E731
    assert values(2, evaluate) == pytest.approx([evaluate(0)] * 2, rel=1e-6)


def test_a_loss_that_calls_the_parts_of_a_sharded_model():
    class ByParts(Trainer):
        def compute_loss(self, model, inputs, **_):
            return token_loss({"logits": model.head(model.embedding(inputs["input_ids"]))}, inputs["labels"])

    it = task("plain module")
    evaluate = lambda _: predictor(it.model, subclass=ByParts, data_collator=pad, fsdp=True).evaluate(it.rows)  # noqa: E731
    assert values(2, evaluate)[0]["eval_loss"] == pytest.approx(evaluate(0)["eval_loss"], rel=1e-6)
