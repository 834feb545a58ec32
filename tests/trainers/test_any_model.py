"""`Trainer` takes the step of the whole batch, for any model and any source of loss."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from support import tasks
from support.models import tiny_model
from support.oracle import balancing_loss, flat_gradient, flat_weights, gap
from support.runs import GradientWatcher, history, trainer
from support.tasks import next_token_loss, pad, task, token_loss
from support.text import tokenizer
from truestep import InputError, LossReport, Trainer

SPLITS = [(8, 1), (1, 8), (3, 3)]


def whole_batch(model, rows, loss_of=lambda outputs, batch: outputs["loss"], collator=pad):
    model, batch = copy.deepcopy(model), collator(rows)
    loss = loss_of(model(**batch), batch)
    loss.backward()
    return loss.item(), flat_gradient(model)


def split_step(model, rows, split, **options):
    """The eval loss before a step over all the rows, that step's gradient, and the finished trainer."""
    watcher = GradientWatcher()
    run = trainer(
        "any",
        rows,
        copy.deepcopy(model),
        callbacks=[watcher],
        per_device_train_batch_size=split[0],
        per_device_eval_batch_size=split[0],
        gradient_accumulation_steps=split[1],
        **{"data_collator": pad, **options},
    )
    eval_loss = run.evaluate(rows)["eval_loss"]
    run.train()
    return eval_loss, watcher.gradients[0], run


def check_splits(model, rows, expected, splits=SPLITS, **options):
    for split in splits:
        eval_loss, gradient, run = split_step(model, rows, split, **options)
        eval_loss *= len(rows) if recorded()["unit"] == "nothing" else 1  # a sum is evaluated per example
        assert [eval_loss, *history(run)] == pytest.approx([expected[0]] * 2, rel=1e-5), split
        assert gap(gradient, expected[1]) <= 1e-5, split
    return run


def recorded():
    return json.loads(Path("out/run.json").read_text())["loss"]


class DoublesTheLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (2 * outputs["loss"], outputs) if return_outputs else 2 * outputs["loss"]


def energy(outputs, labels, num_items_in_batch):
    """A mean over examples, for the tasks whose own loss needs more than logits and `labels`."""
    return outputs.get("logits", outputs.get("start_logits"))[:, :2].square().mean()


@pytest.mark.parametrize("source", ["the model's own", "compute_loss_func", "compute_loss"])
@pytest.mark.parametrize("name", tasks.NAMES)
@pytest.mark.slow_unless(lambda name, source: source != "compute_loss" or name in tasks.NAMES[::3])
def test_gradient_and_eval_loss_are_those_of_the_whole_batch(name, source):
    it = task(name)
    options, unit = {}, it.unit

    def loss_of(outputs, batch):
        own = outputs["loss"] if name != "MoE" else next_token_loss(outputs, batch["labels"])
        if source != "compute_loss_func":
            return own * (2 if source == "compute_loss" else 1)
        return it.loss_of_logits(outputs, batch["labels"]) if it.loss_of_logits else energy(outputs, None, None)

    def summed_and_divided(outputs, labels, num_items_in_batch):
        return it.loss_of_logits(outputs, labels, "sum") / num_items_in_batch

    if source == "compute_loss":
        options = {"subclass": DoublesTheLoss}
    elif source == "compute_loss_func":
        options = {"compute_loss_func": summed_and_divided if it.loss_of_logits else energy}
        unit = "examples" if name.startswith("CTC") else unit

    model = copy.deepcopy(it.model)
    loss = loss_of(model(**pad(it.rows)), pad(it.rows))
    loss = loss + (balancing_loss(model, [row["input_ids"] for row in it.rows]) if name == "MoE" else 0)
    loss.backward()
    check_splits(it.model, it.rows, (loss.item(), flat_gradient(model)), **options)
    assert (recorded()["unit"], recorded()["exact"]) == (unit, True)
    # Its softmax over positions takes in the padding.
    assert recorded()["collated_together"] == (name == "extractive QA" and source != "compute_loss_func")


def test_a_token_classifier_with_1_2_9_and_20_labels():
    rows = [{"input_ids": list(range(4, 24)), "labels": list(range(n)) + [-100] * (20 - n)} for n in (1, 2, 9, 20)]
    model = task("token classification").model
    check_splits(model, rows, whole_batch(model, rows), splits=[(4, 1), (1, 4)])


def per_example(outputs, labels):
    losses = functional.cross_entropy(outputs["logits"].mT, labels, reduction="none")
    return (losses.sum(1) / (labels != -100).sum(1)).mean()


