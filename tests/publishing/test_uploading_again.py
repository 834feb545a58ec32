"""A Hub that fails for a while, and a repository that holds an earlier model."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from support import processes
from support.models import tiny_model
from support.runs import trainer
from support.text import rows
from truestep import TruestepError
from truestep.publishing import retrying

DATA = rows("messages", 2)
USERS_OWN = [".gitattributes", "LICENSE", "model.gguf", "onnx/model.safetensors", "checkpoint-7/model.safetensors"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "base_changes.json", "beside_adapter.safetensors"]


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(retrying, "time", SimpleNamespace(sleep=(seconds := []).append))
    return seconds


def test_a_hub_that_fails_for_a_while_is_tried_again_when_it_asks(hub, waits):
    hub.files = dict.fromkeys(SHARDS, b"")
    hub.failures = [
        ("/repos/create", 502, {}),
        ("/commit/", 503, {}),
        ("/commit/", 429, {"Retry-After": "17"}),
        ("/commit/", 429, {"RateLimit": '"api";r=0;t=55'}),
        ("/commit/", None, {}),
    ]
    trainer("sft", DATA).push_to_hub()
    assert (waits, hub.failures) == ([1, 1, 17, 55, 8], [])
    assert hub.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [(500, {}, [1, 2, 4, 8, 16, 32]), (429, {"Retry-After": "3600"}, []), (400, {}, [])],
)
def test_trying_again_has_an_end(hub, waits, status, headers, expected):
    hub.failures = [("/commit/", status, headers)] * 9
    with pytest.raises(TruestepError, match="The model is saved in out, but could not be uploaded"):
        trainer("sft", DATA).push_to_hub()
    assert (waits, hub.commits) == (expected, [])


def sharded_model():
    model = tiny_model()
    save = model.save_pretrained
    model.save_pretrained = lambda *folder, **options: save(*folder, **options | {"max_shard_size": "40KB"})
    return {"model": model}


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        ([*SHARDS, "pytorch_model.bin", "special_tokens_map.json", "additional_chat_templates/a.jinja"], dict),
        (["model.safetensors", "model-00001-of-00009.safetensors"], sharded_model),
        (ADAPTER, dict),
        ([*SHARDS, "config.json"], lambda: {"peft_config": LoraConfig(target_modules=["q_proj"])}),
    ],
    ids=["one file after shards", "shards after one file", "a model after an adapter", "an adapter after a model"],
)
def test_an_earlier_models_files_go_in_the_same_commit_and_the_users_stay(hub, earlier, options, said):
    hub.files = dict.fromkeys([*earlier, *USERS_OWN], b"earlier")
    trainer("sft", DATA, **options()).push_to_hub()
    [commit] = hub.commits
    assert hub.files == commit["files"] | dict.fromkeys(USERS_OWN, b"earlier")
    assert "and deleted an earlier one's" in said()


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize("is_a_copy", [False, True])
def test_an_adapter_leaves_its_base_in_the_repository(hub, is_a_copy, model_folder):
    (model := tiny_model()).name_or_path = base = model_folder if is_a_copy else "Me/out"
    hub.files = dict.fromkeys(earlier := [*SHARDS, "config.json"], b"base")
    trainer("sft", DATA, model, peft_config=LoraConfig(target_modules=["q_proj"])).push_to_hub()
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == base
    assert [hub.files[name] for name in earlier] == [b"base"] * 4


def test_the_last_checkpoint_keeps_nothing_of_an_earlier_one(hub):
    earlier = [f"last-checkpoint/{name}" for name in (*SHARDS, "optimizer.pt", "trainer_state.json", "rng_state_1.pth")]
    own = [*USERS_OWN, "last-checkpoint/notes.txt", "trainer_state.json"]
    hub.files = dict.fromkeys([*earlier, *own], b"earlier")
    trainer("sft", DATA, save_strategy="epoch", push_to_hub=True, hub_strategy="checkpoint").train()
    assert hub.files == hub.commits[0]["files"] | dict.fromkeys(own, b"earlier")


def test_a_folder_that_held_a_model_loads_as_the_adapter_saved_over_it(model_folder):
    trainer("sft", DATA, model_folder).save_model()
    lora = LoraConfig(target_modules=["q_proj"])
    trainer("sft", DATA, model_folder, peft_config=lora, overwrite_output_dir=True).save_model()
    assert any("lora" in name for name, _ in AutoModelForCausalLM.from_pretrained("out").named_parameters())


def test_the_other_ranks_wait_for_an_upload_that_outlasts_ddp_timeout(hub):
    def work(_):
        run = trainer("sft", DATA, push_to_hub=True)
        run.train()
        run.args.ddp_timeout = 1.5
        run.evaluate(DATA)
        run.save_model()
        return run.evaluate(DATA)["eval_loss"]

    def open_later():
        hub.has_a_commit_waiting.wait(20)
        hub.is_open.wait(3)
        hub.is_open.set()

    hub.is_open.clear()
    threading.Thread(target=open_later, daemon=True).start()
    first, second = processes.values(2, work)
    assert (first, len(hub.commits)) == (second, 1)
