"""What must hold under every chat template that TRL ships. The oracle is `apply_chat_template`, as at inference."""

import re
from itertools import groupby

import pytest

from support.data import marked
from support.real_templates import NAMES, real_tokenizer
from support.text import assistant, user
from truestep import InputError
from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.tokenizer_calls import Batcher
from truestep.data.formats.catalog import Completions, Dialogue
from truestep.data.rows import RowError

# The tokens at which these models' generation stops.
STOPS = (
    *(
        "</s>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|user|>",
        "<|observation|>",
    ),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|END_OF_TURN_TOKEN|>", "</assistant>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|content_model_end_sampling|>"),
)
SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": "What."}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weighs.", "parameters": SCHEMA}}]


def calling(*items, content="", **more):
    function = [{"name": "weigh", "arguments": {"item": item}} for item in items]
    calls = [{"id": f"call0000{n}", "type": "function", "function": it} for n, it in enumerate(function)]
    return assistant(content) | {"tool_calls": calls, **more}


def result(content, number=0):
    return {"role": "tool", "content": content, "tool_call_id": f"call0000{number}", "name": "weigh"}


def thinking(reasoning, answer):
    return assistant(f"<think>\n{reasoning}\n</think>\n\n{answer}")


# A word of the assistant's starts with SAY and its message's place. Nobody else's may be trained.
DIALOGUES = {
    "turns": [user("HEARD"), assistant("SAY1"), user("HEARD again"), assistant("SAY3")],
    "system": [{"role": "system", "content": "HEARD first"}, user("HEARD"), assistant("SAY2")],
    "inline reasoning": [user("HEARD"), thinking("SAY1why", "SAY1"), user("HEARD again"), thinking("SAY3why", "SAY3")],
    "reasoning under keys": [
        *(user("HEARD"), assistant("SAY1") | {"reasoning_content": "SAY1why"}),
        *(user("HEARD again"), assistant("SAY3") | {"thinking": "SAY3why"}),
    ],
    "a call": [user("HEARD"), calling("SAY1egg"), result("HEARD grams"), assistant("SAY3")],
    "a call with reasoning": [
        *(user("HEARD"), calling("SAY1egg", thinking="SAY1why")),
        *(result("HEARD grams"), assistant("SAY3") | {"thinking": "SAY3why"}),
    ],
    "parallel calls": [
        *(user("HEARD"), calling("SAY1egg", "SAY1plum", content="SAY1")),
        *(result("HEARD grams"), result("HEARD more", 1), assistant("SAY4")),
    ],
}


def stretches(sequence, tok):
    """Each trained stretch: the tokens before it, and its text."""
    place = 0
    for is_trained, group in groupby(sequence.trained.tolist()):
        size = len(list(group))
        if is_trained:
            yield sequence.ids[:place].tolist(), tok.decode(sequence.ids[place : place + size])
        place += size


def at_inference(name, tok, messages, arguments, is_prompt=True):
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]
    try:
        return tok.apply_chat_template(messages, add_generation_prompt=is_prompt, return_dict=False, **arguments)
    except TypeError:  # it takes arguments as text alone
        calls = [call["function"] for it in messages for call in it.get("tool_calls", ())]
        saved = [function["arguments"] for function in calls]
        for function in calls:
            function["arguments"] = str(function["arguments"]).replace("'", '"')
        try:
            return tok.apply_chat_template(messages, add_generation_prompt=is_prompt, return_dict=False, **arguments)
        finally:
            for function, arguments in zip(calls, saved, strict=True):
                function["arguments"] = arguments


def loses_a_part(name, tok, messages, arguments):
    try:
        text = tok.decode(at_inference(name, tok, messages[:2], arguments, False))
        at_inference(name, tok, messages, arguments, False)
    except Exception:
        return True
    return not all(word in text for word in re.findall(r"SAY1(?:egg|plum)", str(messages)))


