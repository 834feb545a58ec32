"""Whatever has changed under an adapter is saved with it, resumed, put back to the best step, and merged."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, PromptEncoderConfig, get_peft_model
from safetensors.torch import load_file, save_file

from support.models import tiny_model
from support.oracle import gap
from support.processes import values
from support.saving import (
    CAUSAL,
    ENCODER,
    HAS_OLDER_TRANSFORMERS,
    Steered,
    assert_gives,
    assert_resumes_and_keeps_the_best,
    logits,
    merge,
    store,
    trained,
)
from truestep import InputError
from truestep.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _base(_in_scratch_folder):
    store(CAUSAL.make)


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)


def unfreeze(model, part, is_trained=True):
    for name, weight in model.named_parameters():
        if part in name:
            weight.requires_grad_(is_trained)
    return model


def assert_loads_and_merges(expected, kind=CAUSAL):
    assert_gives(PeftModel.from_pretrained(kind.load(), "out"), expected)
    assert_gives(kind.loader.from_pretrained(merge()), expected)


def test_an_ordinary_adapter_holds_nothing_of_its_base(said):
    """Neither a cast, nor merging it in for a while, counts as a change."""
    model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).float(), lora())
    (run := CAUSAL.trainer(model, "sft")).train()
    for action in (model.merge_adapter, model.unmerge_adapter, model.bfloat16):
        action()
        run.save_model()
        assert all(".lora_" in name for name in load_file("out/adapter_model.safetensors"))
    assert "also holds" not in said()
    assert not Path("out/beside_adapter.safetensors").exists()


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_norms_that_were_unfrozen_by_hand_last_through_a_second_run(bf16):
    expected = trained(CAUSAL.trainer(unfreeze(get_peft_model(CAUSAL.load(), lora()), "norm"), "sft"))
    assert_loads_and_merges(expected)
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("out"), expected)
    Path("out").rename("first")
    second = trained(CAUSAL.trainer("first", "dpo", bf16=bf16))
    first, again = (load_file(f"{it}/adapter_model.safetensors") for it in ("first", "out"))
    assert first.keys() == again.keys()
    assert all(torch.equal(first[name], again[name]) == ("norm" in name) for name in first)
    assert gap(logits(AutoPeftModelForCausalLM.from_pretrained("out")), second) < (3e-2 if bf16 else 1e-5)


@pytest.mark.parametrize(("size", "targets"), [(350, ["q_proj"]), (410, ["q_proj", "embed_tokens", "lm_head"])])
def test_a_vocabulary_that_shrank_or_grew(size, targets, said):
    (model := CAUSAL.load()).resize_token_embeddings(size)
    expected = trained(CAUSAL.trainer(model, "sft", peft_config=lora(target_modules=targets)))
    assert_gives(CAUSAL.load(merge()), expected)
    assert_gives(CAUSAL.trainer("out", "sft").model, expected)
    assert f"base.resize_token_embeddings({size})" in said()
    (base := CAUSAL.load()).resize_token_embeddings(size)
    assert_gives(PeftModel.from_pretrained(base, "out"), expected)


def test_a_row_that_was_set_before_the_trainer_and_a_weight_that_was_written_to_after():
    model = copy.deepcopy(CAUSAL.load())
    model.get_input_embeddings().weight.data[33] = 0.5
    run = CAUSAL.trainer(model, peft_config=lora())
    model.model.layers[1].mlp.up_proj.weight.data[40] *= 3
    assert_loads_and_merges(trained(run))
    assert sum(".lora_" not in name for name in load_file("out/adapter_model.safetensors")) == 2


def test_tied_embeddings_that_were_trained_load_with_transformers_too():
    store(lambda: tiny_model("qwen3"))
    expected = trained(CAUSAL.trainer(unfreeze(get_peft_model(CAUSAL.load(), lora()), "embed_tokens"), max_steps=1))
    assert_loads_and_merges(expected)
    assert_gives(CAUSAL.load("out"), expected)


def test_the_user_is_told_if_the_folder_itself_has_another_adapter_than_the_one_in_use(said):
    (model := get_peft_model(CAUSAL.load(), lora())).add_adapter("mine", lora(target_modules=["v_proj"]))
    model.set_adapter("mine")
    expected = trained(CAUSAL.trainer(model, max_steps=1))
    assert "'mine', is in the subfolder" in said()
    assert_gives(PeftModel.from_pretrained(CAUSAL.load(), "out/mine"), expected)


def test_a_new_adapter_on_one_that_was_merged_in_memory():
    (first := CAUSAL.trainer(CAUSAL.load(), peft_config=lora())).train()
    assert_loads_and_merges(trained(CAUSAL.trainer(first.model.merge_and_unload(), peft_config=lora(r=4))))


def test_a_trainer_whose_adapter_was_merged_and_unloaded_saves_the_plain_model():
    (run := CAUSAL.trainer(CAUSAL.load(), peft_config=lora())).train()
    expected = logits(run.model)
    run.model.merge_and_unload()
    run.save_model()
    assert_gives(CAUSAL.load("out"), expected)


@pytest.mark.parametrize("is_pickled", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_pooler_that_was_drawn_in_loading_and_the_labels(is_pickled):
    store(ENCODER.make)
    if is_pickled:
        torch.save(load_file("base/model.safetensors"), "base/pytorch_model.bin")
        Path("base/model.safetensors").unlink()
    model = ENCODER.loader.from_pretrained("base", id2label=dict(enumerate("abc")))
    config = LoraConfig(r=2, task_type="SEQ_CLS")
    assert_loads_and_merges(trained(ENCODER.trainer(model, peft_config=config)), ENCODER)
    assert hf.AutoConfig.from_pretrained("merged").id2label == dict(enumerate("abc"))


def test_batch_norms_statistics_in_a_model_for_images():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", image_size=8)
    store(lambda: hf.ResNetForImageClassification(config))
    rows = [{"pixel_values": torch.randn(3, 8, 8) + 1, "labels": n % 2} for n in range(4)]
    model = hf.AutoModelForImageClassification.from_pretrained("base")
    run = CAUSAL.trainer(model, peft_config=LoraConfig(r=2, target_modules=["convolution"]))
    run.train_dataset = rows
    run.train()
    run.save_model()
    image, load = rows[0]["pixel_values"][None], hf.AutoModelForImageClassification.from_pretrained
    for again in (PeftModel.from_pretrained(load("base"), "out"), load(merge())):
        assert gap(again(pixel_values=image).logits, run.model.eval()(pixel_values=image).logits) < 1e-5


class TrainsForAWhile(hf.TrainerCallback):
    """Has an adapted layer's own weight and the norms trained in steps 2 and 3 only."""

    def on_step_begin(self, args, state, control, model, **_):
        for part in ("norm", "0.self_attn.q_proj.base_layer"):
            unfreeze(model, part, state.global_step in (1, 2))


