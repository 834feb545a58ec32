import errno
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import tiny_model
from support.oracle import flat_weights
from support.runs import trainer
from support.text import CHATML, rows, tokenizer
from truestep import InputError, TruestepError

DATA = rows("text", 4)


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def holds(folder, model):
    return torch.equal(flat_weights(AutoModelForCausalLM.from_pretrained(folder)), flat_weights(model))


def finished_run(**settings):
    run = trainer("sft", DATA, **settings)
    run.train()
    run.save_model()
    return run


def test_the_saved_model_loads_and_generates_as_the_trained_one_does():
    run = finished_run(gradient_checkpointing=True)
    loaded, prompt = AutoModelForCausalLM.from_pretrained("out"), torch.tensor([[5, 6, 7]])
    assert holds("out", run.model)
    assert loaded.config.use_cache
    assert torch.equal(loaded.generate(prompt, max_new_tokens=6), run.model.generate(prompt, max_new_tokens=6))
    assert AutoTokenizer.from_pretrained("out").chat_template == CHATML


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"save_strategy": "steps"}, [5]),
        ({"save_strategy": "steps", "save_steps": 2}, [2, 4, 5]),
        ({"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}, [4, 5]),
        ({"save_strategy": "epoch"}, [4, 5]),
    ],
)
def test_checkpoints_follow_the_strategy_and_include_the_last_step(settings, kept):
    run = trainer("sft", DATA, per_device_train_batch_size=1, max_steps=5, **settings)
    run.train()
    assert sorted(path.name for path in Path("out").iterdir()) == [
        *(f"checkpoint-{n}" for n in kept),
        *("metrics.jsonl", "notes.jsonl", "prompts.npz", "report.html", "run.json", "train.log"),
    ]
    assert holds("out/checkpoint-5", run.model)


@pytest.mark.parametrize("earlier", ["final weights", "checkpoint", "adapter"])
def test_an_earlier_run_is_not_overwritten_unasked(earlier):
    if earlier == "checkpoint":
        trainer("sft", DATA, save_strategy="steps").train()
    else:
        finished_run(peft_config=LoraConfig(target_modules=["q_proj"]) if earlier == "adapter" else None)
    before = contents()
    with pytest.raises(InputError, match=r"output_dir out holds an earlier run .*overwrite_output_dir"):
        trainer("dpo", rows("pair", 2)).train()
    trainer("sft", None).evaluate(DATA)
    assert contents() == before


def test_a_run_that_finished_after_this_trainer_was_built_is_not_overwritten_either():
    waiting, _ = trainer("sft", DATA), finished_run()
    with pytest.raises(InputError, match="holds an earlier run"):
        waiting.train()


def test_overwriting_when_asked_leaves_no_stale_weights_and_spares_other_files():
    tiny_model(seed=1).save_pretrained("out", max_shard_size="20KB")
    Path("out/notes.txt").write_text("mine")
    Path("out/checkpoint-1").mkdir()
    Path("out/checkpoint-1/old").touch()
    run = finished_run(overwrite_output_dir=True, save_strategy="steps")
    assert holds("out", run.model)
    assert holds("out/checkpoint-1", run.model)
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]
    assert Path("out/notes.txt").read_text() == "mine"


def test_saving_over_anothers_weights_loses_neither_model():
    tiny_model(seed=1).save_pretrained("final")
    run = finished_run()
    run.save_model()  # its own may be replaced
    with pytest.raises(InputError, match="saved to final/unsaved-1 instead"):
        run.save_model("final")
    assert holds("final", tiny_model(seed=1))
    assert holds("final/unsaved-1", run.model)


def test_saving_a_model_onto_itself_does_not_make_it_the_runs_to_replace():
    tiny_model().save_pretrained("out")
    run = trainer("sft", rows("text", 2), "out")
    run.save_model()
    with pytest.raises(InputError, match="holds an earlier run"):
        run.train()


def test_a_save_that_fails_halfway_leaves_the_last_one_whole(monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = finished_run()
    before = contents()
    torch.nn.init.zeros_(run.model.lm_head.weight)
    monkeypatch.setattr(run.processing_class, "save_pretrained", full_disk)
    with pytest.raises(TruestepError, match=r"could not be saved in out: .*No space left"):
        run.save_model()
    assert contents() == before


def test_an_output_dir_that_is_a_file_is_refused_at_the_start():
    Path("out").touch()
    with pytest.raises(InputError, match="output_dir: out is not a folder"):
        trainer("sft", DATA)


def test_an_adapter_saved_beside_its_base_does_not_replace_it():
    finished_run()
    before = Path("out/model.safetensors").read_bytes()
    finished_run(model="out", overwrite_output_dir=True, peft_config=LoraConfig(target_modules=["q_proj"]))
    assert Path("out/model.safetensors").read_bytes() == before
    assert Path("out/adapter_model.safetensors").exists()


def test_an_earlier_chat_template_does_not_outlive_its_model(said):
    finished_run(save_strategy="steps")
    finished_run(overwrite_output_dir=True, processing_class=tokenizer(chat_template=None))
    assert AutoTokenizer.from_pretrained("out").chat_template is None
    assert "An earlier run's checkpoint-1 will stay" in said()


def test_a_generation_config_that_transformers_objects_to_does_not_cost_the_weights(said):
    model = tiny_model()
    model.generation_config.temperature = 0.7
    finished_run(model=model)
    assert holds("out", model)
    assert AutoModelForCausalLM.from_pretrained("out").generation_config.temperature == 0.7
    assert "transformers objects" in said()
