"""What is written. tests/real/test_ollama.py has Ollama read it."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.models import tiny_model
from support.real_templates import NAMES, real_tokenizer
from support.serving import HOSTILE, bytes_tokenizer, export, pieces_tokenizer, saved, system, train
from support.text import CHATML, assistant, rows, tokenizer, user
from truestep.errors import InputError
from truestep.serving.ollama.template import GoTemplate
from truestep.serving.prompter import Prompter

slow = pytest.mark.slow


def derived(tok, system=None):
    return GoTemplate(Prompter(tok, {}, system, None))


def read(name):
    text = Path("exported", name).read_text(encoding="utf-8")
    return json.loads(text) if name.endswith(".json") else text


def test_an_adapter_is_merged_and_gets_its_system_prompt_stops_and_parameters(model_folder):
    train(model_folder, [{"messages": [system("be red"), user("a"), assistant("b")]}], "--use_peft")
    assert export("run") == 0
    ids = torch.arange(9)[None]
    merged, adapted = (AutoModelForCausalLM.from_pretrained(it)(ids).logits for it in ("exported", "run"))
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert not [name for name in os.listdir("exported") if "adapter" in name]
    assert read("Modelfile").startswith('FROM .\nTEMPLATE """')
    assert read("Modelfile").partition('}}"""\n')[2].splitlines() == [
        'SYSTEM """be red"""',
        *(f'PARAMETER stop "{it}"' for it in ("<|close|>", "</s>")),
        *(f"PARAMETER {it}" for it in ("temperature 0", "top_k 50", "top_p 1.0", "repeat_penalty 1.0", "num_ctx 512")),
    ]


def test_the_files_that_are_completed_for_ollama_mean_the_same_to_transformers():
    rope = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
    model = tiny_model(rope_parameters=dict(rope))
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.05)
    assert export(saved("model", tok := tokenizer(), model)) == 0
    assert (read("config.json")["rope_theta"], read("config.json")["rope_scaling"]["type"]) == (50, "linear")
    assert AutoConfig.from_pretrained("exported").rope_parameters.items() >= rope.items()
    assert read("tokenizer.json")["pre_tokenizer"]["pretokenizers"][0]["type"] == "Split"
    text = "the fox's (hill)\n\n\n  why\n\nrain 12\u00a0雨 "
    assert Tokenizer.from_file("exported/tokenizer.json").encode(text).ids == tok.encode(text)
    for line in ("temperature 0.6", "top_p 0.9", "repeat_penalty 1.05", "repeat_last_n 512"):
        assert f"PARAMETER {line}\n" in read("Modelfile")


@pytest.mark.parametrize("name", [pytest.param(it, marks=[slow] * (it != "llama3_1")) for it in NAMES])
def test_no_real_template_is_refused(name):
    assert "{{ .Content }}" in derived(real_tokenizer(name)).text


def test_the_template_s_own_system_prompt_is_found_and_what_is_lost_is_said():
    assert derived(real_tokenizer("smollm2")).system.startswith("You are a helpful AI assistant named SmolLM")
    assert derived(tokenizer()).system is None
    assert list(derived(tokenizer()).differences()) == []
    assert [it.split()[0] for it in derived(real_tokenizer("qwen3")).differences()][-2:] == ["Tools", "Reasoning"]
    assert "no place for a system prompt" in next(derived(real_tokenizer("gemma")).differences())


@pytest.mark.parametrize("change", [("m.role", "m.role ~ loop.index"), ("m.content", "m.content | replace('&', '+')")])
def test_a_template_that_would_differ_is_refused(change):
    with pytest.raises(InputError, match="cannot be written for Ollama"):
        derived(tokenizer(CHATML.replace(*change)))


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_a_system_prompt_stays_inside_one_string_of_the_template(text):
    template = derived(tokenizer(), text).text
    assert '"""' not in template
    assert template.replace("\n", "").isprintable()
    literals = [eval(it) for it in re.findall(r'"(?:[^"\\]|\\.)*"', template)]  # Go's escapes are Python's
    assert f"<|open|>system\n{text}<|close|>\n<|open|>user\n" in literals


def test_nothing_is_overwritten_unasked(capsys):
    Path("exported").mkdir()
    Path("exported/Modelfile").write_text("mine")
    Path("exported/tokenizer.model").write_text("of another model")
    assert export(saved("model")) == 2
    assert read("Modelfile") == "mine"
    assert export("model", "--overwrite_output_dir", folder="model") == 2
    assert re.search(r"(?s)is not empty.*the model itself", capsys.readouterr().err)
    assert export("model", "--overwrite_output_dir", "--system", HOSTILE[0]) == 0
    assert "\nSYSTEM" not in read("Modelfile")
    assert not Path("exported/tokenizer.model").exists()


@slow
def test_sentencepiece_s_file_is_fetched_from_the_base(said):
    Path("model").mkdir()
    train(saved("model", pieces_tokenizer("model")), rows("messages", 2))
    assert export("run") == 0
    assert Path("exported/tokenizer.model").read_bytes() == Path("model/tokenizer.model").read_bytes()
    assert "cannot import" not in said()
    for path in Path().glob("*/tokenizer.model"):
        path.unlink()
    assert export("run", folder="other") == 0
    assert "no tokenizer.model" in said()


@slow
def test_a_model_of_plain_prompts_is_saved_with_a_template_for_those():
    data = [{"prompt": f"{it}\nLabel:", "completion": " yes"} for it in ("rain", "fox")]
    assert export(train(saved("model"), data)) == 0
    assert AutoTokenizer.from_pretrained("exported").apply_chat_template([user("a")], tokenize=False) == "<s>a\nLabel:"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {}, "cannot import this model as it is, since it is a Qwen3ForCausalLM"),
        pytest.param("granite", {}, "has not been seen to import GraniteForCausalLM", marks=slow),
        pytest.param("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "'yarn'", marks=slow),
    ],
)
def test_what_ollama_may_not_import_is_written_with_a_warning(family, changes, message, said):
    assert export(saved("model", bytes_tokenizer(), tiny_model(family, **changes))) == 0
    assert message in said()