@pytest.mark.parametrize(
    ("best_step", "resumed_step", "bf16"),
    [
        (1, 3, False),
        pytest.param(3, 1, False, marks=pytest.mark.matrix),
        pytest.param(1, 2, True, marks=pytest.mark.matrix),
    ],
)
def test_weights_that_a_callback_trains_for_a_while(best_step, resumed_step, bf16):
    def build(**options):
        return CAUSAL.trainer("base", "sft", peft_config=lora(), callbacks=[TrainsForAWhile()], bf16=bf16, **options)

    expected = assert_resumes_and_keeps_the_best(build, best_step, resumed_step)
    assert sum(".lora_" not in name for name in load_file("out/checkpoint-4/adapter_model.safetensors")) == 6
    if not bf16:
        assert_loads_and_merges(expected)


def test_a_write_after_the_best_step_that_cannot_be_undone_is_named(said):
    class Writes(hf.TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **_):
            model.base_model.model.model.norm.weight.data *= 2

    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "best"}
    callbacks = [Steered(2), Writes()]
    CAUSAL.trainer(
        CAUSAL.load(), peft_config=lora(), callbacks=callbacks, load_best_model_at_end=True, **options
    ).train()
    assert "model.norm.weight were changed after" in said()


@pytest.mark.parametrize("name", ["default", pytest.param("mine", marks=pytest.mark.matrix)])
def test_add_adapter_with_a_head_to_save(name):
    def build(**options):
        (model := CAUSAL.load()).add_adapter(lora(modules_to_save=["lm_head"], task_type=None), name)
        return CAUSAL.trainer(unfreeze(model, "model.norm") if name == "mine" else model, "sft", **options)

    assert_loads_and_merges(expected := assert_resumes_and_keeps_the_best(build))
    if not HAS_OLDER_TRANSFORMERS:  # whose own loading of an adapter loses `modules_to_save`
        assert_gives(CAUSAL.load("out"), expected)