@pytest.mark.parametrize(
    ("unit", "loss_of"),
    [
        ("label_tokens", token_loss),
        ("shifted_label_tokens", next_token_loss),
        ("examples", per_example),
        ("nothing", lambda outputs, labels: token_loss(outputs, labels, "sum")),
    ],
)
@pytest.mark.parametrize("zeroed", [False, True], ids=["random", "equal losses"])
def test_what_a_plain_modules_loss_averages_over_is_measured(unit, loss_of, zeroed):
    model, rows = tasks.Tagger(), task("causal LM").rows
    if zeroed:
        model.head.weight.data.zero_(), model.head.bias.data.zero_()
    expected = whole_batch(model, rows, lambda outputs, batch: loss_of(outputs, batch["labels"]))
    check_splits(model, rows, expected, compute_loss_func=lambda outputs, labels, **_: loss_of(outputs, labels))
    assert recorded()["unit"] == unit


def test_a_stated_unit_is_used_and_a_wrong_one_is_pointed_out(said):
    it = task("plain module")
    check_splits(it.model, it.rows, whole_batch(it.model, it.rows), loss_averages_over="label_tokens")
    assert "would be exact" not in said()
    eval_loss, _, _ = split_step(it.model, it.rows, (1, 8), loss_averages_over="examples")
    assert eval_loss == pytest.approx(sum(whole_batch(it.model, [row])[0] for row in it.rows) / 8)
    assert "'label_tokens' would be exact" in said()


class Normalised(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, 3))

    def forward(self, features, labels=None):
        logits = self.layers(features)
        return (logits,) if labels is None else (functional.cross_entropy(logits, labels), logits)


def class_weighted(outputs, labels, num_items_in_batch):
    weights = torch.tensor([1.0, 2.0, 9.0])[labels]
    return weights @ functional.cross_entropy(outputs[0], labels, reduction="none") / weights.sum()


def in_batch_negatives(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs[0] @ outputs[0].T, torch.arange(len(labels)))


@pytest.mark.parametrize(
    ("norm", "loss"), [(nn.BatchNorm1d, None), (nn.LayerNorm, class_weighted), (nn.LayerNorm, in_batch_negatives)]
)
def test_a_loss_that_couples_examples_is_named_once_and_keeps_the_users_micro_batches(said, norm, loss):
    torch.manual_seed(0)
    model, rows = Normalised(norm), [{"features": torch.randn(4), "labels": n % 3} for n in range(8)]
    _, gradient, run = split_step(model, rows, (4, 2), compute_loss_func=loss)

    for part in (pad(rows[:4]), pad(rows[4:])):
        (loss(model(part["features"]), part["labels"], None) if loss else model(**part)[0]).div(2).backward()
    assert gap(gradient, flat_gradient(model)) <= 1e-5
    assert all(map(torch.equal, run.model.buffers(), model.buffers())), "the probe must not touch running statistics"
    assert said().count("depends on which examples share a micro-batch") == 1
    assert f"off by {recorded()['gap']:.2%}" in said()
    assert recorded()["exact"] is False


@pytest.mark.parametrize(
    ("name", "rows", "collator", "count"),
    [
        ("causal LM", [{"input_ids": [5] * 5, "labels": [5] * 5}] * 2, pad, 8),
        ("causal LM", [{"input_ids": [5, 6, 7, 8]}] * 3, hf.DataCollatorWithFlattening(), 9),
        ("T5", [{"input_ids": [5] * 3, "labels": [5] * 5}] * 2, pad, 10),
    ],
)
def test_a_loss_is_given_its_own_micro_batchs_number_of_targets(name, rows, collator, count):
    given = []

    def loss(outputs, labels, num_items_in_batch):
        given.append(int(num_items_in_batch))
        return outputs.logits.mean()

    split_step(task(name).model, rows * 2, (len(rows), 2), compute_loss_func=loss, data_collator=collator)
    assert given[-2:] == [count, count]