# TRL's own variants for training differ little from the models' templates, so `make test-slow` has those.
@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * ("_training" in it)) for it in NAMES])
def test_every_template_keeps_the_invariants(name):
    tok = real_tokenizer(name)
    encoder, batcher = Encoder(tok), Batcher(tok)
    for label, messages in DIALOGUES.items():
        arguments = {"tools": TOOLS} if "call" in label else {}
        first = [it["role"] for it in messages].index("assistant")
        pair = Completions(messages[:first], (messages[first:], [assistant(f"SAY{first}not")]), arguments)
        for content in (Dialogue(messages, arguments), pair):
            try:
                [sequences] = batcher.carry_out([encoder.plan(content)])
            except RowError:
                assert loses_a_part(name, tok, messages, arguments), label
                continue
            told = " ".join(encoder.remarks)
            switches = dict.fromkeys(re.findall(r"it is given (\w+)=True", told), True)
            assert content is not pair or len(sequences) == 2

            trained = [it for sequence in sequences for it in stretches(sequence, tok)]
            for before, text in trained:
                index = int(re.search(r"SAY(\d)", text)[1])
                if index == first or "unlike at inference" not in told:
                    assert before == at_inference(name, tok, messages[:index], arguments | switches), label
                assert text.rstrip().endswith(STOPS), label
                assert "HEARD" not in text, label
                assert text.count("</think>") <= 1, label
                prompt = tok.decode(before)
                assert not prompt.rstrip().endswith("<think>") or ("</think>" in text and "<think>" not in text), label
            # This one gives no header after a tool's result, and writes one in front of the answer.
            assert "found in a sample" not in told or (name.startswith("diffusion_gemma") and "call" in label)

            words = re.findall(r"SAY\d(?:why|egg|plum|not)?", " ".join(text for _, text in trained))
            assert len(words) == len(set(words)), label
            for word in set(re.findall(r"SAY\w+", str(messages))) - set(words):
                assert ("the reasoning" if word.endswith("why") else "does not render the content") in told, label
                assert "inline" not in label


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("glm4moe", [user("Hi"), assistant("Hello.")], "<|assistant|>⟦\n<think></think>\nHello.<|user|>⟧"),
        ("glm4moe", [user("Hi"), calling("egg")], "</tool_call><|observation|>⟧"),
        (
            "gptoss",
            [
                user("Weigh it"),
                calling("egg", thinking="Ask."),
                result("60 g"),
                assistant("Sixty.") | {"thinking": "Say."},
            ],
            "assistant⟦<|channel|>analysis<|message|>Say.<|end|><|start|>assistant<|channel|>final<|message|>Sixty.<|return|>⟧",
        ),
        (
            "deepseek_r1_distill",
            [user("2+2?"), thinking("Add them.", "Four.")],
            "<think>\n⟦Add them.\n</think>\n\nFour.<\uff5cend\u2581of\u2581sentence\uff5c>⟧",
        ),
        ("llama3_1_v2", [user("Hi"), assistant("Hello.")], "\n\n⟦Hello.<|eot_id|>⟧"),
        ("qwen3_5_think", [user("Hi"), assistant("Hello.")], "<think>\n⟦\n</think>\n\nHello.<|im_end|>⟧\n"),
        (
            "qwen3_8",
            [user("2+2?"), thinking("Add.", "Four.")],
            "assistant\n<think>\n⟦Add.\n</think>\n\nFour.<|im_end|>⟧\n",
        ),
        ("qwen3", [user("2+2?"), assistant("Four.") | {"thinking": "Add."}], "\nAdd.\n</think>\n\nFour.<|im_end|>⟧\n"),
        ("glm4_7", [user("Hi"), calling("egg", content="Wait.")], "</tool_call><|observation|>⟧"),
        ("olmo3_instruct", [user("Hi"), assistant("Wait."), assistant("Hello.")], "assistant\n⟦Hello.</s>⟧"),
        (
            "idefics3",
            [user("Hi"), assistant("Hello.")],
            "Hi<end_of_utterance>\nAssistant:⟦ Hello.<end_of_utterance>⟧\n",
        ),
    ],
)
def test_a_turn_is_what_the_model_should_write(name, messages, expected, said):
    assert marked({"messages": messages}, real_tokenizer(name))[0].endswith(expected)
    assert "In 1 row" not in said()


