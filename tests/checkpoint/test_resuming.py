"""A resumed run is the unbroken run."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Adafactor, EarlyStoppingCallback, TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import StopAt, history, trainer
from support.tasks import pad, task
from support.text import rows, token_rows
from truestep import InputError
from truestep.cli.main import main

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "lr_scheduler_type": "cosine", "warmup_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "random", "num_train_epochs": 3}


def noisy(objective="sft", **options):
    """Ten rows, three epochs, dropout."""
    model = options.pop("model", None) or tiny_model("gpt2", resid_pdrop=0.2, attn_pdrop=0.2)
    options = (
        ADAM | SAVING | {"global_batch_size": 4} | ({"disable_dropout": False} if objective == "dpo" else {}) | options
    )
    return trainer(objective, options.pop("rows", None) or token_rows(objective, 10), model, **options)


def outcome(run, resume=None):
    run.train(resume_from_checkpoint=resume)
    logged = [
        {k: v for k, v in row.items() if "runtime" not in k and "second" not in k} for row in run.state.log_history
    ]
    return flat_weights(run.model), logged


def assert_equal(found, expected):
    assert torch.equal(found[0], expected[0])
    assert found[1] == expected[1]


def assert_resumes_exactly(make, steps):
    expected = outcome(make())
    for step in steps:
        assert_equal(outcome(make(), f"out/checkpoint-{step}"), expected)
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {"logging_steps": 2, "eval_strategy": "epoch", "eval_on_start": True},
        {"logging_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 2, "max_steps": 8},
    ],
    ids=["evaluating at epochs", "ending in an epoch"],
)
@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.slow_unless(lambda objective, options: (objective == "sft") == ("eval_on_start" in options))
def test_from_any_step(objective, options):
    _, logged = assert_resumes_exactly(
        lambda: noisy(objective, eval_dataset=token_rows(objective, 3), **options), range(1, 9)
    )
    assert [json.loads(line)["step"] for line in Path("out/metrics.jsonl").read_text().splitlines()] == [
        row["step"] for row in logged
    ]


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("sft", {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_dataset": token_rows("sft", 2)}),
        ("sft", {"fp16": True}),
        ("sft", {"peft_config": LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, modules_to_save=["ln_f"])}),
        ("sft", {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, "warmup_steps": 0,
                 "eval_strategy": "steps", "eval_dataset": token_rows("sft", 2, seed=4)}),
        ("dpo", {"precompute_ref_log_probs": False}),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("dpo", {"peft_config": LoraConfig(r=2, fan_in_fan_out=True)}),
    ],
    ids=["saved at epochs", "fp16", "lora", "plateau", "live reference", "synced reference", "dpo with lora"],
)  # fmt: skip
def test_with_other_settings(objective, options):
    assert_resumes_exactly(lambda: noisy(objective, **options), [3, 6])
    if "peft_config" in options:
        assert sorted(path.name for path in Path("out/checkpoint-3").glob("*.safetensors")) == [
            "adapter_model.safetensors"
        ]


def masking(batch):
    batch = pad(batch)
    kept = torch.rand(batch["input_ids"].shape) < 0.5 + 0.2 * random.random() + 0.2 * np.random.rand()
    return batch | {"input_ids": batch["input_ids"] * kept}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (token_rows("sft", 10)[index] for index in torch.randperm(10))


@pytest.mark.parametrize(
    "options", [{"dataloader_num_workers": 2}, {"rows": Stream(), "max_steps": 7}], ids=["workers", "stream"]
)
def test_with_a_random_collator(options):
    assert_resumes_exactly(lambda: noisy("any", data_collator=masking, **options), [2, 3, 5])


def test_with_a_users_optimizer_schedule_and_weight():
    def make():
        it, bias = task("plain module"), torch.nn.Parameter(torch.zeros(60))
        optimizer = torch.optim.SGD([*it.model.parameters(), bias], lr=0.1, momentum=0.9)
        it.model.head.register_forward_hook(lambda _, __, logits: logits + bias)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
        return noisy("any", rows=it.rows, model=it.model, data_collator=pad, optimizers=(optimizer, schedule))

    assert_resumes_exactly(make, [3])


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("options", [{}, {"sync_ref_model": True, "ref_model_sync_steps": 2}], ids=["fixed", "synced"])
@pytest.mark.slow_unless(lambda options, fsdp: fsdp == bool(options))
def test_on_two_processes(options, fsdp):
    values(2, lambda _: assert_resumes_exactly(lambda: noisy("dpo", fsdp=fsdp, num_train_epochs=2, **options), [4]))
    assert len(list(Path("out/checkpoint-4/optimizer").glob("shard-*.safetensors"))) == 2 * fsdp


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((1, False), (1, False)),
        ((1, False), (2, False)),
        ((2, False), (3, True)),
        ((3, True), (2, True)),
        ((2, True), (1, False)),
    ],
)
@pytest.mark.slow_unless(lambda first, second: first != (3, True) and second != (2, False))
def test_on_another_layout(first, second):
    def run(batch_size, fsdp, resume=None):
        it = task("regression")  # whose head has one row, and so shards that are empty
        optimizer = (torch.optim.SGD, {"momentum": 0.9})
        options = {
            "per_device_train_batch_size": batch_size,
            "global_batch_size": 4,
            "fsdp": fsdp,
            "learning_rate": 0.01,
        }
        return outcome(
            trainer(
                "any", it.rows, it.model, data_collator=pad, optimizer_cls_and_kwargs=optimizer, **SAVING, **options
            ),
            resume,
        )

    weights, logged = values(first[0], lambda _: run(1, first[1]))[0]
    found, found_log = values(second[0], lambda _: run(4, second[1], "out/checkpoint-3"))[0]
    assert gap(found, weights) < 1e-6
    assert found_log == [pytest.approx(row, rel=1e-4) for row in logged]


def test_one_command_serves_a_job_that_is_requeued(model_folder, said):
    Path("rows.json").write_text(json.dumps(rows("text", 8)))
    command = ["sft", "--model", model_folder, "--data", "rows.json", "--output_dir", "out", "--resume_from_checkpoint"]
    for steps in ("3", "3", "5"):
        assert main([*command, "--max_steps", steps, "--global_batch_size", "2", "--logging_steps", "1"]) == 0
    logged = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in logged if "loss" in row] == [1, 2, 3, 4, 5]
    assert said().count("Resuming from out/checkpoint-3") == 2


def test_steps_after_the_last_checkpoint_are_logged_once():
    class Dying(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 6

    with pytest.raises(AssertionError):
        noisy(save_steps=4, max_steps=8, callbacks=[Dying()]).train()
    noisy(save_steps=4, max_steps=8).train(resume_from_checkpoint=True)
    logged = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in logged if "loss" in row] == list(range(1, 9))


def test_only_the_rows_of_the_remaining_steps_are_read():
    class Huge:
        def __init__(self):
            self.reads = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.reads += 1
            return {"input_ids": [index % 50, 5], "labels": [index % 7, 6]}

    def reads(step):
        def make(data):
            options = {"data_collator": pad, "global_batch_size": 2, "max_steps": step + 1, "save_steps": step}
            return noisy("any", rows=data, model=task("plain module").model, overwrite_output_dir=True, **options)

        make(Huge()).train()
        make(data := Huge()).train(f"out/checkpoint-{step}")
        return data.reads

    assert reads(2) == reads(200)


def test_early_stopping_and_the_best_model_go_on_in_a_folder_that_has_moved(tmp_path):
    def make(*more):
        options = {"eval_strategy": "steps", "eval_dataset": token_rows("sft", 10), "load_best_model_at_end": True}
        run = noisy(
            callbacks=[EarlyStoppingCallback(4), *more],
            greater_is_better=True,
            save_total_limit=1,
            warmup_steps=0,
            **options,
        )
        run.args.output_dir = str(tmp_path / ("moved" if Path("moved").exists() else "out"))
        return run

    expected = outcome(make())
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-5"]
    shutil.rmtree("out")
    make(StopAt(3)).train()
    os.rename("out", "moved")
    assert not [
        path
        for path in Path("moved").glob("checkpoint-*/*")
        if path.is_file() and str(tmp_path).encode() in path.read_bytes()
    ]
    assert_equal(outcome(make(), True), expected)
    assert sorted(path.name for path in Path("moved").glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-5"]
    assert make().train(True).global_step == 5


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"rows": token_rows("dpo", 11)}, "data", "data has changed .* examples was 10 and is 11"),
        ({"rows": token_rows("dpo", 10, seed=1)}, "data", "data has changed .* fingerprint was"),
        ({"data_seed": 1}, "data", "order has changed .* seed was 42 and is 1"),
        ({"global_batch_size": 2}, "batch", "global_batch_size was 4 and is 2"),
        ({"ref_model": tiny_model("gpt2", seed=1)}, "reference", "reference has changed"),
    ],
)
def test_a_change_is_refused_by_name_unless_it_is_allowed(change, kind, message):
    noisy("dpo", callbacks=[StopAt(4)]).train()
    record = Path("out/metrics.jsonl").read_text()
    with pytest.raises(InputError, match=f"{message}.*add '{kind}' to allow_changed"):
        noisy("dpo", **change).train(True)
    assert Path("out/metrics.jsonl").read_text() == record
    run = noisy("dpo", allow_changed=kind, **change)
    assert run.train(True).global_step == run.state.max_steps


def test_another_optimizer_or_other_trained_weights_are_refused_and_a_new_learning_rate_is_used():
    noisy(callbacks=[StopAt(4)]).train()
    with pytest.raises(InputError, match="optimizer is AdamW, but this run's is SGD"):
        noisy(optim="sgd").train(True)
    with pytest.raises(InputError, match="trained other weights"):
        noisy(peft_config=LoraConfig(fan_in_fan_out=True)).train(True)
    (run := noisy(learning_rate=0.5, lr_scheduler_type="constant", warmup_steps=0)).train(True)
    assert history(run, "learning_rate")[4:] == [0.5] * 5


def test_dpo_resumes_against_the_true_reference_or_refuses():
    expected = outcome(noisy("dpo"))
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    assert_equal(outcome(noisy("dpo", model="out/checkpoint-4"), "out/checkpoint-4"), expected)

    next(Path("out/reference").glob("*/weights.safetensors")).unlink()
    with pytest.raises(InputError, match="reference has changed"):
        noisy("dpo", model="out/checkpoint-4").train("out/checkpoint-4")


def test_a_run_that_went_back_resumes_its_latest_work_not_the_highest_step():
    noisy(max_steps=8).train()
    noisy(max_steps=8, learning_rate=0.5, callbacks=[StopAt(4)]).train("out/checkpoint-2")
    noisy(max_steps=8, learning_rate=0.5, save_total_limit=1, callbacks=[StopAt(5)]).train(True)
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-5"]


@pytest.mark.parametrize("name", ["default", "mine"])
def test_an_adapter_with_weights_trained_beside_it_and_another_base(name, said):
    def make(seed=0, alpha=8):
        model = get_peft_model(tiny_model(seed=seed), LoraConfig(r=2, lora_alpha=alpha), adapter_name=name)
        model.base_model.model.model.norm.requires_grad_()
        return noisy(model=model)

    assert_resumes_exactly(make, [3])
    make().save_model("saved")
    assert "also holds what its base's files lack (0.0 MB): model.norm.weight" in said()
    for change, message in [({"seed": 1}, "weights was"), ({"alpha": 64}, "lora_alpha")]:
        with pytest.raises(InputError, match=f"base has changed.*{message}"):
            make(**change).train(True)


def test_the_best_checkpoint_follows_a_run_into_another_folder():
    def make(folder, *callbacks):
        options = {"eval_strategy": "steps", "eval_dataset": token_rows("sft", 10), "load_best_model_at_end": True}
        run = noisy(callbacks=callbacks, greater_is_better=True, warmup_steps=0, **options)
        run.args.output_dir = folder
        return run

    expected = outcome(make("first"))
    make("second", StopAt(5)).train("first/checkpoint-3")
    shutil.rmtree("first")
    assert torch.equal(outcome(make("second"), True)[0], expected[0])


def test_a_trainer_that_has_trained_cannot_start_afresh():
    (run := noisy(save_strategy="no", callbacks=[StopAt(2)])).train()
    with pytest.raises(InputError, match="has taken 2 steps"):
        run.train(True)


def test_every_step_is_taken_after_a_change_and_a_further_resume():
    noisy(max_steps=16, global_batch_size=10, callbacks=[StopAt(8)]).train()
    noisy(max_steps=16, allow_changed="batch", callbacks=[StopAt(9)]).train(True)
    assert noisy(max_steps=16).train(True).global_step == 16


def test_an_optimizers_fp32_state_for_bf16_weights():
    adafactor = (Adafactor, {"relative_step": False, "scale_parameter": False})
    assert_resumes_exactly(lambda: noisy(model=tiny_model().bfloat16(), optimizer_cls_and_kwargs=adafactor), [3])


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_checkpoints_of_format_version_1_resume(kind):
    """The fixtures are never rewritten. Each is step 2 of its run; DPO's has an adapter, and was written in shards."""
    shutil.copytree(Path(__file__).parent / "version-1", ".", dirs_exist_ok=True)
    (run := version_1_run(kind)).train(resume_from_checkpoint=True)
    expected = json.loads(Path(kind, "expected.json").read_text())
    assert history(run) == pytest.approx(expected["losses"], rel=1e-5)
    assert gap(flat_weights(run.model), torch.tensor(expected["weights"])) < 1e-5


def version_1_run(kind, **options):
    texts = [[(n * m) % 8 for m in range(1, 3 + n)] for n in range(1, 8)]
    data = [{"input_ids": ids} for ids in texts]
    if kind == "dpo":
        data = [{"prompt_ids": [1], "chosen_ids": ids, "rejected_ids": ids[::-1]} for ids in texts]
        options["peft_config"] = LoraConfig(r=2, target_modules=["v_proj"])
    run = trainer(
        kind, data, "base", processing_class=None, global_batch_size=3, logging_steps=3, **ADAM | SAVING, **options
    )
    run.args.output_dir = kind
    return run
