"""The main job, on a real model and public data. About 15 minutes on 2 cores."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.runs import SHARED_DATA
from support.text import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = SHARED_DATA / "rasbt_instruction-data-with-preference.json"

pytestmark = [pytest.mark.real, pytest.mark.skipif(not PAIRS.exists(), reason=f"needs {PAIRS.name}")]


def train(command, flags):
    arguments = [command, "--model", MODEL, "--data", PAIRS, "--output_dir", "out", *flags.split()]
    subprocess.run([sys.executable, "-m", "truestep", *arguments], check=True)
    return [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]


def answer(question):
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :])


def test_dpo_starts_at_ln_2_and_learns_the_preference():
    log = train(
        "dpo",
        "--eval_fraction 0.1 --num_train_epochs 1 --per_device_train_batch_size 16 --learning_rate 5e-6 "
        "--logging_first_step",
    )
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert log[-1]["eval_rewards/accuracies"] >= 0.8
    assert "Paris" in answer("What is the capital of France?")


def test_sft_lowers_the_held_out_loss_and_the_model_stops():
    log = train("sft", "--eval_fraction 0.05 --eval_on_start --max_steps 10 --learning_rate 1e-4")
    assert log[-1]["eval_loss"] < 0.9 * log[0]["eval_loss"]
    assert answer("What is the capital of France?").endswith("Paris.<|im_end|>")
