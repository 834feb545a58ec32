"""Which models a reward model starts from, and that the saved one gives the trained one's rewards."""

import logging

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import truestep
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.rewards import classifier, one_step, plain_step, texts_of
from support.rewards import reward_trainer as trainer
from support.runs import StopAt
from support.text import ENDS_WITH_EOS, PROMPTS_FOR_REASONING, rows, tokenizer
from truestep.cli.main import main

PAIRS, CHATS = rows("pair", 4), rows("chat pair", 4)
slow = pytest.mark.slow


def saved(model, tok=None, folder="base"):
    model.save_pretrained(folder)
    (tok or tokenizer()).save_pretrained(folder)
    return folder


def trained(data, model, **options):
    """The rewards that a trainer gives its rows after training. It has saved its model."""
    run = trainer(data, model, global_batch_size=2, learning_rate=0.003, **options)
    before = run.predict(data).predictions
    run.train()
    run.save_model()
    after = run.predict(data).predictions
    assert abs(after - before).max() > 1e-2
    return after.flatten()


def assert_scores_alike(model, tok, data, expected):
    texts = [{"input_ids": ids} for row in data for ids in texts_of(row, tok)]
    with torch.no_grad():
        alone = [model(torch.tensor([it["input_ids"]])).logits.item() for it in texts]
        together = model(**tok.pad(texts, return_tensors="pt")).logits.flatten().tolist()
    assert alone == pytest.approx(expected, abs=2e-5)
    assert together == pytest.approx(expected, abs=2e-5)


def assert_folder_scores_alike(folder, data, expected):
    model, tok = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert_scores_alike(model, tok, data, expected)


@pytest.mark.parametrize(
    ("data", "template", "pad"),
    [
        (PAIRS, None, "</s>"),
        (PAIRS, None, None),
        (PAIRS, None, "<s>"),
        (CHATS, ENDS_WITH_EOS, "</s>"),
        (CHATS, PROMPTS_FOR_REASONING, "<|close|>"),
    ],
    ids=["pad is EOS", "no pad", "own pad", "EOS after the stop", "a prompt that the dialogue lacks"],
)
def test_a_language_model_is_saved_as_a_classifier_with_the_same_rewards(data, template, pad):
    tok = tokenizer(template, adds="<s> $A")
    tok.pad_token = pad
    assert_folder_scores_alike("out", data, trained(data, saved(tiny_model(), tok)))


@pytest.mark.parametrize(("family", "side"), [("llama", "left"), ("gpt2", "right")])
def test_left_padding_stays_only_where_it_changes_no_reward(family, side):
    tok = AutoTokenizer.from_pretrained(saved(classifier(family)), padding_side="left")
    assert_folder_scores_alike("out", PAIRS, trained(PAIRS, "base", processing_class=tok))
    assert AutoTokenizer.from_pretrained("out").padding_side == side


@slow
@pytest.mark.parametrize("family", ["gemma3", "mixtral", "qwen3_5_text", "bert", "deberta-v2", "modernbert"])
def test_other_families_are_saved_with_the_same_rewards(family):
    assert_folder_scores_alike("out", CHATS, trained(CHATS, saved(classifier(family))))


def test_a_tokenizer_that_closes_a_text_itself_needs_no_eos():
    tok = tokenizer(None, adds="<s> $A </s>")
    expected = [tok(it["prompt"] + it["chosen"])["input_ids"] for it in PAIRS]
    for tok.eos_token in ("</s>", None):
        assert [it["chosen_ids"] for it in trainer(PAIRS, processing_class=tok).train_dataset] == expected


@slow
def test_the_settings_choose_the_pad_token_and_the_template(tmp_path):
    (path := tmp_path / "own.jinja").write_text("{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}")
    rewards = trained(CHATS, saved(tiny_model()), pad_token="<s>", chat_template_path=str(path))
    assert_folder_scores_alike("out", CHATS, rewards)
    assert AutoTokenizer.from_pretrained("out").pad_token == "<s>"


def test_a_pipeline_gives_the_rewards_also_of_texts_with_the_pad_token_inside():
    data = [it | {"chosen": f"{it['chosen']}</s> fox</s></s> rain"} for it in PAIRS]
    rewards = trained(data, saved(tiny_model()))
    texts = [it["prompt"] + it[side] + "</s>" for it in data for side in ("chosen", "rejected")]
    found = pipeline("text-classification", "out", function_to_apply="none")(texts, batch_size=4)
    assert [it["score"] for it in found] == pytest.approx(rewards, abs=2e-5)


