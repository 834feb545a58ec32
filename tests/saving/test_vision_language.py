"""A vision-language checkpoint that is trained on text stays whole, and what was saved of its language model opens."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel
from safetensors.torch import load_file

from support.oracle import gap
from support.processes import values
from support.saving import SEEING, assert_gives, gemma3, llama4, logits, merge, qwen3_5, store, trained
from truestep import SFTConfig, SFTTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RELEASED = Path(__file__).parent / "release-3d6009a"
_WRITER = runpy.run_path(str(RELEASED / "write.py"))


def assert_keeps_its_tower(folder):
    base, saved = SEEING.load(), SEEING.load(folder)
    assert saved.config.architectures == [type(base).__name__]
    tower = {
        name: it for name, it in base.state_dict().items() if "language_model" not in name and "lm_head" not in name
    }
    assert tower
    torch.testing.assert_close({name: saved.state_dict()[name] for name in tower}, tower, rtol=0, atol=0)
    return saved


@pytest.mark.parametrize(
    "make", [lambda: qwen3_5(["full_attention"] * 2), gemma3, llama4], ids=["qwen", "gemma", "llama"]
)
def test_text_rows_train_the_whole_model_on_the_tree(make, said):
    store(make)
    Path("base/preprocessor_config.json").write_text('{"do_resize": false}')
    expected = trained(SEEING.trainer("base", "sft", weight_decay=0.5))
    assert_gives(assert_keeps_its_tower("out"), expected)
    assert Path("out/preprocessor_config.json").read_text() == '{"do_resize": false}'
    assert "Layout of the model: tree" in said()


@pytest.mark.parametrize("objective", ["sft", pytest.param("dpo", marks=pytest.mark.matrix)])
def test_its_adapter_fits_the_whole_model(objective):
    store(qwen3_5)
    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    expected = trained(SEEING.trainer("base", objective, peft_config=config, max_steps=2))
    assert_gives(PeftModel.from_pretrained(SEEING.load(), "out", strict_adapter_check="error"), expected)
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("out"), expected)
    assert_gives(SEEING.trainer("out", objective).model, expected)
    assert_gives(assert_keeps_its_tower(merge()), expected)


@pytest.mark.parametrize("make", [qwen3_5, pytest.param(llama4, marks=pytest.mark.matrix)])
def test_an_adapter_of_the_language_model_alone_is_merged_into_the_whole(make):
    store(make)
    config = LoraConfig(r=2, target_modules=r"model\.layers\.\d+\.self_attn\.q_proj")
    model = "base" if make is qwen3_5 else hf.AutoModelForCausalLM.from_pretrained("base")
    expected = trained(SEEING.trainer(model, "sft", peft_config=config, max_steps=1))
    assert_gives(merged := assert_keeps_its_tower(merge()), expected)
    assert merged.config.text_config.pad_token_id == 1


@pytest.mark.matrix
@pytest.mark.parametrize("fsdp", [False, True])
def test_an_unused_tower_on_two_processes(fsdp):
    store(lambda: qwen3_5(["full_attention"] * 2))

    def train(_):
        options = {"weight_decay": 0.5, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "fsdp": fsdp}
        SEEING.trainer("base", "sft", **options).train()
        (run := SEEING.trainer("base", "sft", **options)).train("out/checkpoint-1")
        return logits(run.model)

    expected = values(2, train)[0]
    assert_gives(assert_keeps_its_tower("out/checkpoint-2"), expected)


@pytest.fixture
def released():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    return load_file("expected.safetensors")


@pytest.mark.parametrize("kind", _WRITER["KINDS"])
def test_a_released_run_of_the_language_model_alone_resumes(kind, released, said):
    for checkpoint in (True, f"{kind}/checkpoint-4"):  # which is of the same class, and written now
        (run := _WRITER["trainer"](kind)).train(checkpoint)
        assert gap(run.model(_WRITER["IDS"]).logits, released[kind]) < 1e-5
    assert "to score" not in said().replace(" 0 pairs to score", "")


def test_a_released_adapter_with_norms_beside_it_loads_and_merges(released):
    for model in (SFTTrainer("norms", SFTConfig("out", bf16=False)).model, assert_keeps_its_tower(merge("norms"))):
        assert gap(model(_WRITER["IDS"]).logits, released["norms"]) < 1e-5
