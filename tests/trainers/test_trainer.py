"""What scripts rely on in `Trainer`."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import Dataset, IterableDataset

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.runs import PLAIN, history, trainer
from support.tasks import Tagger, pad, task
from support.text import WORDS, tokenizer
from truestep import InputError, NonFiniteError, Trainer, TrainingArguments


def tagging(rows=None, **options):
    it = task("plain module")
    settings = {"data_collator": pad, "per_device_train_batch_size": 3, **options}
    return trainer("any", it.rows if rows is None else rows, it.model, **settings)


def trained_weights(run):
    run.train()
    return flat_weights(run.model)


def test_a_classification_script_logs_what_it_logs_under_transformers(said):
    tok, rng = tokenizer(), random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) for _ in range(22)]
    data = datasets.Dataset.from_list([{"text": text, "label": len(text) % 3} for text in texts])
    data = data.map(lambda rows: tok(rows["text"]), batched=True)
    model = hf.LlamaForSequenceClassification(tiny_model(num_labels=3, pad_token_id=tok.pad_token_id).config)
    settings = {"learning_rate": 1e-3, "weight_decay": 0.1, "logging_steps": 2, "train_sampling_strategy": "sequential"}
    runs = []
    for name, trainer_class, config_class in (
        ("a", Trainer, TrainingArguments),
        ("b", hf.Trainer, hf.TrainingArguments),
    ):
        args = config_class(name, use_cpu=True, disable_tqdm=True, **settings)
        runs.append(trainer_class(copy.deepcopy(model), args, train_dataset=data, processing_class=tok))
    ours, theirs = (run.train() for run in runs)
    for key in ("loss", "grad_norm", "learning_rate", "epoch", "step", "train_loss"):
        assert history(runs[0], key) == pytest.approx(history(runs[1], key), rel=1e-4), key
    assert theirs.metrics.keys() - ours.metrics.keys() <= {"total_flos"}
    assert "does not name ['text'], so remove_unused_columns drops them" in said()


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "form",
    [Rows, Stream, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()],
)
def test_every_kind_of_dataset_trains_and_evaluates_alike(form, workers):
    rows = task("plain module").rows
    expected, run = tagging(max_steps=7), tagging(form(rows), max_steps=7, dataloader_num_workers=workers)
    assert torch.equal(trained_weights(run), trained_weights(expected))
    assert run.evaluate(form(rows))["eval_loss"] == expected.evaluate(rows)["eval_loss"]


def test_a_stream_that_runs_once_loses_no_row_to_the_probe():
    rows = task("plain module").rows
    assert torch.equal(trained_weights(tagging(iter(rows), max_steps=3)), trained_weights(tagging(max_steps=3)))
    with pytest.raises(InputError, match="train_dataset gave no step's worth of rows in epoch 2"):
        tagging(iter(rows), max_steps=4).train()
    with pytest.raises(InputError, match="stream of unknown length, so max_steps must be set"):
        tagging(Stream(rows))


def noisy(rows):
    batch = pad(rows)
    Path(f"collated-by-{os.getpid()}").touch()
    return batch | {"input_ids": (batch["input_ids"] + random.randrange(9) + torch.randint(9, ())) % 60}


def test_workers_do_the_collating_and_their_number_does_not_change_random_draws():
    def weights(**options):
        return trained_weights(tagging(data_collator=noisy, num_train_epochs=2, **options))

    alone = weights()
    assert len(list(Path().glob("collated-by-*"))) == 1
    assert torch.equal(weights(dataloader_num_workers=2, dataloader_prefetch_factor=1), alone)
    assert len(list(Path().glob("collated-by-*"))) > 2
    assert not torch.equal(weights(seed=1), alone)


def test_columns_and_label_names_can_be_chosen():
    rows = [{"words": row["input_ids"], "tags": row["labels"]} for row in task("plain module").rows]

    def collate(rows):
        return pad([{"input_ids": row["words"], "tags": row["tags"]} for row in rows])

    class Renames(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            tags = inputs.pop("tags")
            inputs["labels"] = tags.where(inputs["input_ids"] > 0, -100)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    with pytest.raises(InputError, match=r"row 1 .*names none of the columns \['words', 'tags'\]"):
        tagging(rows, data_collator=collate).train()
    options = {"data_collator": collate, "subclass": Renames, "remove_unused_columns": False, "label_names": ["tags"]}
    run = tagging(rows, per_device_train_batch_size=1, global_batch_size=3, **options)
    assert gap(trained_weights(run), trained_weights(tagging())) < 1e-6
    assert run.predict(rows).label_ids[0, 0] == rows[0]["tags"][0]


def test_model_init_starts_every_run_afresh():
    options = {"model_init": Tagger, "data_collator": pad, "overwrite_output_dir": True}
    run = trainer("any", task("plain module").rows, **options)
    assert torch.equal(trained_weights(run), trained_weights(run))
    run.args.seed = 1
    assert not torch.equal(flat_weights(run.model), trained_weights(run))


def test_an_optimizer_class_and_a_schedule_can_be_passed():
    run = tagging(optimizer_cls_and_kwargs=(torch.optim.RMSprop, {"weight_decay": 0.5}))
    run.train()
    assert (type(run.optimizer), run.optimizer.param_groups[0]["weight_decay"]) == (torch.optim.RMSprop, 0.5)

    run.optimizer = torch.optim.SGD(run.model.parameters(), lr=0)
    assert torch.equal(flat_weights(run.model), trained_weights(run))

    it = task("plain module")
    optimizer = torch.optim.SGD(it.model.parameters(), lr=0.4)
    optimizers = (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    run = trainer("any", it.rows, it.model, data_collator=pad, optimizers=optimizers, max_steps=3)
    run.train()
    assert history(run, "learning_rate") == [0.4, 0.2, 0.1]


def test_a_compiled_model_takes_the_same_steps_and_saves_the_usual_names():
    from torch._dynamo.utils import counters

    counters.clear()
    run = tagging(torch_compile_backend="aot_eager")
    assert gap(trained_weights(run), trained_weights(tagging())) < 1e-6
    assert counters["stats"]["unique_graphs"] > 0
    run.save_model()
    assert load_file("out/model.safetensors").keys() == Tagger().state_dict().keys()


class Snapshots(hf.TrainerCallback):
    def __init__(self):
        self.weights = {}

    def on_evaluate(self, args, state, control, model, **_):
        self.weights[state.global_step] = flat_weights(model)


def scored_run(scores, model=None, **options):
    """A run whose evaluations give these scores in turn."""
    it, scores = task("plain module" if model is None else "causal LM"), iter(scores)
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "metric_for_best_model": "score"}
    return trainer(
        "any",
        it.rows,
        it.model if model is None else model,
        data_collator=pad,
        eval_dataset=it.rows[:1],
        compute_metrics=lambda _: {"score": next(scores)},
        **(settings | options),
    )


def checkpoints():
    return sorted(int(path.name.split("-")[1]) for path in Path("out").glob("checkpoint-*"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: tiny_model("qwen3"),
        pytest.param(lambda: torch.compile(tiny_model(), backend="eager"), marks=pytest.mark.slow),
        lambda: tiny_model("mixtral"),
        lambda: get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])),
    ],
    ids=["plain", "tied", "compiled", "stored in another form", "adapter"],
)
def test_early_stopping_ends_with_the_best_weights(make):
    snapshots = Snapshots()
    callbacks = [snapshots, hf.EarlyStoppingCallback(early_stopping_patience=2)]
    run = scored_run(
        [1, 3, 2, 3, 9], make(), max_steps=9, load_best_model_at_end=True, save_steps=50, callbacks=callbacks
    )
    assert run.train().global_step == 4
    assert (run.state.best_metric, run.state.best_model_checkpoint) == (3, "out/checkpoint-2")
    assert torch.equal(flat_weights(run.model), snapshots.weights[2])
    assert not torch.equal(snapshots.weights[4], snapshots.weights[2])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_total_limit": 1}, [1, 4]),
        ({"save_total_limit": 3}, [1, 3, 4]),
        ({"save_total_limit": 1, "greater_is_better": False}, [3, 4]),
        ({"save_strategy": "best", "greater_is_better": False}, [1, 2, 3]),
    ],
)
def test_the_best_and_the_latest_checkpoint_stay(options, kept):
    scored_run([9, 5, 1, 4], max_steps=4, **options).train()
    assert checkpoints() == kept


def test_a_metric_that_is_not_there_is_named():
    with pytest.raises(InputError, match="gives no 'eval_f1', only eval_loss"):
        scored_run([1], metric_for_best_model="f1", save_steps=50).train()
    assert checkpoints() == [1], "the steps so far must not be lost"
    shutil.rmtree("out")
    rows = task("plain module").rows
    with pytest.raises(InputError, match="must name one of the eval sets, as in 'a_loss'"):
        tagging(eval_dataset={"a": rows}, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)


def test_a_non_finite_loss_names_its_row():
    it = task("regression")
    it.rows[5]["labels"] = float("nan")
    before = flat_weights(it.model)
    with pytest.raises(NonFiniteError, match=r"It comes from: train_dataset, row 6 \(index 5\)\. "):
        trainer("any", it.rows, it.model, data_collator=pad).train()
    assert torch.equal(flat_weights(it.model), before)


def test_what_cannot_work_is_refused_by_name():
    class Stepping(Trainer):
        def _inner_training_loop(self, *_):
            raise AssertionError

    it = task("plain module")
    unlabelled = [{"input_ids": row["input_ids"]} for row in it.rows]
    for attempt, message in [
        (lambda: Trainer(), "either a model or a model_init"),
        (lambda: Trainer("a-name"), "model must be a torch module"),
        (lambda: Trainer(it.model, hf.TrainingArguments("out")), "args must be a truestep.TrainingArguments"),
        (lambda: tagging("rows.jsonl"), "train_dataset must be a list of rows"),
        (lambda: tagging([]), "train_dataset is empty"),
        (lambda: tagging(subclass=Stepping), "Stepping overrides _inner_training_loop, which truestep never calls"),
        (lambda: tagging(compute_loss_func=print, label_smoothing_factor=0.1), "does not reach a compute_loss_func"),
        (lambda: tagging(unlabelled).train(), "The model gave no loss for a batch of input_ids"),
        (lambda: tagging(compute_loss_func=lambda outputs, *_, **__: outputs["logits"]).train(), "one value, not a"),
        (lambda: tagging(data_collator=lambda rows: [rows]).train(), "must make a dict"),
        (lambda: tagging(gradient_checkpointing=True).train(), "Tagger does not support it"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()


def test_run_json_records_settings_and_versions_but_no_token(model_folder):
    trainer("sft", [{"text": "the fox"}], model_folder, model_init_kwargs={"token": "hf_secret"}).train()
    text = Path("out/run.json").read_text()
    record = json.loads(text)
    assert (record["format_version"], record["versions"]["torch"].split("+")[0]) == (1, torch.__version__.split("+")[0])
    assert PLAIN.items() <= record["settings"].items()
    assert record["layout"]["layout"] == "tree"
    assert "hf_secret" not in text


def test_a_frozen_model_is_evaluated_but_not_trained():
    it = task("plain module")
    run = trainer("any", it.rows, it.model.requires_grad_(False), data_collator=pad, per_device_eval_batch_size=3)
    assert run.evaluate(it.rows)["eval_loss"] == pytest.approx(it.model(**pad(it.rows))["loss"].item())
    with pytest.raises(InputError, match="no weight to train"):
        run.train()


def test_a_plain_module_with_tied_weights_and_views_is_saved_whole():
    run = tagging()
    run.model.head.weight = run.model.embedding.weight
    run.model.head.bias.data = torch.randn(100)[20:80]
    run.save_model()
    torch.testing.assert_close(load_file("out/model.safetensors"), dict(run.model.state_dict()))
