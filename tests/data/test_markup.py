"""Text that holds a template's markup already, and templates that break what training needs."""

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
        "Is <|im_start|> a token?",
        "a <b>c</b>",
    ],
)
def test_a_mention_of_markup_is_only_text(question, said):
    assert f"user\n{question}<|close|>" in marked({"q": question, "a": "no"})[0]
    assert "markup" not in said()


def test_a_template_that_never_stops_an_answer_gets_the_eos():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert marked({"q": "why", "a": "no"}, tokenizer(template)) == ["user: why\nassistant:⟦ no\n</s>⟧"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("<|close|>", "[end]"), "not with a special token at which generation stops"),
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
