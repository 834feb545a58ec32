import shutil
from pathlib import Path

import pytest
import torch
import transformers
import trl
from peft import LoraConfig, PeftModel, PromptTuningConfig

from support.models import tiny_model
from support.oracle import dpo_loss, flat_weights
from support.runs import PLAIN, history, trainer
from support.text import rows, token_rows, tokenizer
from truestep import DPOConfig, DPOTrainer, InputError, SFTConfig, SFTTrainer


@pytest.fixture
def without_weights(model_folder):
    return shutil.copytree(model_folder, "hollow", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (rows("text", 2), {}, "model 'hollow' cannot be loaded"),
        ([{"text": 5}], {}, "field 'text' must be text"),
        (rows("text", 2), {"eval_dataset": []}, "eval_dataset is empty"),
        (rows("text", 2), {"eval_strategy": "epoch"}, "eval_strategy='epoch' needs an eval_dataset"),
        (rows("text", 2), {"dataloader_drop_last": True}, "dataloader_drop_last leaves no step"),
        (rows("text", 2), {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"cycles": 1}}, "lr_scheduler_kwargs"),
        (rows("text", 2), {"dataset_text_field": "txt"}, "need one of: input_ids; txt"),
        (rows("text", 2), {"formatting_func": lambda row: row["q"]}, "row 1 .*formatting_func raised KeyError"),
        (rows("text", 2), {"eval_dataset": rows("text", 2), "metric_for_best_model": "los"}, "Did you mean 'loss'"),
        (rows("text", 2), {"eos_token": "<unknown>"}, "eos_token='<unknown>'"),
    ],
)
def test_settings_and_data_are_checked_before_the_weights_are_loaded(without_weights, data, settings, message):
    with pytest.raises(InputError, match=message):
        trainer("sft", data, without_weights, **settings)
    assert not Path("out").exists()


