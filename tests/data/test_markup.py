"""Text that holds a template's markup already, and templates that break what training needs."""

import re

import pytest

from support.data import marked
from support.real_templates import real_tokenizer
from support.templates import WITH_TOOLS
from support.text import CHATML, assistant, tokenizer, user


def smollm2():
    """Its BOS is the token that opens every turn."""
    tok = real_tokenizer("smollm2")
    tok.bos_token, tok.eos_token = "<|im_start|>", "<|im_end|>"
    return tok


def test_a_question_in_the_models_markup_is_wrapped_once(said):
    question = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    assert marked({"question": question, "answer": "Rain."}, smollm2()) == [f"{question}⟦Rain.<|im_end|>⟧"]
    assert "In 1 row" not in said()


R1_PROMPT = "<\uff5cUser\uff5c>Why?<\uff5cAssistant\uff5c><think>\n"
R1_STOP = "<\uff5cend\u2581of\u2581sentence\uff5c>"
CHATML_PROMPT = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("qwen2", {"q": CHATML_PROMPT, "a": "<|im_start|>assistant\nRain."}, CHATML_PROMPT + "⟦Rain.<|im_end|>⟧"),
        ("qwen2", {"q": "<|im_start|>user\nWhy?", "a": "Rain."}, CHATML_PROMPT + "⟦Rain.<|im_end|>⟧"),
        ("qwen3", {"q": CHATML_PROMPT, "a": "Rain."}, CHATML_PROMPT + "⟦Rain.<|im_end|>⟧"),
        ("qwen2", {"q": CHATML_PROMPT + "So:", "a": " rain."}, CHATML_PROMPT + "So:⟦ rain.<|im_end|>⟧"),
        (
            "qwen2",
            {"q": CHATML_PROMPT, "reasoning": "The clouds are dark.", "a": "Rain."},
            CHATML_PROMPT + "⟦<think>\nThe clouds are dark.\n</think>\n\nRain.<|im_end|>⟧",
        ),
        ("deepseek_r1_distill", {"q": R1_PROMPT, "a": "Rain."}, f"{R1_PROMPT}⟦</think>\n\nRain.{R1_STOP}⟧"),
        (
            "deepseek_r1_distill",
            {"q": R1_PROMPT, "a": "<think>\nDark.</think>Rain."},
            f"{R1_PROMPT}⟦Dark.</think>Rain.{R1_STOP}⟧",
        ),
        (
            "gptoss",
            {"q": "<|start|>user<|message|>Why?<|end|>", "a": "Rain."},
            "<|start|>user<|message|>Why?<|end|><|start|>assistant⟦<|channel|>final<|message|>Rain.<|return|>⟧",
        ),
        (
            "phi3",
            {"q": "<|user|>\nWhy?<|end|>\n", "a": "Rain."},
            "<|user|>\nWhy?<|end|>\n<|assistant|>\n⟦Rain.<|end|>⟧",
        ),
    ],
)
def test_a_question_in_the_models_markup_gets_only_what_it_lacks(name, row, expected):
    assert marked(row, real_tokenizer(name)) == [expected]


@pytest.mark.parametrize(
    "name", ["smollm2", "gemma", "llama3_1", "mistral", "phi4", "deepseekv3_v3", "cohere2", "gptoss"]
)
@pytest.mark.parametrize("has_system", [False, True])
def test_a_text_from_the_models_template_is_trained_as_it_is(name, has_system, said):
    tok = smollm2() if name == "smollm2" else real_tokenizer(name)
    system = [{"role": "system", "content": "Be brief."}] if has_system and name != "gemma" else []
    text = tok.apply_chat_template([*system, user("Why?"), assistant("Rain.")], tokenize=False)
    assert marked({"text": text}, tok, max_length=None)[0].replace("⟦", "").replace("⟧", "") == text
    assert "In 1 row" not in said()


@pytest.mark.parametrize("ending", ["<|close|>", "<|close|>\n", " </s>", "<|close|>\n</s>"])
def test_an_answer_is_closed_once(ending, said):
    assert marked({"q": "why", "a": "no" + ending})[0].replace(" ", "").endswith("\n⟦no<|close|>⟧\n")
    assert "In 1 row" not in said()


def test_a_text_that_ends_with_its_eos_and_a_line_break_gets_no_other():
    assert marked({"text": "the fox</s>\n"}, tokenizer(None)) == ["the⟦ fox</s>\n⟧"]


