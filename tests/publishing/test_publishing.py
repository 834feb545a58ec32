import json
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

from support import processes
from support.models import tiny_model
from support.runs import history, trainer
from support.text import rows, tokenizer
from truestep import InputError, SFTTrainer, TruestepError
from truestep.cli.main import main

DATA = rows("messages", 4)
MODEL_FILES = {
    *("config.json", "generation_config.json", "model.safetensors", "README.md"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
}
SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "push_to_hub": True}


def test_the_saved_model_stops_where_its_turns_end_and_is_otherwise_as_it_came():
    model = tiny_model()
    model.set_attn_implementation("eager")
    dialogue = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "rain falls"}]
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 12, "gradient_checkpointing": True}
    run = trainer("sft", [{"messages": dialogue}], model, **settings)
    run.train()
    run.save_model()
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", True)
    saved, tok = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    prompt = tok.apply_chat_template(dialogue[:1], add_generation_prompt=True, return_tensors="pt")
    answer = saved.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert (tok.decode(answer), saved.config.use_cache) == ("rain falls<|close|>", True)


def test_a_cache_that_a_script_turned_off_for_training_is_on_in_the_saved_model(model_folder):
    def saved(model, **options):
        trainer("sft", None, model, overwrite_output_dir=True, **options).save_model()
        model = AutoModelForCausalLM.from_pretrained("out")
        return model.config.use_cache, model.generation_config.use_cache

    assert saved(model_folder, model_init_kwargs={"use_cache": False}) == (True, True)
    (model := AutoModelForCausalLM.from_pretrained(model_folder)).config.use_cache = False
    assert saved(model) == (True, True)
    model.config.use_cache = model.generation_config.use_cache = False
    assert saved(model) == (False, False)


def test_an_adapter_keeps_where_to_stop_through_a_merge(model_folder):
    run = trainer("sft", DATA, model_folder, peft_config=LoraConfig(r=2, target_modules=["q_proj"]))
    run.train()
    run.save_model()
    assert main(["merge", "--model", "out", "--output_dir", "plain"]) == 0
    assert GenerationConfig.from_pretrained("plain").eos_token_id == [3, 1]
    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, "| adapter: r | 2 |" in card.text) == ("peft", True)


def test_the_card_has_settings_and_results_and_nothing_private(model_folder):
    private = {"sample_prompts": ["my diary"], "run_name": "my project", "hub_token": "hf_very_secret"}
    run = trainer("dpo", rows("pair", 2), model_folder, eval_dataset=rows("pair", 2, 1), beta=0.25, **private)
    run.train()
    loss = run.evaluate()["eval_loss"]
    run.log({"eval_sample": "my diary"})
    run.create_model_card(
        dataset_name=["owner/set", model_folder], tags="a: b", license="mit", language="hf_very_secret"
    )
    run.save_model()
    card = ModelCard.load("out/README.md")
    assert (card.data.datasets, card.data.license, card.data.tags[-2:]) == (["owner/set"], "mit", ["dpo", "a: b"])
    for row in ("| beta | 0.25 |", "| optim | sgd |", f"| eval_loss | {loss:.5g} at step 1 |"):
        assert row in card.text
    for text in ("my diary", "my project", "hf_very_secret", model_folder):
        assert text not in card.content
    with pytest.raises(InputError, match="Did you mean 'license'"):
        run.create_model_card(licence="mit")


def test_names_in_a_card_stay_text():
    run, name = trainer("sft", DATA), "<b>x</b> | [a](b) *c* _d_ `e`\n# f"
    run.log({f"eval_{name}": 1.0})
    run.create_model_card(model_name=name)
    page = MarkdownIt().enable("table").render(ModelCard.load("out/README.md").text)
    shown = "&lt;b&gt;x&lt;/b&gt; | [a](b) *c* _d_ `e` # f"
    assert f"<h1>{shown}</h1>" in page
    assert f"<td>eval_{shown}</td>" in page


