"""Under bf16, weights that are not trained are held in bf16."""

import copy
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback, set_seed

from support.memory import LiveBytes, copies_of
from support.models import tiny_model
from support.oracle import gap, loss_and_gradient
from support.processes import values
from support.runs import GradientWatcher, StopAt, history, trainer
from support.stored_runs import PAIRS, bf16_run
from support.text import token_rows
from truestep import InputError
from truestep.cli.main import main
from truestep.scoring.reference.scores import Reference

IDS = torch.tensor([[5, 9, 33, 7, 12]])
EPS = torch.finfo(torch.bfloat16).eps
ADAPTERS = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "dora": ("qwen3", {"target_modules": ["q_proj"], "use_dora": True}),
    "whole ends": ("phi", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]}),
    "whole embeddings": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tokens": ("qwen3", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]}),
    "biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "all", "fan_in_fan_out": True}),
    "experts": ("mixtral", {"target_modules": ["q_proj"]}),
}


def saved(family="llama", **changes):
    """With no weight that bf16 holds exactly."""
    changes |= {"num_experts_per_tok": 4} if family == "mixtral" else {}  # all: rounding would flip a close choice
    model = tiny_model(family, **changes)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


def dtypes(model, *, trained):
    return {it.dtype for it in model.parameters() if it.requires_grad == trained and it.ndim > 1}


@pytest.mark.parametrize("is_stored", [False, True], ids=["new", "stored"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_frozen_weights_are_bf16_and_trained_ones_start_as_in_fp32(kind, is_stored):
    base, config, data = saved(ADAPTERS[kind][0]), LoraConfig(r=2, **ADAPTERS[kind][1]), token_rows("sft", 6)
    set_seed(42)
    plain = get_peft_model(base, copy.deepcopy(config))
    if is_stored:
        for weight in plain.parameters():
            weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
        plain.save_pretrained("adapter")
    options = {"model": "adapter"} if is_stored else {"model": "base", "peft_config": config}
    run = trainer("sft", data, bf16=True, callbacks=[watcher := GradientWatcher()], **options)

    assert dtypes(run.model, trained=False) == {torch.bfloat16}
    for (name, found), expected in zip(run.model.named_parameters(), plain.parameters(), strict=True):
        assert found.requires_grad == expected.requires_grad
        assert torch.equal(found, expected.to(found.dtype)), name
        assert found.dtype == torch.float32 or not found.requires_grad
    for model in (run.model, copy.deepcopy(run.model)):  # as a script calls it, outside autocast
        assert gap(model(IDS).logits.float(), plain(IDS).logits) < 5 * EPS
    assert all(row["same"] for row in run.verify())
    run.train()
    assert gap(watcher.gradients[0], loss_and_gradient(plain, data)[1]) < 10 * EPS
    assert run.model.generate(input_ids=IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 7)


def test_loading_holds_no_more_than_the_bf16_weights_and_one_tensor():
    model = tiny_model(hidden_size=128, intermediate_size=512, num_hidden_layers=8)
    model.save_pretrained("base")
    with LiveBytes() as live:
        trainer("sft", None, "base", peft_config=LoraConfig(r=2), bf16=True, data_collator=list)
    assert (
        2 * model.num_parameters()
        <= live.peak
        < 2 * model.num_parameters() + 3 * model.model.layers[0].mlp.up_proj.weight.nbytes
    )


@pytest.mark.parametrize(
    "options",
    [{"bf16": False}, {"model_init_kwargs": {"dtype": "float32"}}, {"model": tiny_model}, {"peft_config": None}],
    ids=["fp32", "asked for", "an object", "no adapter"],
)
def test_other_models_stay_in_fp32(options):
    saved()
    options = {"model": "base", "bf16": True, "peft_config": LoraConfig(r=2)} | options
    model = tiny_model() if callable(given := options.pop("model")) else given
    assert {it.dtype for it in trainer("sft", None, model, **options).model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("flags", "is_rounded"), [([], True), (["--dtype", "float32"], False)])
def test_the_command_says_so_and_its_adapter_merges_in_fp32(flags, is_rounded, model_folder, said):
    Path("data.json").write_text(json.dumps(token_rows("sft", 4)))
    common = ["--data", "data.json", "--output_dir", "sft", "--learning_rate", "1e-2", "--bf16", "--use_peft"]
    assert main(["sft", "--model", model_folder, *common, *flags]) == 0
    assert ("frozen weights are held in bf16" in said()) == is_rounded
    assert main(["merge", "--model", "sft", "--output_dir", "plain"]) == 0
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), "sft")(IDS).logits
    assert gap(AutoModelForCausalLM.from_pretrained("plain")(IDS).logits, expected) < 1e-5


