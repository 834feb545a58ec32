"""`Trainer` cuts a micro-batch of uneven rows by length, where that pays and cannot change the step."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    BertForTokenClassification,
    GPT2Config,
    GPT2LMHeadModel,
    TrainerCallback,
)

from support.counting import Operations
from support.oracle import flat_gradient, gap
from support.processes import values
from support.runs import ForwardWatcher, first_step, trainer
from truestep.models.precision import Precision
from truestep.tasks.collated.trimming import Trimming, cost_of_a_pass

LENGTHS = [5, 120, 6, 7, 4, 110, 8, 5, 6, 7, 5, 6]


def encoder(kind=BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(BertConfig(vocab_size=50, num_labels=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes))


def rows(by_token=False):
    return [{"input_ids": [n + 1] * it, "labels": [n % 3] * it if by_token else n % 3} for n, it in enumerate(LENGTHS)]


def collator(multiple=1, label_padding=-100):
    def collate(batch):
        width = -(-max(len(row["input_ids"]) for row in batch) // multiple) * multiple

        def padded(values, value):
            return values + [value] * (width - len(values)) if isinstance(values, list) else values

        ids = torch.tensor([padded(row["input_ids"], 0) for row in batch])
        labels = torch.tensor([padded(row["labels"], label_padding) for row in batch])
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    return collate


def shapes(forwards, count):
    return [tuple(it["input_ids"].shape) for it in forwards.calls[-count:]]


@pytest.mark.parametrize(
    ("kind", "multiple", "expected"),
    [
        (BertForSequenceClassification, 1, [(2, 120), (10, 8)]),
        (BertForTokenClassification, 16, [(2, 128), (10, 16)]),
        (BertForSequenceClassification, 128, [(12, 128)]),
    ],
)
def test_parts_have_the_collators_own_widths_and_the_gradient_of_the_whole(kind, multiple, expected):
    model, data, collate = encoder(kind), rows(kind is BertForTokenClassification), collator(multiple)
    _, gradient, forwards = first_step("any", data, model, data_collator=collate)
    assert shapes(forwards, len(expected)) == expected
    model(**collate(data)).loss.backward()
    assert gap(gradient, flat_gradient(model)) < 1e-5


def decoder():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=256, n_layer=1, n_head=2, **no_dropout))


def adapted():
    lora = LoraConfig(task_type="TOKEN_CLS", target_modules=["query", "dense"], init_lora_weights=False)
    return get_peft_model(encoder(BertForTokenClassification), lora)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: encoder(BertForMaskedLM), {}),
        (lambda: encoder(BertForMaskedLM), {"gradient_checkpointing": True}),
        (decoder, {}),
        (adapted, {}),
    ],
    ids=["tied", "checkpointed", "conv1d", "lora"],
)
def test_parts_add_to_one_gradient_in_place(make, options):
    model, data = make(), rows(by_token=True)
    with Operations() as seen:
        _, gradient, forwards = first_step("any", data, model, data_collator=collator(), **options)
    assert shapes(forwards, 2) == [(2, 120), (10, 8)]
    tables_made = {tuple(it.inputs[1].shape) for it in seen.named("aten::embedding_dense_backward")}
    assert (10, 8) not in tables_made
    model(**collator()(data)).loss.backward()
    assert gap(gradient, flat_gradient(model)) < 1e-5


def test_in_bf16_the_parts_round_no_worse_than_the_whole():
    model, data = encoder(BertForMaskedLM), rows(by_token=True)
    _, gradient, forwards = first_step("any", data, model, data_collator=collator(), bf16=True)
    assert shapes(forwards, 1) != [(12, 120)]

    def plain(in_bf16):
        model.zero_grad()
        with torch.autocast("cpu", enabled=in_bf16):
            loss = model(**collator()(data)).loss
        loss.backward()
        return flat_gradient(model)

    assert gap(gradient, plain(False)) < 2 * gap(plain(True), plain(False))


def test_two_processes_cut_their_shares_and_get_the_gradient_of_the_whole():
    model, data = encoder(BertForMaskedLM), rows(by_token=True) * 2

    def step(_):
        _, gradient, forwards = first_step("any", data, model, data_collator=collator(), per_device_train_batch_size=12)
        return gradient, shapes(forwards, 2)

    found = values(2, step)
    model(**collator()(data)).loss.backward()
    for gradient, (long, short) in found:
        assert short[1] <= 8 < long[1]
        assert gap(gradient, flat_gradient(model)) < 1e-5


def test_a_loss_with_a_rare_class_weight_is_never_cut(said):
    def weighted(outputs, labels, num_items_in_batch):
        return functional.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 1.0, 30.0]))

    class Weighted(BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": weighted(super().forward(input_ids, attention_mask), labels, None)}

    # The probe's 64 rows are spread evenly over these, and miss the second.
    data = [row | {"labels": 2 if n == 1 else n % 2} for n, row in enumerate(rows() * 20)]
    for model, options in ((encoder(), {"compute_loss_func": weighted}), (encoder(Weighted), {})):
        options |= {"data_collator": collator(), "per_device_train_batch_size": 12}
        _, gradient, forwards = first_step("any", data, model, **options)
        assert shapes(forwards, 1) == [(12, 120)]
        inputs = collator()(data[:12])
        logits = BertForSequenceClassification.forward(model, inputs["input_ids"], inputs["attention_mask"])
        weighted(logits, inputs["labels"], None).backward()
        assert gap(gradient, flat_gradient(model)) < 1e-5
    assert said().count("weighted by class weights") == 2


def test_a_random_collator_draws_for_the_users_batch_and_labels_on_padding_are_kept():
    def noisy(padding):
        def collate(batch):
            inputs = collator(label_padding=padding)(batch)
            drawn.append(inputs | {"input_ids": torch.randint(1, 50, inputs["input_ids"].shape)})
            return drawn[-1]

        return collate

    for padding, last_shape in ((-100, (10, 8)), (0, (12, 120))):
        model, drawn = encoder(BertForTokenClassification), []
        _, gradient, forwards = first_step("any", rows(by_token=True), model, data_collator=noisy(padding))
        assert shapes(forwards, 1) == [last_shape]
        model(**drawn[-1]).loss.backward()
        assert gap(gradient, flat_gradient(model)) < 1e-5


def test_callbacks_see_the_users_micro_batches():
    class Counting(TrainerCallback):
        substeps = 0

        def on_train_begin(self, *_, model, **__):
            self.forwards = ForwardWatcher(model)

        def on_substep_end(self, *_, **__):
            self.substeps += 1

    options = {"data_collator": collator(), "per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
    trainer("any", rows() * 2, encoder(), callbacks=[counted := Counting()], **options).train()
    assert (len(counted.forwards.calls), counted.substeps) == (3, 1)


@pytest.mark.parametrize("pass_cost", [0, 7, 40, 1000])
def test_no_other_cut_is_cheaper(pass_cost):
    lengths = np.random.RandomState(pass_cost).randint(1, 40, 9)
    mask = torch.arange(lengths.max()) < torch.tensor(lengths)[:, None]
    parts = Trimming({"input_ids": [1], "attention_mask": [1]}, 1, pass_cost).parts(
        {"input_ids": mask, "attention_mask": mask}
    )
    ordered = sorted(lengths)
    cheapest = min(
        sum(pass_cost + (stop - start) * ordered[stop - 1] for start, stop in pairwise([0, *cuts, 9]))
        for count in range(9)
        for cuts in combinations(range(1, 9), count)
    )
    assert sorted(row for part in parts for row in part.rows) == list(range(9))
    assert sum(pass_cost + len(part.rows) * max(lengths[part.rows]) for part in parts) == cheapest


def test_a_gpu_is_not_given_small_passes():
    with torch.device("meta"):
        base = BertForSequenceClassification(BertConfig())
    on_a_cpu, on_a_gpu = (cost_of_a_pass(base, Precision(torch.device(it), torch.bfloat16)) for it in ("cpu", "cuda"))
    assert on_a_cpu < 200
    assert on_a_gpu > 32 * 512
