"""Scripts for GRPO and RLOO in the manner of TRL's manual. Each runs on TRL too, which shows that it is one."""

import asyncio
from pathlib import Path

import datasets
import peft
import pytest
import torch
import trl

import truestep
from support.models import tiny_model
from support.oracle import flat_weights
from support.rewards import classifier
from support.runs import NO_CHECKPOINTING, history
from support.text import rows, tokenizer

SMALL = {"max_completion_length": 4, "use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1}
SMALL |= NO_CHECKPOINTING | {"max_steps": 2, "disable_tqdm": True, "dataloader_pin_memory": False}
on_both = pytest.mark.parametrize(
    "library", [truestep, pytest.param(trl, marks=pytest.mark.slow)], ids=["truestep", "trl"]
)


def prompts(kind="chat completion"):
    return datasets.Dataset.from_list(rows(kind, 8)).map(lambda _, place: {"task": "ab"[place % 2]}, with_indices=True)


def distinct_letters(completions, **kwargs):
    return [float(len(set(it[0]["content"]))) for it in completions]


@on_both
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_name_a_function_and_a_dataset_are_enough(library, method, model_folder):
    trainer = getattr(library, f"{method}Trainer")(
        model=model_folder,
        reward_funcs=distinct_letters,
        args=getattr(library, f"{method}Config")(output_dir="out", **SMALL),
        train_dataset=prompts(),
    )
    assert trainer.train().global_step == 2
    assert history(trainer, "rewards/distinct_letters/mean") == history(trainer, "reward")
    assert not torch.equal(flat_weights(trainer.model), flat_weights(tiny_model()))
    assert Path("out/checkpoint-2/model.safetensors").exists()


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_the_settings_may_be_left_out(method, model_folder):
    trainer = getattr(truestep, f"{method}Trainer")(model_folder, distinct_letters, train_dataset=prompts())
    assert isinstance(trainer.args, getattr(truestep, f"{method}Config"))


@on_both
def test_rewards_of_every_kind_with_an_adapter(library, model_folder):
    def of_task_a(prompts, completions, task, **kwargs):
        return [float(len(text)) if kind == "a" else None for text, kind in zip(completions, task, strict=True)]

    async def patient(completions, trainer_state, log_metric, log_extra, **kwargs):
        await asyncio.sleep(0)
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("letters", [len(it) for it in completions])
        return [1.0] * len(completions)

    classifier().save_pretrained("judge")
    args = library.GRPOConfig(
        "out", num_generations=2, reward_weights=[1.0, 2.0, 0.5], beta=0.04, log_completions=True, **SMALL
    )
    trainer = library.GRPOTrainer(
        model=model_folder,
        processing_class=tokenizer(),
        reward_funcs=[of_task_a, patient, "judge"],
        reward_processing_classes=[None, None, tokenizer()],
        args=args,
        train_dataset=prompts("completion"),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model(args.output_dir)
    assert history(trainer, "progress") == [0, 0.5]
    assert history(trainer, "rewards/patient/mean") == [1, 1]
    assert len(history(trainer, "rewards/judge/std")) == len(history(trainer, "kl")) == 2
    assert Path("out/adapter_model.safetensors").exists()


@on_both
def test_a_rollout_function_reads_the_trainer(library, model_folder):
    def rollout(prompts, trainer):
        asked = trainer.processing_class(prompts)["input_ids"]
        assert (trainer.num_generations, trainer.max_completion_length, trainer.temperature) == (4, 4, 1.0)
        assert (trainer.accelerator.device.type, trainer.args.top_p) == ("cpu", 1)
        answers = [[100 + place, 101, trainer.processing_class.eos_token_id] for place in range(len(asked))]
        scores = [float(place % 3) for place in range(len(asked))]
        return {"prompt_ids": asked, "completion_ids": answers, "logprobs": [[-6.0] * 3] * len(asked), "score": scores}

    def from_the_environment(completions, **kwargs):
        return kwargs["score"]

    args = library.GRPOConfig("out", num_generations=4, **SMALL)
    trainer = library.GRPOTrainer(model_folder, from_the_environment, args, prompts("completion"), rollout_func=rollout)
    trainer.train()
    assert history(trainer, "reward") == [7 / 8] * 2