def test_the_unquantised_parts_of_a_quantised_model_are_bf16():
    saved(hidden_size=64, intermediate_size=128, head_dim=16)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "peft_config": LoraConfig(r=2)}
    run = trainer("dpo", token_rows("dpo", 4), "base", bf16=True, num_train_epochs=2, **options)
    run.train()
    assert dtypes(run.model, trained=False) == {torch.uint8, torch.bfloat16}
    assert history(run)[1] < history(run)[0]


def test_a_rounded_model_can_be_pickled_and_made_fp32_again():
    saved()
    model = trainer("sft", None, "base", peft_config=LoraConfig(r=2), bf16=True, data_collator=list).model
    assert pickle.loads(pickle.dumps(model))(IDS).logits.dtype == torch.bfloat16
    assert model.merge_and_unload().float()(IDS).logits.dtype == torch.float32


class Census(TrainerCallback):
    """Counts the copies, by type, of one matrix that is in memory during a step."""

    def on_step_begin(self, *_, **__):
        self.found = copies_of((56, 32))


@pytest.mark.parametrize("fsdp", [False, True], ids=["alone", "fsdp"])
@pytest.mark.parametrize("reference", [None, "base"], ids=["first policy", "ref_model"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_held_reference_is_bf16_and_gives_the_scores_of_fp32_weights(family, reference, fsdp):
    saved(family, intermediate_size=56)

    def train(_):
        options = {"bf16": True, "global_batch_size": 2, "fsdp": fsdp, "overwrite_output_dir": True}
        options |= {"precompute_ref_log_probs": False}
        run = trainer("dpo", token_rows("dpo", 6), "base", ref_model=reference, callbacks=[it := Census()], **options)
        run.train()
        shutil.rmtree("out/reference", ignore_errors=True)
        in_fp32 = AutoModelForCausalLM.from_pretrained("base")
        plain = trainer("dpo", token_rows("dpo", 6), "base", ref_model=in_fp32, **options)
        plain.train()
        return it.found, [history(each, "rewards/chosen") for each in (run, plain)]

    found, (rewards, expected) = values(2, train)[0] if fsdp else train(0)
    assert rewards == expected
    assert fsdp or family == "mixtral" or found == {torch.float32: 4, torch.bfloat16: 4}


@pytest.mark.parametrize("reference", [None, "base"], ids=["first policy", "ref_model"])
@pytest.mark.parametrize("is_set_later", [False, True])
def test_a_synced_reference_stays_fp32(reference, is_set_later):
    saved(intermediate_size=56)
    options = {"ref_model": reference, "bf16": True, "callbacks": [it := Census()], "overwrite_output_dir": True}
    run = trainer("dpo", token_rows("dpo", 2), "base", sync_ref_model=not is_set_later, **options)
    run.args.sync_ref_model = True
    run.train()
    assert it.found == {torch.float32: 8}


@pytest.mark.parametrize("reference", [None, "base"], ids=["first policy", "ref_model"])
@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_rewards_start_as_near_0_as_with_fp32_weights(adapter, reference):
    saved()

    def first_reward(**options):
        options |= {"peft_config": LoraConfig(r=2) if adapter else None, "ref_model": reference, "bf16": True}
        run = trainer("dpo", token_rows("dpo", 8), "base", precompute_ref_log_probs=False, **options)
        assert all(row["same"] for row in run.verify())
        run.train()
        shutil.rmtree("out")
        return abs(history(run, "rewards/chosen")[0])

    assert first_reward() <= first_reward(model_init_kwargs={"dtype": "float32"}) + 1e-6


@pytest.mark.parametrize("reference", [None, "base"], ids=["first policy", "ref_model"])
def test_scores_of_a_base_in_bf16_are_cached_apart_from_those_of_one_in_fp32(reference, said):
    saved()
    for dtype in ({"dtype": "float32"}, None, None):
        options = {"peft_config": LoraConfig(r=2), "ref_model": reference, "model_init_kwargs": dtype}
        trainer("dpo", None, "base", bf16=True, **options).evaluate(token_rows("dpo", 2))
    assert re.findall(r"(\d) from the cache", said()) == ["0", "0", "2"]


@pytest.mark.parametrize(
    ("kind", "seed"),
    # Another seed makes another adapter, so the reference must then come from the run's stored weights.
    [("sft-lora-bf16", 42), ("dpo-lora-bf16", 42), ("dpo-lora-bf16", 1), ("dpo-ref-bf16", 42)],
)
def test_runs_that_held_fp32_weights_under_bf16_resume_with_their_stored_scores(kind, seed, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint" / "version-1", ".", dirs_exist_ok=True)
    run = bf16_run(kind, seed=seed, data_seed=42)
    with monkeypatch.context() as patch:
        patch.delattr(Reference, "_scores_of")
        run.train(resume_from_checkpoint=True)
    expected = json.loads(Path(kind, "expected.json").read_text())
    assert history(run) == pytest.approx(expected["losses"], rel=EPS)
    trained = torch.cat([it.flatten() for it in run.model.parameters() if it.requires_grad])
    assert gap(trained, torch.tensor(expected["trained"])) < EPS
    if "dpo" in kind:  # new pairs meet the same reference
        assert run.evaluate([PAIRS[0] | {"prompt_ids": [2]}])["eval_loss"] == pytest.approx(0.69, abs=0.05)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_run_resumes_with_bf16_switched_but_not_on_another_base(objective, first):
    def run(**options):
        options |= {"global_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
        options |= {"allow_changed": ["reference"]} if objective == "dpo" else {}  # whose precision has changed
        return trainer(objective, token_rows(objective, 6), "base", peft_config=LoraConfig(r=2), **options)

    saved()
    run(bf16=first, callbacks=[StopAt(2)]).train()
    assert run(bf16=not first).train(resume_from_checkpoint=True).global_step == 3
    saved(seed=1)
    with pytest.raises(InputError, match="The base has changed"):
        run(bf16=True).train(resume_from_checkpoint=True)


def lora_run(objective="sft", **options):
    adapter = LoraConfig(r=2, target_modules="all-linear")
    return trainer(objective, token_rows(objective, 4), "base", peft_config=adapter, **{"bf16": True, **options})


@pytest.mark.parametrize("is_by_a_callback", [False, True])
def test_a_weight_that_is_unfrozen_later_is_trained_in_fp32(is_by_a_callback):
    class Unfreezing(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            weight.requires_grad_()

    saved()
    run = lora_run(callbacks=[Unfreezing()])
    weight = run.model.get_base_model().model.norm.weight.requires_grad_(not is_by_a_callback)
    run.optimizer, before = torch.optim.Adam(run.model.parameters(), lr=1e-4), weight.detach().float()
    run.train()
    assert (weight != before).float().mean() > 0.9


def test_under_fsdp_such_a_weight_is_refused():
    def train(_):
        run = lora_run(fsdp=True)
        run.model.get_base_model().model.layers[0].input_layernorm.requires_grad_()
        with pytest.raises(InputError, match="--dtype float32"):
            run.train()

    saved()
    values(2, train)


def test_pefts_own_merge_keeps_a_small_update():
    saved()
    (run := lora_run(learning_rate=1e-2)).train()
    layer = run.model.get_base_model().model.layers[0].mlp.up_proj
    before, update = layer.weight.detach().float(), layer.get_delta_weight("default").detach()
    merged = run.model.merge_and_unload()
    assert {it.dtype for it in merged.parameters()} == {torch.float32}
    assert gap(merged.model.layers[0].mlp.up_proj.weight - before, update) < 1e-2


def test_a_users_loss_keeps_the_base_in_fp32_so_that_class_weights_show(said):
    def weighted(outputs, labels, num_items_in_batch):
        weights = torch.linspace(1, 2, outputs.logits.shape[-1])
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT.float(), labels[:, 1:], weights)

    saved()
    (run := lora_run(compute_loss_func=weighted)).train()
    assert {it.dtype for it in run.model.parameters()} == {torch.float32}
    assert "weighted by class weights" in said()


def test_quantised_weights_that_are_stored_as_fp32_are_not_rounded():
    def loss(storage):
        shutil.rmtree("out", ignore_errors=True)
        run = lora_run(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage))
        return run.train().training_loss

    saved(hidden_size=64, intermediate_size=128, head_dim=16)
    assert loss("float32") == pytest.approx(loss("uint8"), rel=EPS, abs=0)


def test_a_new_run_does_not_take_the_fp32_bases_scores_that_are_in_its_folder():
    saved()
    lora_run("dpo", model_init_kwargs={"dtype": "float32"}).train()
    (again := lora_run("dpo")).train()
    (elsewhere := lora_run("dpo", ref_cache_dir="empty")).args.output_dir = "other"
    elsewhere.train()
    assert history(again) == history(elsewhere)
