"""A loss that truestep did not write gets the whole batch's gradient, or the user's micro-batches and a warning."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from support.oracle import flat_gradient, flat_weights, gap
from support.processes import values
from support.runs import GradientWatcher, history, trainer
from support.tasks import pad, task
from support.text import token_rows
from truestep import LossReport, SFTTrainer, Trainer

COUPLES = "This loss couples rows"
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 10.0])


class Classifier(nn.Module):
    """Has whatever loss it is given, as a function of its features, its logits, the labels and the rows' weights."""

    def __init__(self, loss, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.dropout, self.head, self.loss = (
            nn.Embedding(50, 8),
            nn.Dropout(dropout),
            nn.Linear(8, 3),
            loss,
        )

    def forward(self, input_ids, attention_mask, labels, weight=None):
        mask = attention_mask[..., None]
        features = (self.dropout(self.embedding(input_ids)) * mask).sum(1) / mask.sum(1)
        return {"loss": self.loss(features, logits := self.head(features), labels, weight), "logits": logits}


def rows(count, label=lambda n: n % 2, weight=None):
    rng = random.Random(0)
    texts = [rng.choices(range(1, 50), k=rng.randint(2, 12)) for _ in range(count)]
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": label(n)}
        | ({"weight": weight(n)} if weight else {})
        for n, ids in enumerate(texts)
    ]


def plain(features, logits, labels, weight):
    return functional.cross_entropy(logits, labels)


def by_class(features, logits, labels, weight):
    return functional.cross_entropy(logits, labels, weight=CLASS_WEIGHTS)


def by_row(features, logits, labels, weight):
    return weight.float() @ functional.cross_entropy(logits, labels, reduction="none") / weight.sum()


def by_class_by_hand(features, logits, labels, weight):
    return by_row(features, logits, labels, CLASS_WEIGHTS[labels])


def contrastive(features, logits, labels, weight, coefficient=1.0):
    distances = (features[:, None] - features).square().sum(-1)
    return plain(features, logits, labels, weight) + coefficient * (distances * (labels[:, None] == labels)).mean()


def gradient_of(model, batches, collator=pad):
    """That of the mean of the batches' losses."""
    model = copy.deepcopy(model)
    for batch in batches:
        (model(**collator(batch))["loss"] / len(batches)).backward()
    return flat_gradient(model)


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def train(model, data, split, callbacks=(), resume=None, **options):
    """Every step's gradient, all at the first weights unless a learning rate is given, and the trainer."""
    watcher = GradientWatcher()
    sizes = {"per_device_train_batch_size": split[0], "gradient_accumulation_steps": split[1]}
    options = {"data_collator": pad, "learning_rate": 0, "logging_steps": 100, **sizes, **options}
    run = trainer("any", data, copy.deepcopy(model), callbacks=[watcher, *callbacks], **options)
    run.train(resume)
    return watcher.gradients, run


def recorded():
    return json.loads(Path("out/run.json").read_text())["loss"]


def warnings(caplog):
    return [it.getMessage() for it in caplog.records if it.levelname == "WARNING" and it.name.startswith("truestep")]


@pytest.mark.parametrize("split", [(2, 4), (1, 8), (3, 3)])
@pytest.mark.parametrize("loss", [by_class, by_row])
@pytest.mark.parametrize("heavy", [1, 6])
def test_a_weighted_mean_with_one_heavy_row_is_exact(said, caplog, loss, split, heavy):
    data = rows(8, label=lambda n: 2 if n == heavy else 0, weight=lambda n: 10.0 if n == heavy else 1.0)
    [gradient], run = train(model := Classifier(loss), data, split, per_device_eval_batch_size=split[0])
    assert gap(gradient, gradient_of(model, [data])) < 1e-5
    assert run.evaluate(data)["eval_loss"] == pytest.approx(model(**pad(data))["loss"].item(), rel=1e-5)
    assert recorded()["weights"] == ("class_weights" if loss is by_class else "weight")
    assert warnings(caplog) == []


def test_the_weight_of_a_class_that_no_trial_has_seen_is_exact():
    data = rows(200, label=lambda n: 2 if n == 1 else n % 2)
    [gradient], _ = train(model := Classifier(by_class), data, (2, 4), max_steps=1)
    assert gap(gradient, gradient_of(model, [data[:8]])) < 1e-5


TOKEN_WEIGHTS = torch.linspace(0, 5, 400)