@pytest.mark.parametrize("peft_config", [None, LoraConfig(target_modules=["q_proj"])], ids=["full", "lora"])
def test_a_readme_of_the_users_is_neither_replaced_nor_uploaded(hub, said, peft_config):
    Path("out").mkdir()
    Path("out/README.md").write_text(notes := "---\ntags: [diary]\n---\nmy notes")
    trainer("sft", DATA, peft_config=peft_config).push_to_hub()
    assert Path("out/README.md").read_text() == notes
    assert b"truestep" in hub.commits[0]["files"]["README.md"]
    assert "is not a card that truestep wrote" in said()


def test_a_card_that_the_user_has_edited_is_the_one_uploaded(hub):
    (run := trainer("sft", DATA)).create_model_card("Mine", "owner/set", ["x"])
    edited = re.sub("<!--.*-->", "For haiku.", Path("out/README.md").read_text())
    Path("out/README.md").write_text(edited)
    run.push_to_hub()
    assert hub.commits[0]["files"]["README.md"].decode() == edited
    assert (ModelCard(edited).data.datasets, "# Mine" in edited) == (["owner/set"], True)


def test_pefts_blank_form_gives_way_to_the_card(hub, model_folder):
    run = trainer("sft", DATA, model_folder, peft_config=LoraConfig(target_modules=["q_proj"]))
    run.model.save_pretrained("out")
    assert model_folder in Path("out/README.md").read_text()
    run.push_to_hub()
    assert model_folder.encode() not in hub.commits[0]["files"]["README.md"] == Path("out/README.md").read_bytes()


@pytest.mark.parametrize("place", ["/srv/secret", "s3://secret/rows", "secret.jsonl", "a/secret/b", "C:\\secret"])
def test_a_card_names_no_place(place):
    trainer("sft", DATA).create_model_card(finetuned_from=place, dataset_name=place, dataset=place)
    assert "secret" not in Path("out/README.md").read_text()


def test_the_card_of_the_best_model_has_that_models_results():
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    run = trainer("sft", DATA, eval_dataset=DATA, eval_strategy="steps", **SAVING | {"push_to_hub": False}, **best)
    run.train()
    run.save_model()
    assert f"| eval_loss | {history(run, 'eval_loss')[0]:.5g} at step 1 |" in Path("out/README.md").read_text()


def test_what_a_script_saved_itself_is_no_obstacle_and_its_tokenizer_is_uploaded(hub):
    run = trainer("any", [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}])
    run.train()
    run.model.save_pretrained("out")
    tokenizer().save_pretrained("out")
    run.push_to_hub()
    assert hub.commits[0]["files"].keys() == MODEL_FILES


def test_nothing_private_goes_to_a_repository_that_is_public_already(hub):
    hub.is_public = True
    with pytest.raises(InputError, match="me/out exists and is public"):
        trainer("sft", DATA).push_to_hub(private=True)
    assert hub.commits == []


def test_a_card_that_a_subclass_writes_is_the_one_uploaded(hub):
    class Own(SFTTrainer):
        def create_model_card(self, **_):
            Path("out/README.md").write_text("my card")

    trainer("sft", DATA, subclass=Own).push_to_hub()
    assert hub.commits[0]["files"]["README.md"] == b"my card"


