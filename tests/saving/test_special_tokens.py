"""The tokenizer's special tokens reach both configs, as they do under transformers' trainer."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig

from support.models import tiny_model
from support.runs import trainer
from support.saving import CAUSAL, HAS_OLDER_TRANSFORMERS, gemma3, merge, store
from support.text import tokenizer

NAMES = ("bos_token_id", "eos_token_id", "pad_token_id")
MODELS = {
    "others": lambda: tiny_model(bos_token_id=7, eos_token_id=8, pad_token_id=9),
    "several ends": lambda: tiny_model(bos_token_id=7, eos_token_id=[8, 6]),
    "none": lambda: tiny_model(bos_token_id=None, eos_token_id=None),
    "vision-language": gemma3,
}


def tokens_of(model):
    return [[getattr(it, name) for name in NAMES] for it in (model.config.get_text_config(), model.generation_config)]


@pytest.mark.skipif(
    HAS_OLDER_TRANSFORMERS, reason="it drops a BOS that only the model has, and passes over a text config"
)
@pytest.mark.parametrize(
    ("objective", "model", "has_bos"),
    [("any", "others", True), ("sft", "several ends", False), ("dpo", "none", True), ("any", "vision-language", True)],
)
def test_they_are_those_that_transformers_gives(objective, model, has_bos):
    store(MODELS[model])
    tok = tokenizer(None)  # a chat template would add the end of its turns
    tok.bos_token = tok.bos_token if has_bos else None
    run = CAUSAL.trainer(CAUSAL.load(), objective, processing_class=tok, max_steps=1)
    run.train()
    run.save_model()
    args = hf.TrainingArguments("theirs", max_steps=1, use_cpu=True, save_strategy="no")
    theirs = hf.Trainer(
        CAUSAL.load(), args, train_dataset=[{"input_ids": [5, 6], "labels": [5, 6]}], processing_class=tok
    )
    theirs.train()
    assert tokens_of(CAUSAL.load("out")) == tokens_of(theirs.model) != tokens_of(CAUSAL.load())
    assert has_bos or theirs.model.config.bos_token_id == 7


def test_they_last_through_an_adapter_and_its_merge():
    store(MODELS["others"])
    (run := CAUSAL.trainer("base", "sft", peft_config=LoraConfig(r=2))).save_model()
    assert tokens_of(CAUSAL.load(merge())) == tokens_of(run.model) == [[0, 1, 1], [0, [3, 1, 8], 1]]


def test_a_run_that_is_resumed_on_its_own_checkpoint_still_trains_the_row_of_the_new_pad_token():
    def run(model, checkpoint=None):
        rows = [{"input_ids": [5, tokenizer().pad_token_id, 6 + n, 7]} for n in range(2)]
        it = trainer("sft", rows, model, per_device_train_batch_size=1, save_strategy="steps", save_steps=1)
        it.train(checkpoint)
        return it.model.get_input_embeddings().weight

    assert torch.equal(run(tiny_model()), run("out/checkpoint-1", "out/checkpoint-1"))


def test_a_pad_token_that_the_model_has_no_row_for_stays_out_of_its_config():
    (tok := tokenizer()).add_special_tokens({"pad_token": "<new>"})
    run = CAUSAL.trainer(tiny_model(vocab_size=len(tok) - 1), "sft", processing_class=tok)
    run.save_model()
    assert CAUSAL.load("out").config.pad_token_id is None