@pytest.mark.parametrize(
    ("name", "loss_of"),
    [
        ("token classification", nn.CrossEntropyLoss(TOKEN_WEIGHTS[:60], label_smoothing=0.1)),
        ("token classification", lambda x, y: functional.nll_loss(x.log_softmax(1), y, TOKEN_WEIGHTS[:60])),
        ("token classification", lambda x, y: functional.cross_entropy(x, y.clamp(min=0), ignore_index=0)),
        ("causal LM", lambda x, y: functional.cross_entropy(x[..., :-1], y[:, 1:], TOKEN_WEIGHTS)),
    ],
    ids=["smoothed", "nll", "another ignore index", "shifted"],
)
def test_class_weights_of_tokens_are_exact(name, loss_of):
    def loss(outputs, labels, num_items_in_batch=None):
        return loss_of(outputs.logits.mT, labels)

    it = task(name)
    it.rows[1]["labels"] = [0 if n % 2 else label for n, label in enumerate(it.rows[1]["input_ids"])]
    [gradient], _ = train(it.model, it.rows, (3, 3), compute_loss_func=loss)
    loss(it.model(**pad(it.rows)), pad(it.rows)["labels"]).backward()
    assert gap(gradient, flat_gradient(it.model)) < 1e-5


def test_class_weights_reach_neither_other_terms_nor_metrics_nor_an_unweighted_evaluation():
    def report(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits
        loss = functional.cross_entropy(logits, labels, CLASS_WEIGHTS if modes[-1] else None)
        return LossReport(loss, {"size": logits.square().mean()}, {"first": logits[:, 0].mean()})

    it, modes = task("sequence classification"), []
    it.model.classifier.register_forward_hook(lambda module, *_: modes.append(module.training))
    [gradient], run = train(
        it.model, it.rows, (3, 3), compute_loss_func=report, logging_steps=1, per_device_eval_batch_size=3
    )
    batch = pad(it.rows)
    whole = report(it.model.train()(**batch), batch["labels"])
    (whole.loss + whole.terms["size"]).backward()
    assert gap(gradient, flat_gradient(it.model)) < 1e-5
    assert history(run, "first") == pytest.approx([whole.metrics["first"].item()], rel=1e-5)
    whole = report(it.model.eval()(**batch), batch["labels"])
    assert run.evaluate(it.rows)["eval_loss"] == pytest.approx((whole.loss + whole.terms["size"]).item(), rel=1e-5)


@pytest.mark.parametrize("fsdp", [False, True])
def test_class_weights_are_exact_on_two_processes(fsdp):
    model, data = Classifier(by_class), rows(16, label=lambda n: 2 if n == 9 else n % 2)
    for gradients in values(2, lambda _: train(model, data, (2, 2), fsdp=fsdp)[0]):
        for gradient, step in zip(gradients, cut(data, 8), strict=True):
            assert gap(gradient, gradient_of(model, [step])) < 1e-5


def dice(features, logits, labels, weight):
    probabilities = logits.softmax(-1)
    return 1 - (probabilities * functional.one_hot(labels, 3)).sum() / probabilities.square().sum()


def hardest(features, logits, labels, weight):
    return functional.cross_entropy(logits, labels, reduction="none").topk(min(len(labels), 7)).values.mean()


@pytest.mark.parametrize(
    ("loss", "data", "split"),
    [
        (by_class_by_hand, rows(8, label=lambda n: 2 if n == 6 else 0), (2, 4)),
        (contrastive, rows(6, label=lambda n: n // 2), (2, 3)),
        (contrastive, rows(6, label=lambda n: n // 2), (1, 6)),
        (dice, rows(8), (2, 4)),
        (hardest, rows(16), (8, 2)),  # which no group as small as the probe's shows
    ],
    ids=["class weights by hand", "pairs of a class", "a row at a time", "dice", "the hardest rows"],
)
def test_a_loss_that_couples_rows_keeps_the_users_micro_batches(said, loss, data, split):
    [gradient], _ = train(model := Classifier(loss), data, split)
    assert gap(gradient, gradient_of(model, cut(data, split[0]))) < 1e-5
    assert said().count(COUPLES) == 1
    assert "split equals whole" not in said()
    assert recorded()["exact"] is False


def test_like_rows_are_found_among_many_classes(said):
    def like(features, logits, labels, weight):
        distances = (features[:, None] - features).square().sum(-1)
        return plain(features, logits, labels % 3, weight) + (distances * (labels[:, None] == labels)).mean()

    model, data = Classifier(like), rows(640, label=lambda n: n // 2)
    trainer("any", data, model, data_collator=pad).evaluate(data[:4])
    assert COUPLES in said(), "before any step"


def test_a_weak_coupling_shows_in_bf16_and_rounding_does_not(said):
    def weak(*inputs):
        return contrastive(*(it.float() if it is not None and it.is_floating_point() else it for it in inputs), 0.002)

    train(Classifier(plain).bfloat16(), rows(16), (4, 2))
    assert COUPLES not in said()
    train(Classifier(weak).bfloat16(), rows(16), (4, 2))
    assert "one row's gradient moved" in said()


def pictures(count, crowded):
    torch.manual_seed(0)
    boxes = [7 if n == crowded else 1 for n in range(count)]
    labels = [{"class_labels": torch.zeros(n, dtype=torch.long), "boxes": 0.2 + torch.rand(n, 4) / 4} for n in boxes]
    return [{"pixel_values": torch.randn(3, 8, 8), "labels": it} for it in labels]


def stacked(batch):
    return {"pixel_values": torch.stack([it["pixel_values"] for it in batch]), "labels": [it["labels"] for it in batch]}


@pytest.mark.parametrize(("count", "crowded"), [(20, 5), (200, 26)], ids=["at start-up", "in step 2"])
def test_one_crowded_picture_shows_that_a_detection_loss_couples_rows(said, count, crowded):
    data = pictures(count, crowded)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = hf.YolosForObjectDetection(hf.YolosConfig(image_size=[8, 8], patch_size=4, num_detection_tokens=8, **sizes))
    gradients, _ = train(model, data, (2, 10), data_collator=stacked, max_steps=crowded // 20 + 1)
    assert gap(gradients[-1], gradient_of(model, cut(cut(data, 20)[crowded // 20], 2), stacked)) < 1e-5
    assert said().count(COUPLES) == 1
    assert ("step 2 was off" in said()) == (count == 200)


RARE = rows(400, label=lambda n: 2 if n == 26 else n % 2, weight=lambda n: 10 if n == 26 else 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_with_a_new_class_is_checked_before_it_is_taken(said, workers):
    def loss(features, logits, labels, weight):
        return by_row(features, logits, labels, 1 + 9.0 * (labels == 2))

    data = [row | {"labels": 2} if n in (26, 35) else row for n, row in enumerate(rows(400))]
    gradients, _ = train(model := Classifier(loss), data, (2, 4), max_steps=6, dataloader_num_workers=workers)
    for gradient, step in zip(gradients, cut(data[:48], 8), strict=True):
        assert gap(gradient, gradient_of(model, cut(step, 2))) < 1e-5
    assert said().count(COUPLES) == 1
    assert "step 4 was off" in said()
    assert recorded()["exact"] is False


def test_weights_that_differ_only_in_the_eval_set_are_exact_there():
    data = rows(8, weight=lambda n: 1.0 + n)
    _, run = train(model := Classifier(by_row), rows(8, weight=lambda n: 1.0), (2, 4), per_device_eval_batch_size=3)
    assert run.evaluate(data)["eval_loss"] == pytest.approx(model(**pad(data))["loss"].item(), rel=1e-5)


def test_the_ignore_index_of_extractive_qa_is_not_taken_for_class_weights():
    it = task("extractive QA")
    long = [
        row | {"start_positions": 20 + n, "end_positions": 29}
        for n, row in enumerate([{"input_ids": [5] * 30, "attention_mask": [1] * 30}] * 4)
    ]
    _, run = train(
        it.model, it.rows, (2, 4), subclass=dividing(Trainer, lambda loss, *_: loss), per_device_eval_batch_size=1
    )
    assert run.evaluate(long)["eval_loss"] == pytest.approx(it.model(**pad(long)).loss.item(), rel=1e-5)


@pytest.mark.parametrize("launch", ["alone", "ddp", "fsdp"])
def test_a_heavy_row_that_comes_late_still_gets_the_whole_batchs_gradient(launch):
    def job(_):
        return train(model, RARE, (2, 4 if launch == "alone" else 2), max_steps=5, fsdp=launch == "fsdp")[0]

    model = Classifier(by_row)
    for gradients in [job(0)] if launch == "alone" else values(2, job):
        for gradient, step in zip(gradients, cut(RARE[:40], 8), strict=True):
            assert gap(gradient, gradient_of(model, [step])) < 1e-5
    assert recorded()["weights"] == "weight"


class CouplesLater(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return outputs["loss"] + (self.state.global_step >= 3) * outputs["logits"].mean(0).square().sum()


def test_a_coupling_that_begins_later_is_found_and_a_resumed_run_remembers_it(said):
    def weights(**options):
        options |= {"learning_rate": 0.01, "max_steps": 186, "save_strategy": "steps", "save_steps": 183}
        return flat_weights(train(Classifier(plain), rows(16), (2, 2), subclass=CouplesLater, **options)[1].model)

    unbroken = weights()
    assert "step 181 was off" in said()
    assert torch.equal(weights(resume="out/checkpoint-183"), unbroken)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_hook_that_makes_a_standard_loss_couple_rows_is_found(said, is_inside):
    class Hooking(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1 and is_inside:
                model.bert.pooler.register_forward_hook(lambda _, __, it: it - it.mean(0))
            elif state.global_step == 1:
                model.register_forward_hook(lambda _, __, it: {"loss": it.loss + it.logits.mean(0).square().sum()})

    it = task("sequence classification")
    train(it.model, it.rows * 2, (2, 4), callbacks=[Hooking()])
    assert "split equals whole" in said()
    assert "step 2 was off" in said()


def test_a_hook_on_rank_0_alone_does_not_part_the_ranks():
    def job(rank):
        class Watching(hf.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                if rank == 0:
                    model.register_forward_hook(lambda *_: None)

        options = {"eval_dataset": it.rows, "eval_strategy": "steps", "eval_steps": 1}
        return train(it.model, it.rows * 2, (2, 2), callbacks=[Watching()], **options)[0]

    it = task("sequence classification")
    assert gap(values(2, job)[1][1], gradient_of(it.model, [it.rows])) < 1e-5


class Noisy:
    """A collator with a random generator of its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, batch):
        torch.rand(1, generator=self.generator)
        return pad(batch)


class Stateful(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.losses, self.total = 0, {"all": []}, torch.zeros(())

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(**inputs)["loss"]
        self.calls += 1
        self.total += loss.detach()
        self.losses["all"].append(loss.item())
        self.log({"own": loss.item()})
        return loss


def test_checks_change_neither_the_run_nor_its_draws_nor_the_users_state():
    model, data = Classifier(plain, dropout=0.5), rows(16, label=lambda n: n % 3)
    data = [row | {"input_ids": row["input_ids"][:2], "attention_mask": [1, 1]} for row in data]  # so none is sorted
    _, run = train(model, data, (2, 2), subclass=Stateful, data_collator=Noisy(), learning_rate=0.1)

    hf.set_seed(42)
    optimizer, collator, losses = torch.optim.SGD(model.parameters(), 0.1), Noisy(), []
    for step in cut(data, 4):
        optimizer.zero_grad()
        for batch in cut(step, 2):
            losses.append((loss := model(**collator(batch))["loss"]).item())
            (loss / 2).backward()
        optimizer.step()
    assert gap(flat_weights(run.model), flat_weights(model)) < 1e-6
    assert run.losses["all"] == history(run, "own") == pytest.approx(losses)
    assert (run.calls, run.total.item()) == (8, pytest.approx(sum(losses)))
    assert torch.equal(run.data_collator.generator.get_state(), collator.generator.get_state())


def test_checks_take_under_2_percent_of_the_passes_and_a_converged_loss_is_no_mismatch(said, caplog):
    def counted(*inputs):
        passes.append(len(inputs[2]))
        return plain(*inputs)

    class AfterStepOne(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                passes.clear()

    passes, options = [], {"max_steps": 362, "learning_rate": 0.3, "optim": "adamw_torch", "logging_steps": 1}
    _, run = train(Classifier(counted), rows(4), (2, 2), callbacks=[AfterStepOne()], **options)
    assert 361 * 4 < sum(passes) < 361 * 4 * 1.02
    assert history(run)[-1] < 1e-5
    assert warnings(caplog) == []


def test_a_standard_loss_is_not_checked_again(said):
    it, passes = task("sequence classification"), []
    run = trainer("any", it.rows, it.model, data_collator=pad, per_device_train_batch_size=2, global_batch_size=8)

    class FromTheStart(hf.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            model.register_forward_pre_hook(lambda *_: passes.append(1))

    run.add_callback(FromTheStart())
    run.train()
    assert len(passes) == 4
    assert "checked again" not in said()


def dividing(base, divide):
    class Dividing(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return divide(model(**inputs)["loss"], self.args, len(inputs["input_ids"]))

    return Dividing


@pytest.mark.parametrize(
    ("steps", "divide", "words"),
    [
        (8, lambda loss, args, _: loss / args.gradient_accumulation_steps, "8 times too small"),
        (2, lambda loss, args, _: (loss + loss) * (1 / args.gradient_accumulation_steps), "2 times too small"),
        (8, lambda loss, args, _: loss / 8, "ends with a division by 8"),
        (4, lambda loss, args, rows: loss * rows / args.per_device_train_batch_size, "divides by per_device_train"),
        (8, lambda loss, args, _: (loss + loss) * 0.125, "ends with a division by 8"),
        (2, lambda loss, args, _: (loss + 3 * loss) / 2, None),
        (3, lambda loss, args, rows: loss * rows / rows, None),
        (1, lambda loss, args, _: loss / args.gradient_accumulation_steps, None),
    ],
)
def test_a_loss_that_divides_for_the_split_itself_is_named(said, caplog, steps, divide, words):
    train(Classifier(plain), rows(8), (1, steps), subclass=dividing(Trainer, divide))
    assert [words in it for it in warnings(caplog)] == ([True] if words else [])


def test_sft_names_that_division_too(said):
    subclass = dividing(SFTTrainer, lambda loss, args, _: loss / args.gradient_accumulation_steps)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    trainer("sft", token_rows("sft", 8), subclass=subclass, **options).train()
    assert "8 times too small" in said()


def test_measuring_again_during_a_run_takes_no_rows_from_a_stream():
    class Hooking(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.register_forward_hook(lambda *_: None)

    it, read = task("sequence classification"), []
    stream = (read.append(row) or row for row in it.rows * 50)
    options = {"eval_dataset": it.rows, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    train(it.model, stream, (2, 2), callbacks=[Hooking()], **options)
    assert len(read) == 64


def test_that_division_is_named_where_the_probe_cannot_run(said):
    subclass = dividing(Trainer, lambda loss, args, _: loss / args.gradient_accumulation_steps)
    train(Classifier(plain), rows(8), (1, 8), subclass=subclass, data_collator=lambda it: pad([dict(*it)]))
    assert "unchecked" in said()
    assert "8 times too small" in said()


class Meter:
    rows = 0


def test_what_a_loss_sets_up_once_is_set_up_once_and_its_objects_see_only_real_rows():
    class Own(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids, attention_mask, labels=labels, output_hidden_states=True)

    class SettingUp(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_hooked, self.meter, self.norm = False, Meter(), nn.BatchNorm1d(3)
            self.view = torch.zeros(3).unsqueeze(0)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if not self.is_hooked:
                self.is_hooked = bool(model.classifier.register_forward_hook(lambda *_: None))
            outputs = model(**inputs)
            assert len(outputs.hidden_states) == 2  # for which transformers adds hooks once
            self.meter.rows += len(outputs.logits)
            self.norm(outputs.logits.detach())
            self.view += 1
            return outputs.loss

    it = task("sequence classification")
    _, run = train(Own(it.model.config), it.rows, (2, 4), subclass=SettingUp)
    assert recorded()["exact"] is True
    assert len(run.model.classifier._forward_hooks) == 1
    assert (run.meter.rows, run.norm.num_batches_tracked, run.view.tolist()) == (8, 4, [[4, 4, 4]])


def test_a_loss_of_0_and_a_sequence_as_long_as_the_batch_are_not_taken_for_coupling(said):
    class TimeMajor(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.rnn = nn.Embedding(50, 4), nn.RNN(4, 3)

        def forward(self, input_ids, labels):
            return {"loss": functional.cross_entropy(self.rnn(self.embedding(input_ids.T))[0][-1], labels)}

    train(TimeMajor(), [{"input_ids": [n + 1] * 6, "labels": n % 3} for n in range(8)], (2, 4))
    assert recorded()["exact"] is True
    train(Classifier(lambda _, logits, *__: (logits.exp().log() - logits).square().mean()), rows(8), (2, 4))
    assert COUPLES not in said()