class Wrapper(nn.Module):
    """Hands its `**kwargs` on, as composite models do."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.given = inner, set()

    def forward(self, input_ids, attention_mask, labels, **kwargs):
        self.given |= kwargs.keys()
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)


@pytest.mark.parametrize(("name", "consents"), [("plain module", False), ("causal LM", True)])
def test_a_model_gets_the_number_of_items_only_with_its_consent(name, consents):
    it = task(name)
    model = Wrapper(it.model)
    if consents:
        model.accepts_loss_kwargs = True
    options = {"loss_averages_over": it.unit}
    run = check_splits(model, it.rows, whole_batch(model, it.rows), **options)
    assert run.model.given == ({"num_items_in_batch"} if consents else set())


@pytest.mark.parametrize("name", ["causal LM", "T5", "token classification", "sequence classification"])
def test_label_smoothing(name):
    it = task(name)

    def smoothed(outputs, batch):
        log_probs = outputs.logits.log_softmax(-1)
        uniform = {"logits": outputs.logits}, batch["labels"]
        labels = batch["labels"][:, 1:] if name == "causal LM" else batch["labels"]
        log_probs = log_probs[:, :-1] if name == "causal LM" else log_probs
        return 0.9 * it.loss_of_logits(*uniform) - 0.1 * log_probs[labels != -100].mean()

    check_splits(it.model, it.rows, whole_batch(it.model, it.rows, smoothed), label_smoothing_factor=0.1)


def without_labels(row):
    return row | {"labels": [-100] * len(row["labels"])}


@pytest.mark.parametrize("name", ["masked LM", "causal LM"])
def test_a_micro_batch_without_labels_adds_nothing(name):
    it = task(name)
    rows = [*map(without_labels, it.rows[:3]), *it.rows[3:]]
    check_splits(it.model, rows, whole_batch(it.model, rows))


@pytest.mark.parametrize("fp16", [False, True])
def test_a_step_without_labels_changes_nothing_and_is_counted(said, fp16):
    it = task("masked LM")

    def train(rows):
        settings = {"per_device_train_batch_size": 4, "optim": "adamw_torch", "weight_decay": 0.1, "fp16": fp16}
        run = trainer("any", rows, copy.deepcopy(it.model), data_collator=pad, **settings)
        return run.train(), flat_weights(run.model)

    (output, weights), (expected, expected_weights) = (
        train([*it.rows[:4], *map(without_labels, it.rows)]),
        train(it.rows[:4]),
    )
    assert torch.equal(weights, expected_weights)
    assert (output.global_step, output.training_loss) == (3, expected.training_loss)
    assert "2 of 3 steps had no labels" in said()


def test_a_short_last_step_logs_the_same_loss_and_gradient_norm():
    it = task("sequence classification")
    _, _, run = split_step(it.model, it.rows[:1] * 10, (2, 2), learning_rate=0)
    for key in ("loss", "grad_norm"):
        assert history(run, key) == pytest.approx([history(run, key)[0]] * 3, rel=1e-6)


def test_the_balancing_loss_is_logged_weighted_on_request_and_sees_packed_rows_apart():
    it = task("MoE")
    sequences, plain_model = [row["input_ids"] for row in it.rows], tiny_model("mixtral")
    plain_loss, imbalance = whole_batch(plain_model, it.rows)[0], balancing_loss(plain_model, sequences).item() / 0.5
    flattening = {"data_collator": hf.DataCollatorWithFlattening()}
    for model, options, weight in [
        (it.model, {}, 0.5),
        (it.model, flattening, 0.5),
        (it.model, {"router_aux_loss_coef": 0}, 0),
        (plain_model, {}, 0),
        (plain_model, {"router_aux_loss_coef": 2}, 2),
    ]:
        _, _, run = split_step(model, it.rows, (3, 3), **options)
        assert history(run) == pytest.approx([plain_loss + weight * imbalance], rel=1e-5)
        assert history(run, "aux_loss") == pytest.approx([imbalance] if weight else [], rel=1e-5)
    with pytest.raises(InputError, match="router_aux_loss_coef is set, but LlamaForCausalLM has no balancing loss"):
        trainer("any", None, router_aux_loss_coef=1)


def test_extra_terms_and_metrics_are_averaged_exactly_and_logged():
    it = task("plain module")

    def report(outputs, labels, num_items_in_batch=None):
        logits, is_labelled = outputs["logits"], labels != -100
        hits = (logits.argmax(-1) % 2 == labels % 2)[is_labelled]
        return LossReport(
            token_loss(outputs, labels),
            terms={"z": logits[is_labelled].logsumexp(-1).square().mean(), "first": (logits[:, 0].mean(), "examples")},
            metrics={"hits": hits, "hits_too": hits.float().mean(), "labels": (is_labelled.sum(), len(labels))},
        )

    def total(outputs, batch):
        parts = report(outputs, batch["labels"])
        return parts.loss + parts.terms["z"] + parts.terms["first"][0]

    run = check_splits(it.model, it.rows, whole_batch(it.model, it.rows, total), compute_loss_func=report)
    whole = report(it.model(**pad(it.rows)), pad(it.rows)["labels"])
    expected = {
        "z": whole.terms["z"].item(),
        "first": whole.terms["first"][0].item(),
        "hits": whole.metrics["hits_too"].item(),
        "hits_too": whole.metrics["hits_too"].item(),
        "labels": whole.metrics["labels"][0].item() / 8,
    }
    assert {name: run.state.log_history[0][name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_random_collator_does_not_mislead_the_probe_or_verify():
    tok = tokenizer()
    tok.mask_token = "<|open|>"
    collator = hf.DataCollatorForLanguageModeling(tok, mlm_probability=0.5, random_replace_prob=0)
    it = task("masked LM")
    rows = [{"input_ids": row["input_ids"]} for row in it.rows]
    run = trainer("any", rows, it.model, data_collator=collator, per_device_train_batch_size=2, global_batch_size=8)
    assert all(row["same"] for row in run.verify())
    run.train()
    assert (recorded()["unit"], recorded()["exact"]) == ("label_tokens", True)


def test_a_collator_for_single_rows_trains_unchecked(said):
    def alone(rows):
        [row] = rows
        return pad([row])

    it = task("plain module")
    check_splits(it.model, it.rows, whole_batch(it.model, it.rows), splits=[(1, 8)], data_collator=alone)
    assert "unchecked: a batch of 2 rows or its parts raised ValueError" in said()
    assert recorded()["exact"] is None


def test_the_sequences_of_a_packed_row_do_not_see_each_other():
    it = task("causal LM")
    run = check_splits(it.model, it.rows, whole_batch(it.model, it.rows), data_collator=hf.DataCollatorWithFlattening())
    assert run.model.config.use_cache


def test_the_weight_of_a_rare_class_is_found(said):
    torch.manual_seed(0)
    rows = [{"features": torch.randn(4), "labels": 2 * (n % 50 == 1)} for n in range(200)]
    trainer(
        "any", rows, Normalised(nn.LayerNorm), data_collator=pad, compute_loss_func=class_weighted, max_steps=1
    ).train()
    assert recorded()["exact"] is False


def test_rows_that_are_all_alike_are_not_taken_as_proof(said):
    it = task("plain module")
    split_step(it.model, it.rows[1:2] * 8, (2, 4))
    assert recorded()["exact"] is None
    assert "too alike to check" in said()


class Quirky(Normalised):
    """Has a loss only in train mode, a frozen BatchNorm, and a buffer that counts its calls."""

    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.tensor(0))

    def train(self, mode=True):
        super().train(mode).layers[1].eval()
        return self

    def forward(self, features, labels):
        self.calls = self.calls + 1
        return {"loss": super().forward(features, labels)[0] if self.training else None}


def test_the_probe_measures_the_loss_of_training_and_leaves_no_trace():
    rows = [{"features": torch.randn(4), "labels": n % 3} for n in range(8)]
    run = trainer("any", rows, Quirky(), data_collator=pad, per_device_train_batch_size=1, global_batch_size=8)
    assert all(row["same"] for row in run.verify())
    run.train()
    assert (recorded()["exact"], run.model.calls) == (True, 8)


def test_noise_that_only_training_has_does_not_mislead_the_probe():
    it = task("CTC sum")
    it.model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**it.model.config.to_diff_dict() | {"mask_time_prob": 0.5}))
    split_step(it.model, it.rows, (2, 4))
    assert (recorded()["unit"], recorded()["exact"]) == ("nothing", True)


@pytest.mark.parametrize(("reduction", "unit"), [("sum", "nothing"), ("mean", "label_tokens")])
def test_a_random_loss_is_still_told_to_be_a_sum_or_a_mean(said, reduction, unit):
    def noisy(outputs, labels, num_items_in_batch):
        return token_loss({"logits": outputs["logits"] + torch.randn_like(outputs["logits"]) / 4}, labels, reduction)

    it = task("plain module")
    split_step(it.model, it.rows, (2, 4), compute_loss_func=noisy)
    assert (recorded()["unit"], recorded()["exact"]) == (unit, None)
    assert "unchecked: it is random" in said()


def test_a_loss_that_is_assigned_later_or_reads_the_runs_state_is_measured():
    it = task("plain module")
    run = trainer("any", it.rows, it.model, data_collator=pad)
    run.evaluate(it.rows)
    run.compute_loss_func = lambda outputs, labels, **_: token_loss(outputs, labels, "sum") / run.state.max_steps
    run.train()
    assert (recorded()["unit"], recorded()["exact"]) == ("nothing", True)
