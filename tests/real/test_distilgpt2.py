"""Accumulation with pretrained weights on real text. A few minutes on 2 cores."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from support.runs import SHARED_DATA, history
from truestep import Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
TEXTS = SHARED_DATA / "gsm8k_test.jsonl"

pytestmark = [pytest.mark.real, pytest.mark.skipif(not TEXTS.exists(), reason=f"needs {TEXTS.name}")]


def test_20_steps_at_8x1_and_1x8_log_the_same_losses():
    torch.set_num_threads(2)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    rows = [tokenizer(json.loads(line)["question"]) for line in TEXTS.read_text(encoding="utf-8").splitlines()[:160]]

    def losses(batch_size):
        model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
        split = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        args = TrainingArguments("out", max_steps=20, logging_steps=1, save_strategy="no", **split)
        trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows)
        trainer.train()
        return history(trainer)

    whole, split = losses(8), losses(1)
    largest_gap = max(abs(a - b) for a, b in zip(whole, split, strict=True))
    print(f"loss {whole[0]:.4f} to {whole[-1]:.4f}; largest gap {largest_gap:.1e}")
    assert len(whole) == 20
    assert largest_gap <= 1e-4