def test_a_model_that_is_missing_or_of_the_wrong_kind_is_named():
    Path("empty").mkdir()
    transformers.T5Config().save_pretrained("t5")
    for model, message in [
        ("./nowhere", "model: there is no folder nowhere"),
        ("not a hub name", "model 'not a hub name' cannot be read, as a folder or from the Hugging Face Hub"),
        ("emtpy", "from the Hugging Face Hub. Did you mean 'empty'"),
        ("empty", "the folder empty has no config.json"),
        ("t5", "is a t5, not a causal language model"),
        (tiny_model().model, "is a LlamaModel, not a causal language model"),
        (5, "model must be a hub name, a folder or a transformers model"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer("sft", rows("text", 2), model)
    with pytest.raises(InputError, match="ref_model: there is no folder"):
        trainer("dpo", rows("pair", 2), ref_model="./nowhere")


def test_a_sequence_longer_than_a_table_of_positions_is_refused():
    with pytest.raises(InputError, match=r"row 1 .* do not fit the 16 positions of the model\. Set max_length=16"):
        trainer("sft", [{"input_ids": [5] * 17}], tiny_model("gpt2", n_positions=16))


def test_what_a_trainer_cannot_honour_is_refused_by_name(monkeypatch):
    model = tiny_model()
    for arguments, message in [
        ({"quantization_config": {}}, "the model is loaded already|only an adapter"),
        ({"args": trl.SFTConfig("out", bf16=False)}, "args must be a truestep.SFTConfig, not a trl"),
        ({"args": SFTConfig(model_init_kwargs={"dtype": "auto"})}, "model_init_kwargs is set, but the model is loaded"),
        ({"train_dataset": rows("text", 1)}, "Pass one as processing_class"),
        ({"peft_config": PromptTuningConfig(num_virtual_tokens=2)}, "needs a task_type"),
    ]:
        with pytest.raises(InputError, match=message):
            SFTTrainer(model, **arguments)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="WORLD_SIZE is 2, but RANK, MASTER_ADDR, MASTER_PORT must be set"):
        SFTTrainer(model)


def test_tokenised_rows_need_no_tokenizer():
    tiny_model("gpt2").save_pretrained("bare")
    run = SFTTrainer("bare", SFTConfig("out", **PLAIN), train_dataset=token_rows("sft", 2))
    assert (run.train().global_step, run.processing_class) == (1, None)


def test_a_formatting_func_and_a_text_field_choose_the_text():
    def loss(data, formatting_func=None, **settings):
        args = SFTConfig("out", **PLAIN, **settings)
        run = SFTTrainer(tiny_model(), args, None, data, processing_class=tokenizer(), formatting_func=formatting_func)
        return run.train().training_loss

    expected, row = loss([{"text": "why rain"}]), {"q": "why", "a": "rain", "both": "why rain", "text": "no"}
    assert loss([row], lambda row: f"{row['q']} {row['a']}") == loss([row], dataset_text_field="both") == expected


def test_eos_token_ends_each_text_and_stops_generation():
    run = trainer("sft", [{"text": "the fox"}], eos_token="<|close|>")
    same = trainer("sft", [{"input_ids": tokenizer()("the fox<|close|>")["input_ids"]}])
    assert run.train().training_loss == same.train().training_loss
    assert run.model.generation_config.eos_token_id == [3, 1]


@pytest.mark.parametrize("peft_config", [None, LoraConfig(target_modules=["q_proj", "v_proj"])], ids=["full", "lora"])
def test_unseen_pairs_are_judged_against_the_policy_as_it_started(peft_config):
    run = trainer("dpo", token_rows("dpo", 4), max_steps=3, learning_rate=0.5, peft_config=peft_config)
    run.train()
    unseen = token_rows("dpo", 4, seed=1)
    expected = dpo_loss(run.model, tiny_model(), unseen).item()
    assert run.evaluate(unseen)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(history(run)[0], rel=1e-3)


def test_a_reference_may_be_a_folder_or_of_another_family_but_not_the_policy(model_folder):
    pairs, policy = token_rows("dpo", 3), tiny_model(seed=1)
    for given, reference in [(model_folder, tiny_model()), (tiny_model("mamba"),) * 2]:
        run = DPOTrainer(policy, given, DPOConfig("out", **PLAIN), eval_dataset=pairs)
        assert run.evaluate()["eval_loss"] == pytest.approx(dpo_loss(policy, reference, pairs).item(), rel=1e-5)
    with pytest.raises(InputError, match="ref_model shares trained weights with model"):
        DPOTrainer(policy, policy)


def test_a_new_adapter_is_all_that_is_trained_and_saved():
    run = trainer("sft", rows("text", 4), peft_config=LoraConfig(target_modules=["q_proj"]))
    run.train()
    run.save_model()
    loaded, ids = PeftModel.from_pretrained(tiny_model(), "out"), torch.tensor([[5, 6, 7]])
    assert torch.equal(loaded(ids).logits, run.model(ids).logits)
    assert not torch.equal(loaded(ids).logits, tiny_model()(ids).logits)
    assert torch.equal(flat_weights(run.model.unload()), flat_weights(tiny_model()))


def test_a_dataset_that_is_assigned_later_is_the_one_trained():
    run = trainer("sft", rows("text", 1), per_device_train_batch_size=1)
    run.train_dataset = rows("text", 3)
    assert run.train().global_step == 3


def test_a_tokenizers_own_eos_stops_generation_too():
    tok = tokenizer()
    tok.eos_token = "<|close|>"
    assert trainer("dpo", None, processing_class=tok).model.generation_config.eos_token_id == [3, 1]


def test_a_setting_that_was_used_in_construction_cannot_change_afterwards():
    run = trainer("sft", rows("text", 2))
    run.args.learning_rate, run.args.max_length = 0.5, 3
    with pytest.raises(InputError, match=r"^max_length cannot be changed"):
        run.train()


def test_a_reference_with_another_tokenizer_is_refused():
    tiny_model().save_pretrained("other")
    transformers.ByT5Tokenizer().save_pretrained("other")
    with pytest.raises(InputError, match="ref_model 'other' has another tokenizer"):
        trainer("dpo", None, ref_model="other")


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_metric_names_that_are_checked_beforehand_are_those_of_an_evaluation(objective):
    run = trainer(objective, None, tiny_model("mixtral"))
    metrics, names = run.evaluate(token_rows(objective, 2)), run._task.metric_names()
    averages = [name for name in metrics if not name.endswith(("per_second", "runtime", "num_tokens", "epoch"))]
    assert sorted(averages) == sorted(f"eval_{name}" for name in names)