@pytest.mark.parametrize(
    ("row", "marker"),
    [
        ({"q": "<s>[INST] why [/INST]", "a": "no"}, "[INST]"),
        ({"q": "[INST] why [/INST] ", "a": "no"}, "[/INST]"),
        ({"q": "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n", "a": "no"}, "<|im_start|>"),
        ({"q": "Be brief.<|im_end|>\n<|im_start|>assistant\n", "a": "no"}, "<|im_start|>"),
        ({"q": "[INST] why [/INST] no </s><s>[INST] today", "a": "no"}, "[INST]"),
        ({"q": "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nwhy", "a": "no"}, "<<SYS>>"),
        ({"q": "<start_of_turn>user\nwhy", "a": "no"}, "<start_of_turn>"),
        ({"q": "### Instruction:\nwhy\n\n### Response:\n", "a": "no"}, "### Response:"),
        ({"q": "\n\nHuman: why\n\nAssistant:", "a": "no"}, "Assistant:"),
        ({"q": "why", "a": "no <|eot_id|>"}, "<|eot_id|>"),
        ({"q": "why", "chosen": "yes", "rejected": "no<end_of_turn>\n"}, "<end_of_turn>"),
        ({"messages": [user("<|open|>user\nwhy<|close|>"), assistant("no")]}, "<|open|>"),
        ({"messages": [user("why"), assistant("<|open|>assistant\nno")]}, "<|open|>"),
        ({"text": "<|start_header_id|>user<|end_header_id|>\n\nwhy<|eot_id|>"}, "<|eot_id|>"),
        ({"prompt": "why ", "completion": "no<|im_end|>"}, "<|im_end|>"),
    ],
)
def test_markup_that_is_wrapped_or_closed_again_is_named(row, marker, said):
    marked(row)
    assert "chat markup" in said()
    assert repr(marker) in said()


@pytest.mark.parametrize(
    "question",
    [
        "What does [INST] mean?",
        "[INST] and [/INST] do what?",
        "Explain [INST]",
        "<|open|> is which token?",
        "Is <|im_start|> a token?",
        "a <b>c</b>",
    ],
)
def test_a_mention_of_markup_is_only_text(question, said):
    assert f"user\n{question}<|close|>" in marked({"q": question, "a": "no"})[0]
    assert "markup" not in said()


NEVER_STOPS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def test_a_template_that_never_stops_an_answer_gets_the_eos():
    tok = tokenizer(NEVER_STOPS)
    assert marked({"q": "why", "a": "no"}, tok) == ["user: why\nassistant:⟦ no\n</s>⟧"]
    pair = {"q": "why", "chosen": [assistant("no"), user("today"), assistant("yes")], "rejected": "rain"}
    assert re.findall("⟦(.*?)⟧", marked(pair, tok)[0], re.DOTALL) == [" no\n</s>", " yes\n</s>"]


def test_a_template_that_always_prompts_and_leaves_the_stop_to_the_next_turn():
    tok = tokenizer("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>")
    tok.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    assert marked({"q": "why", "a": "no"}, tok) == ["<|user|>why<|assistant|>⟦no<|user|>⟧"]


@pytest.mark.parametrize(
    ("answer", "trained"),
    [
        ("no", "</thought>no"),
        ("<thought>rain</thought>no", "rain</thought>no"),
        ("<think>rain</think>no", "rain</thought>no"),
        ("<think>rain", "rain"),
    ],
)
def test_a_template_may_have_other_tags_for_reasoning(answer, trained):
    template = (
        CHATML.replace("m.content", "m.content.split('</thought>')[-1]") + "{{ '<thought>' if add_generation_prompt }}"
    )
    assert marked({"q": "why", "a": answer}, tokenizer(template))[0].endswith(f"\n<thought>⟦{trained}<|close|>⟧\n")


def test_a_system_prompt_may_turn_reasoning_off(said):
    empty = "{{ '<think></think>' if messages[0].content == 'quiet' }}"
    template = CHATML.replace(
        "{{ m.content }}", f"{{% if m.role == 'assistant' %}}{empty}{{% endif %}}{{{{ m.content }}}}"
    )
    tok = tokenizer(template + f"{{% if add_generation_prompt %}}{empty}{{% endif %}}")
    [text] = marked({"system": "quiet", "q": "why", "a": "<think>rain</think>no"}, tok)
    assert text.endswith("<think></think>⟦no<|close|>⟧\n")
    assert "the reasoning is not trained" in said()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("<|close|>", "[end]"), "generation stops ('[end]' should be one)"),
        (
            CHATML.replace("{{ m.content }}", "{{ m.content }}{{ ' re ' + messages[0].content if not loop.first }}"),
            "the text of a 'user' turn is trained",
        ),
        (
            CHATML.replace("{{ m.content }}", "{{ '<|open|>assistant\n' if not loop.first }}{{ m.content }}"),
            "the header '<|open|>assistant' is trained",
        ),
        (CHATML.replace("m.content", "m.content[:8]"), "does not render the content of an 'assistant' turn"),
    ],
)
def test_a_template_that_breaks_an_invariant_is_reported(template, message, said):
    marked({"q": "why", "a": "the red fox runs"}, tokenizer(template))
    assert message in said()


def test_a_tokenizer_that_joins_the_prompt_to_the_answer_is_reported(said):
    tok = tokenizer()
    tok.add_tokens(["assistant\nno"])
    marked({"q": "why", "a": "no"}, tok)
    assert "the tokens before an answer are not those of the prompt at inference" in said()


def test_a_template_that_leaves_out_arguments_is_reported(said):
    call = {"name": "weigh", "arguments": {"item": "egg"}}
    row = {"messages": [user("why"), {"role": "assistant", "tool_calls": [call]}]}
    marked(row, tokenizer(WITH_TOOLS))
    assert "In 1 row" not in said()
    marked(row, tokenizer(WITH_TOOLS.replace("{{ c.function.arguments | tojson }}", "")))
    assert "does not render all of a call's arguments" in said()