def test_under_fsdp():
    def train(_):
        found = {}
        model = CAUSAL.load()
        model.model.layers[0].self_attn.q_proj.weight.data *= 2
        prompt = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
        for name, given, config in [("lora", model, lora()), ("prompt", CAUSAL.load(), prompt)]:
            (run := CAUSAL.trainer(given, peft_config=config, fsdp=True, max_steps=1)).train()
            run.save_model(name)
            found[name] = logits(run.model)
        return found

    for name, expected in values(2, train)[0].items():
        assert_gives(PeftModel.from_pretrained(CAUSAL.load(), name), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name: name.replace("model.layers", "decoder.layers"), "it lacks .*no place for"),
        (lambda name: None if "layers.1" in name else name, "it lacks .*layers.1"),
        (lambda name: None if "lm_head" in name else name, "it lacks .*lm_head"),
    ],
    ids=["none", "some", "no head"],
)
def test_an_adapter_that_matches_no_weight_or_only_some_is_refused(change, message):
    get_peft_model(CAUSAL.load(), lora(modules_to_save=["lm_head"] if "head" in message else None)).save_pretrained("a")
    weights = load_file(path := "a/adapter_model.safetensors")
    save_file({change(name): it.clone() for name, it in weights.items() if change(name)}, path)
    with pytest.raises(InputError, match=f"do not match those of LlamaForCausalLM: {message}"):
        CAUSAL.trainer("a", "sft")
    assert main(["merge", "--model", "a", "--output_dir", "merged"]) == 2
    assert not Path("merged").exists()


@pytest.mark.parametrize("broken", ["merge", "save"])
def test_merge_writes_nothing_that_differs_from_base_plus_adapter(broken, monkeypatch, capsys):
    model = get_peft_model(CAUSAL.load(), lora(init_lora_weights=False))
    model.save_pretrained("a")
    if broken == "merge":
        monkeypatch.setattr(
            type(model.base_model.model.model.layers[0].self_attn.q_proj), "merge", lambda *_, **__: None
        )
    else:
        monkeypatch.setattr(hf.modeling_utils, "revert_weight_conversion", lambda _, it: {k: 2 * it[k] for k in it})
    assert main(["merge", "--model", "a", "--output_dir", "merged"]) == 2
    assert "would be off by" in capsys.readouterr().err
    assert not list(Path("merged").glob("*"))


def test_a_cell_that_is_run_again_is_refused_and_the_advice_works():
    model = CAUSAL.load()
    CAUSAL.trainer(model, "sft", peft_config=lora()).train()
    with pytest.raises(InputError, match="leave peft_config out"):
        CAUSAL.trainer(model, "sft", peft_config=lora())
    expected = assert_resumes_and_keeps_the_best(
        lambda **options: CAUSAL.trainer(copy.deepcopy(model), "sft", **options)
    )
    assert_loads_and_merges(expected)
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("out"), expected)


def test_get_peft_model_twice():
    with pytest.raises(InputError, match="get_peft_model was called twice"):
        CAUSAL.trainer(get_peft_model(get_peft_model(CAUSAL.load(), lora()), lora()))
    get_peft_model(base := CAUSAL.load(), lora())
    assert_loads_and_merges(trained(CAUSAL.trainer(get_peft_model(base, lora(r=4)))))
    with pytest.raises(InputError, match=r"q_proj.* hold an adapter that its config does not name"):
        CAUSAL.trainer(get_peft_model(base, lora(target_modules=["v_proj"])))


def test_an_adapter_names_the_revision_of_its_base():
    CAUSAL.trainer("base", "sft", peft_config=lora(), model_init_kwargs={"revision": "v2"}).save_model()
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == "v2"