@pytest.mark.parametrize("settings", [{"assistant_only_loss": False}, {"completion_only_loss": False}])
@pytest.mark.parametrize(("name", "ending"), [("glm4moe", "Four.<|user|>⟧"), ("llama3_1_v2", "Four.<|eot_id|>⟧")])
def test_a_whole_dialogue_ends_where_generation_stops(name, ending, settings):
    row = {"prompt": [user("2+2?")], "completion": [assistant("Four.")]}
    assert marked(row, real_tokenizer(name), **settings)[0].endswith(ending)


def test_a_whole_dialogue_reports_the_reasoning_that_it_loses(said):
    marked({"messages": DIALOGUES["inline reasoning"]}, real_tokenizer("qwen3"), assistant_only_loss=False)
    assert "drops the reasoning or the text of earlier answers" in said()


def test_parallel_calls_are_refused_by_a_template_of_one_call_and_its_advice_works():
    tok = real_tokenizer("gptoss")
    with pytest.raises(InputError, match=r"renders one call a turn, but message 2 has 2. Give each call a turn"):
        marked({"messages": [user("Weigh both"), calling("egg", "plum")]}, tok)
    [text] = marked({"messages": [user("Weigh both"), calling("egg"), result("60 g"), calling("plum")]}, tok)
    assert re.findall(r'⟦[^⟧]*"item": "(\w+)"', text) == ["egg", "plum"]


def test_think_tags_are_text_to_a_model_that_reasons_otherwise(said):
    [text] = marked({"messages": [user("2+2?"), thinking("Add.", "Four.")]}, real_tokenizer("gptoss"))
    assert "final<|message|><think>" in text
    assert "<think> tags are trained as text" in said()


def test_a_greeting_that_the_template_refuses_can_be_made_context():
    tok, rest = real_tokenizer("qwen3_5_think"), [user("2+2?"), assistant("Four.")]
    with pytest.raises(InputError, match="with a 'weight' of 0, that turn is only context"):
        marked({"messages": [assistant("Hello."), *rest]}, tok)
    assert marked({"messages": [assistant("Hello.") | {"weight": 0}, *rest]}, tok)[0].count("⟦") == 1


def test_a_pair_scores_only_the_assistants_turns():
    chosen = [calling("egg"), result("60 g"), assistant("Sixty grams.")]
    row = {"prompt": [user("Weigh it")], "chosen": chosen, "rejected": [assistant("No idea.")]}
    call = '<tool_call>\n{"name": "weigh", "arguments": {"item": "egg"}}\n</tool_call><|im_end|>'
    sides = [re.findall("⟦(.*?)⟧", it, re.DOTALL) for it in marked(row, real_tokenizer("qwen2_5"))]
    assert sides == [[call, "Sixty grams.<|im_end|>\n"], ["No idea.<|im_end|>\n"]]


def test_reasoning_turns_on_a_template_that_has_it_off_unless_the_row_says_otherwise(said):
    tok, row = real_tokenizer("qwen3_5_nothink"), {"messages": [user("2+2?"), thinking("Add.", "Four.")]}
    assert marked(row, tok)[0].endswith("<think>\n⟦Add.\n</think>\n\nFour.<|im_end|>⟧\n")
    assert "it is given enable_thinking=True" in said()
    [text] = marked(row | {"chat_template_kwargs": {"enable_thinking": False}}, tok)
    assert text.endswith("<think>\n\n</think>\n\n⟦Four.<|im_end|>⟧\n")
    assert "the reasoning is not trained" in said()
