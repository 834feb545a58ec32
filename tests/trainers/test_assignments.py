"""What a script assigns to a trainer or its settings is honoured, named as idle, or refused."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from support.models import tiny_model
from support.runs import history, trainer
from support.tasks import pad
from support.text import rows, token_rows, tokenizer
from truestep import DPOConfig, DPOTrainer, InputError

TEXTS = rows("text", 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"adam_beta2": 0.9},
        {"save_steps": 7},
        {"eval_steps": 7},
        {"sample_max_new_tokens": 7},
        {"generation_num_beams": 2},
        {"packing_strategy": "wrapped"},
        {"dataset_text_field": "body", "formatting_func": lambda row: row["text"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_whose_switch_is_off_is_named(said, settings):
    trainer("sft", TEXTS)
    assert "no effect" not in said()
    trainer("sft", TEXTS, **settings)
    assert f"{next(iter(settings))} has no effect with" in said()


def test_settings_that_the_users_optimizer_replaces_are_named(said):
    optimizer = torch.optim.SGD((model := tiny_model()).parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer("sft", TEXTS, model, optimizers=(optimizer, schedule), weight_decay=0.1).train()
    assert "optim, learning_rate, weight_decay has no effect on your own optimizer" in said()
    assert "lr_scheduler_type has no effect on your own schedule" in said()


def test_a_collator_that_is_assigned_later_does_not_silently_end_the_tree():
    run = trainer("sft", TEXTS, layout="tree")
    run.data_collator = pad
    with pytest.raises(InputError, match="layout='tree' cannot be used with data_collator"):
        run.train()


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_settled_setting_is_refused_outside_training_too(method):
    run = trainer("sft", None)
    run.args.bf16 = True
    with pytest.raises(InputError, match="bf16 cannot be changed once the trainer is built"):
        getattr(run, method)(TEXTS)


def test_a_tokenizer_that_is_assigned_is_saved():
    run = trainer("any", None)
    run.tokenizer = tokenizer()
    run.save_model()
    assert Path("out/tokenizer.json").exists()


def test_a_model_that_is_assigned_is_treated_as_one_that_was_given():
    run = trainer("sft", None)
    run.model = tiny_model("mixtral")
    found, expected = run.evaluate(TEXTS), trainer("sft", None, tiny_model("mixtral")).evaluate(TEXTS)
    assert (found["eval_loss"], found["eval_aux_loss"]) == (expected["eval_loss"], expected["eval_aux_loss"])


def test_an_assigned_model_is_not_trained_in_fp16():
    run = trainer("sft", TEXTS)
    run.model = run.model_wrapped = tiny_model().half()
    run.train()
    assert run.model.dtype == torch.float32


def test_an_idle_setting_that_is_assigned_later_is_named_once(said):
    run = trainer("sft", TEXTS, eval_dataset=TEXTS)
    run.args.warmup_steps = 5
    run.train()
    run.evaluate()
    assert said().count("warmup_steps has no effect") == 1


def test_a_refused_resume_leaves_the_last_runs_state_and_model():
    options = {"data_collator": pad, "per_device_train_batch_size": 2, "save_strategy": "steps"}
    run = trainer("any", token_rows("sft", 4), model_init=lambda: tiny_model(), **options)
    run.train()
    trained, run.args.per_device_train_batch_size = run.model, 1
    with pytest.raises(InputError, match="The batch has changed"):
        run.train(resume_from_checkpoint=True)
    assert (run.state.global_step, len(history(run)), run.model) == (2, 2, trained)


def test_a_keyword_does_not_change_the_callers_settings():
    args = DPOConfig("out")
    assert (DPOTrainer(tiny_model(), args=args, beta=0.5).args.beta, args.beta) == (0.5, 0.1)


def test_a_loss_may_be_an_object_that_cannot_be_hashed():
    @dataclass
    class Margin:
        size: float

        def __call__(self, chosen, rejected, args):
            return functional.relu(self.size - chosen.log_ratio + rejected.log_ratio)

    run = trainer("dpo", token_rows("dpo", 2), loss_type=Margin(0.75))
    run.train()
    assert history(run) == pytest.approx([0.75], abs=1e-4)