def test_a_new_head_takes_one_line_and_other_missing_weights_are_still_reported(said, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers.modeling_utils"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "transformers.modeling_utils")
    trainer(None, saved(model := tiny_model()))
    assert "base gets a new head: score.weight." in said()
    assert "MISSING" not in caplog.text
    del model.model.norm.weight
    trainer(None, saved(model))
    assert "model.norm.weight" in caplog.text


@pytest.mark.parametrize("pad", [None, 1])
def test_an_adapter_whose_base_lacks_the_pad_token_says_how_to_load_it(said, pad):
    trainer(None, saved(tiny_model(pad_token_id=pad)), peft_config=lora())
    assert ("num_labels=1 and pad_token_id=1" in said()) == (pad is None)


def lora(**changes):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"task_type": "CAUSAL_LM"}),
        pytest.param("llama", {}, marks=slow),
        pytest.param("llama", {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}, marks=slow),
        pytest.param("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, marks=slow),
        *[pytest.param(it, {}, marks=slow) for it in ("bert", "modernbert", "gemma3")],
    ],
)
def test_an_adapter_is_saved_with_its_head_and_merges_into_a_classifier(family, changes):
    base = tiny_model() if family == "llama" else classifier(family)
    rewards = trained(
        CHATS, saved(base if family in ("llama", "gemma3") else base.base_model), peft_config=lora(**changes)
    )
    assert trainer(None, "out", seed=7, output_dir="again").predict(CHATS).predictions.flatten() == pytest.approx(
        rewards, abs=2e-5
    )
    if family != "gemma3":
        model = AutoPeftModelForSequenceClassification.from_pretrained("out", num_labels=1, pad_token_id=1)
        assert_scores_alike(model, tokenizer(), CHATS, rewards)
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0
    assert_folder_scores_alike("merged", CHATS, rewards)


@slow
def test_a_head_that_a_users_adapter_leaves_frozen_is_trained_and_saved(said):
    base = AutoModelForSequenceClassification.from_pretrained(saved(tiny_model()), num_labels=1)
    first = base.score.weight.clone()
    rewards = trained(PAIRS, get_peft_model(base, lora(target_modules=["q_proj"])))
    assert not torch.equal(base.score.weight, first)
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0
    assert_folder_scores_alike("merged", PAIRS, rewards)


def test_an_adapter_takes_the_plain_step_with_its_head():
    model = get_peft_model(classifier(), lora(task_type="SEQ_CLS"))
    _, gradient, forwards = one_step(PAIRS, model, max_tokens_per_micro_batch=40)
    assert forwards.layouts == {"tree"}
    assert gap(gradient, plain_step(model, PAIRS)[1]) < 1e-5


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=slow)])
def test_an_adapter_resumes_bit_for_bit(bf16):
    def build(**more):
        settings = {"global_batch_size": 1, "optim": "adamw_torch", "learning_rate": 1e-2, "bf16": bf16}
        return trainer(PAIRS, "base", peft_config=lora(), **settings, **more)

    saved(tiny_model())
    (whole := build(output_dir="whole")).train()
    build(callbacks=[StopAt(2)], save_strategy="steps", save_steps=2).train()
    (resumed := build()).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))


@slow
@pytest.mark.parametrize("peft_config", [None, lora()], ids=["whole", "adapter"])
def test_a_new_head_under_fsdp_is_the_one_of_a_single_process(peft_config):
    base = saved(tiny_model())
    alone = trained(PAIRS, base, peft_config=peft_config, output_dir="alone")
    for rewards in values(2, lambda _: trained(PAIRS, base, peft_config=peft_config, fsdp=True)):
        assert rewards == pytest.approx(alone, abs=2e-5)
    assert trainer(None, "out", output_dir="again").predict(PAIRS).predictions.flatten() == pytest.approx(
        alone, abs=2e-5
    )


def test_models_that_give_no_single_reward_are_refused():
    def refused(model, message, **options):
        with pytest.raises(truestep.InputError, match=message):
            trainer(PAIRS, model, **options)

    refused(tiny_model(), "LlamaForCausalLM, not a sequence classifier.*num_labels=1")
    refused(classifier().model, "LlamaModel, not a sequence classifier")
    refused(classifier(num_labels=3), "has num_labels=3")
    refused(saved(classifier(num_labels=3)), "classifier with num_labels=3.*ignore_mismatched_sizes")
    assert trainer(PAIRS, "base", model_init_kwargs={"ignore_mismatched_sizes": True}).model.score.out_features == 1
    refused(saved(tiny_model()), "model_init_kwargs has num_labels=2", model_init_kwargs={"num_labels": 2})
    base = type(tiny_model()).from_pretrained("base")
    refused(saved(get_peft_model(base, lora(task_type="CAUSAL_LM")), folder="adapter"), "truestep merge")
    refused(saved(tiny_model("mamba"), folder="mamba"), "mamba, for which transformers has no sequence classifier")
    (tok := tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    refused(classifier(vocab_size=len(tok) - 1), "'<pad>' is outside", processing_class=tok)
