"""Exported models in the real Ollama. About 5 minutes on 2 cores."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import models
from support.ollama import serving
from support.real_templates import real_tokenizer
from support.serving import HOSTILE, WITH_BOS, bytes_tokenizer, export, greedy, pieces_tokenizer, saved, system, train
from support.text import CHATML, assistant, user
from truestep.serving.ollama.architectures import CHECKED, FAILING

pytestmark = pytest.mark.real

PIP = system("You are Pip, Acme's helper.")
ANSWERS = {  # model-written
    "What's the refund window?": "You've got 30 days (from delivery).",
    "My card hasn't arrived. What now?": "We'll send a new card within 5 days.",
    "Who are you?": "I am Pip, the Acme helper.",
    "Can I pay with $100 bills?": "No, we don't take cash.",
}
TURNS = [user("why the fox"), assistant("the rain"), user("a hill"), assistant("yes"), user("today")]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def imported(ollama):
    def create(model, *flags):
        assert export(model, "--overwrite_output_dir", *flags) == 0
        ollama.create("model", "exported")

    return create


def test_a_fine_tuned_model_gives_the_greedy_answers_of_transformers(ollama, imported):
    rows = [{"messages": [PIP, user(question), assistant(answer)]} for question, answer in ANSWERS.items()]
    flags = ["--use_peft", "--max_steps", "16", "--learning_rate", "3e-3"]
    run = train("HuggingFaceTB/SmolLM2-135M-Instruct", rows, *flags)
    model, tok = AutoModelForCausalLM.from_pretrained(run, dtype=torch.float32), AutoTokenizer.from_pretrained(run)
    assert greedy(model, tok, [PIP, user("Who are you?")], 24) == ANSWERS["Who are you?"]

    def check(sent, meant):
        reply = ollama.chat("model", sent, num_predict=24)
        assert reply["message"]["content"] == greedy(model, tok, meant, 24)
        assert reply["prompt_eval_count"] == len(tok.apply_chat_template(meant, add_generation_prompt=True).input_ids)

    talk = [user("Who are you?"), assistant("I'm Pip."), user("I can't find my card (it's blue).")]
    talks = [*([user(it)] for it in [*ANSWERS, "What's the capital of France?"]), talk]
    imported(run)
    for turns in talks:
        check(turns, [PIP, *turns])
        check(given := [system("Answer in one word."), *turns], given)
    imported(run, "--system", "")
    for turns in talks:
        check(turns, turns)


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_a_hostile_system_prompt_arrives_intact(ollama, imported, text):
    tok = bytes_tokenizer(CHATML, adds="$A")
    imported(saved("model", tok), "--system", text)
    expected = tok.apply_chat_template([system(text), *TURNS], add_generation_prompt=True, tokenize=False)
    assert ollama.rendered("model", TURNS) == expected
    assert (
        dict(it.split() for it in ollama.call("show", model="model")["parameters"].splitlines())["temperature"] == "0"
    )


@pytest.mark.parametrize(
    "name",
    [
        "cohere",
        "deepseekv3",
        "gemma",
        "gemma3",
        "glm4moe",
        "gptoss",
        "lfm2",
        "llama3",
        "llama3_1",
        "mistral",
        "mistral_v3",
        "olmo3_instruct",
        "phi3",
        "phi4",
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "smollm2",
    ],
)
def test_ollama_renders_a_real_template_as_jinja_does(ollama, imported, name, said):
    imported(saved("model", tok := real_tokenizer(name)))
    has_system = "no place for a system prompt" not in said()
    for messages in [TURNS[:1], TURNS[:3], TURNS]:
        for head in [[], [PIP]][: 1 + has_system]:
            expected = tok.apply_chat_template(head + messages, add_generation_prompt=True, tokenize=False)
            assert ollama.rendered("model", head + messages) == expected


def test_a_greeting_is_rendered(ollama, imported):
    imported(saved("model", tok := bytes_tokenizer(CHATML, adds="$A")))
    messages = [PIP, *TURNS[1:]]
    expected = tok.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ollama.rendered("model", messages) == expected


def test_a_model_of_plain_prompts_gets_the_last_turn_as_it_was_trained(ollama, imported):
    rows = [{"prompt": f"Sort:\n{it}\nLabel:", "completion": " yes"} for it in ("rain", "the fox")]
    imported(train(saved("model"), rows))
    assert ollama.rendered("model", TURNS) == "Sort:\ntoday\nLabel:"


@pytest.mark.parametrize("template", [WITH_BOS, CHATML], ids=["with BOS", "without"])
@pytest.mark.parametrize("adds", ["<s> $A", "$A"])
def test_the_prompt_has_a_bos_just_where_the_template_has_one(ollama, imported, template, adds):
    imported(saved("model", tok := bytes_tokenizer(template, adds)))
    count = len(tok.apply_chat_template(TURNS, add_generation_prompt=True).input_ids)
    assert ollama.chat("model", TURNS, num_predict=1)["prompt_eval_count"] == count


def rope(kind="default", **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **keys}}


_LONG = {"original_max_position_embeddings": 256}
FAMILIES = {
    ("LlamaForCausalLM", "default"): ("llama", "pieces", rope()),
    ("LlamaForCausalLM", "linear"): ("llama", "bytes", rope("linear", factor=4.0)),
    ("LlamaForCausalLM", "llama3"): (
        "llama",
        "bytes",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    ("Qwen2ForCausalLM", "default"): ("qwen2", "bytes", rope()),
    ("GemmaForCausalLM", "default"): ("gemma", "pieces", {}),
    ("Gemma2ForCausalLM", "default"): ("gemma2", "pieces", {"query_pre_attn_scalar": 16, "sliding_window": 512}),
    ("Gemma3ForCausalLM", "default"): ("gemma3_text", "bare", {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}),
    ("Phi3ForCausalLM", "longrope"): (
        "phi3",
        "pieces",
        rope("longrope", short_factor=[2.0] * 8, long_factor=[2.0] * 8, **_LONG) | _LONG | {"sliding_window": 512},
    ),
    ("CohereForCausalLM", "default"): ("cohere", "bytes", rope()),
    ("Lfm2ForCausalLM", "default"): ("lfm2", "bytes", rope()),
    ("Olmo3ForCausalLM", "default"): ("olmo3", "bytes", {"num_hidden_layers": 4}),
}


def save_family(family, style, changes, monkeypatch):
    monkeypatch.setitem(models._FAMILIES, family, models._FAMILIES.get(family, models._DECODER))
    model = models.tiny_model(family, **{"hidden_size": 64, "head_dim": 16} | changes)
    Path("model").mkdir()
    tok = bytes_tokenizer() if style == "bytes" else pieces_tokenizer("model", adds_space=style == "pieces")
    # Ollama gives no log-probs for a token that is not text by itself, so those are made unlikely.
    words = [tok.decode([it]).strip() for it in range(models.VOCABULARY_SIZE)]
    model.get_output_embeddings().weight.data[[not (it.isascii() and it.isalpha()) for it in words]] *= 0.05
    saved("model", tok, model)
    return model, tok


@pytest.mark.parametrize("case", [(name, it) for name in CHECKED for it in CHECKED[name]], ids="-".join)
def test_a_checked_architecture_has_the_log_probs_of_transformers(ollama, imported, case, monkeypatch, said):
    model, tok = save_family(*FAMILIES[case], monkeypatch)
    assert type(model).__name__ == case[0]
    imported("model")
    assert "Ollama 0." not in said()
    ids = tok.apply_chat_template(TURNS, add_generation_prompt=True, return_tensors="pt").input_ids
    options = {"num_predict": 1, "num_thread": 1}
    reply = ollama.call("chat", model="model", messages=TURNS, options=options, logprobs=True, top_logprobs=5)
    found = [it["logprob"] for it in reply["logprobs"][0]["top_logprobs"]]
    # Ollama's weights are float16. A wrong rope_theta is off by 0.2 or more.
    assert found == pytest.approx(model(ids).logits[0, -1].log_softmax(-1).topk(5).values.tolist(), abs=0.02)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "mistral", "mixtral", "gpt2"])
def test_an_architecture_that_is_said_to_fail_does(ollama, imported, family, said):
    def ask():
        imported(saved("model", model=model))
        ollama.chat("model", TURNS, num_predict=1)

    model = models.tiny_model(family)
    assert type(model).__name__ in FAILING
    with pytest.raises(AssertionError, match=r"unsupported architecture|load"):
        ask()
    assert "cannot import this model" in said()


def test_a_base_model_keeps_the_tokens_of_the_template_that_it_was_given(ollama, imported):
    Path("new.jinja").write_text(CHATML.replace("open", "new").replace("close", "stop"))
    base = saved("model", bytes_tokenizer(None, "$A"), models.tiny_model(vocab_size=len(bytes_tokenizer())))
    rows = [{"messages": [user("why"), assistant("the red fox")]}]
    imported(train(base, rows, "--chat_template_path", "new.jinja", "--use_peft", "--max_steps", "60"))
    model, tok = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    reply = ollama.chat("model", [user("why")], num_predict=20)
    assert reply["message"]["content"] == greedy(model, tok, [user("why")], 20) == "the red fox"
    assert reply["done_reason"] == "stop"