def test_only_the_model_is_uploaded_and_only_when_asked(hub):
    hub_settings = {"hub_model_id": "team/tuned", "hub_token": "hf_mine_1", "hub_private_repo": True}
    run = trainer("sft", DATA, save_strategy="steps", hub_revision="try", **hub_settings)
    run.save_metrics("train", run.train().metrics)
    run.save_state()
    run.save_model()
    assert hub.requests == []
    Path("out/config.private.json").write_text("{}")
    run.push_to_hub("Mine", blocking=False, tags=["x"]).result()
    [commit] = hub.commits
    assert commit["files"] == {name: Path("out", name).read_bytes() for name in MODEL_FILES}
    assert (commit["repository"], commit["revision"], commit["message"]) == ("team/tuned", "try", "Mine")
    assert (hub.repositories[0]["visibility"], hub.branches) == ("private", ["try"])
    assert hub.tokens == {"Bearer hf_mine_1"}
    assert not any(b"hf_mine_1" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


@pytest.mark.parametrize("refuses", [None, "/commit/"], ids=["uploaded", "refused"])
def test_an_upload_has_tidied_up_and_spoken_by_the_time_its_future_is_done(hub, said, monkeypatch, refuses):
    def on_a_slow_disk(path, remove=shutil.rmtree, **options):
        time.sleep(0.2 if "upload" in Path(path).name else 0)
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", on_a_slow_disk)
    hub.refuses = refuses
    error = trainer("sft", DATA).push_to_hub(blocking=False).exception()
    assert [path.name for path in Path("out").iterdir() if path.is_dir()] == []
    assert isinstance(error, TruestepError) == ("could not be uploaded" in said()) == bool(refuses)


@pytest.mark.parametrize(
    ("strategy", "places"),
    [
        ("end", []),
        ("every_save", [""]),
        ("checkpoint", ["", "last-checkpoint/"]),
        ("all_checkpoints", ["", "checkpoint-2/"]),
    ],
)
def test_a_strategy_uploads_each_checkpoints_model_and_never_its_log(hub, strategy, places):
    run = trainer("sft", DATA, **SAVING, hub_strategy=strategy, hub_always_push=True)
    run.train()
    assert len(hub.commits) == (3 if places else 0)
    for files in [it["files"] for it in hub.commits[1:2]]:
        assert files.keys() == {"README.md", *(it + name for it in places for name in MODEL_FILES - {"README.md"})}
        assert files["model.safetensors"] == Path("out/checkpoint-2/model.safetensors").read_bytes()
    run.save_model()
    assert hub.commits[-1]["files"].keys() == MODEL_FILES


def test_a_slow_upload_holds_up_no_step_and_survives_pruning(hub):
    class OpensTheHub(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert hub.has_a_commit_waiting.wait(20)

        def on_train_end(self, *_, **__):
            hub.is_open.set()

    hub.is_open.clear()
    run = trainer("sft", DATA, **SAVING, save_total_limit=1, callbacks=[OpensTheHub])
    run.train()
    assert [it["message"][-6:] for it in hub.commits] == ["step 1", "step 3"]
    assert torch.equal(load(hub.commits[1]["files"]["model.safetensors"])["lm_head.weight"], run.model.lm_head.weight)
    assert [path.name for path in Path("out").iterdir() if path.is_dir()] == ["checkpoint-3"]


def test_a_refusing_hub_stops_a_run_before_step_1_and_never_after(hub, said):
    hub.refuses, run = "/repos/create", trainer("sft", DATA, **SAVING)
    with pytest.raises(TruestepError, match="repository out cannot be created"):
        run.train()
    assert run.state.global_step == 0
    hub.refuses = "/commit/"
    run.train()
    assert (len(history(run)), "could not be uploaded to me/out" in said()) == (3, True)
    with pytest.raises(TruestepError, match="The model is saved in out, but could not be uploaded"):
        run.save_model()
    assert Path("out/model.safetensors").exists()


def test_the_command_uploads_a_card_with_the_final_results(hub, model_folder):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, DATA)))
    flags = ["--data", "rows.jsonl", "--eval_data", "rows.jsonl", "--max_steps", "1", "--hub_strategy", "end"]
    assert main(["sft", "--model", model_folder, *flags, "--push_to_hub"]) == 0
    [commit] = hub.commits
    assert b"eval_loss" in commit["files"]["README.md"]
    assert b"rows.jsonl" not in commit["files"]["README.md"]


def test_two_processes_with_a_sharded_model_upload_it_once_and_whole(hub):
    def work(_):
        run = trainer("sft", DATA, fsdp=True, processing_class=tokenizer(), push_to_hub=True, max_steps=1)
        run.train()
        if run.is_fsdp_enabled:
            run.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        run.accelerator.wait_for_everyone()
        run.push_to_hub()
        return run.is_fsdp_enabled, run.is_world_process_zero(), run.accelerator.is_main_process, run.hub_model_id

    assert processes.values(2, work) == [(True, True, True, "me/out"), (True, False, False, "me/out")]
    [commit] = hub.commits
    assert load(commit["files"]["model.safetensors"])["lm_head.weight"].shape == (400, 32)
