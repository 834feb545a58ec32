"""Each tool's shape of row gives the tokens of the plain messages that it stands for. The rows are model-written."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import datasets
import pytest

from support.data import bracketed, examples_of, prepared
from support.templates import WITH_TOOLS
from support.text import assistant, tokenizer, user
from truestep import InputError
from truestep.data.formats.catalog import SHAPES, sft_formats
from truestep.data.formats.columns import Recogniser, holds_pairs
from truestep.data.formats.content import Text
from truestep.data.holdout import hold_out
from truestep.data.reading.tables import read_table

SYSTEM = {"role": "system", "content": "rain"}
WHY, YES, NO = user("why"), assistant("yes"), assistant("no")
CHAT = {"messages": [WHY, YES]}
LONGER = {"messages": [SYSTEM, WHY, YES, user("today"), NO]}
PAIR = {"prompt": [WHY], "chosen": [YES], "rejected": [NO]}
ROUNDS = {"chosen": [WHY, YES, user("today"), YES], "rejected": [WHY, NO, user("today"), NO]}
THINKS = {"messages": [WHY, assistant("<think>\nthe fox\n</think>\n\nyes")]}

SCHEMA = {"type": "object"}
LOOK = {"name": "look", "parameters": SCHEMA}
CALLS = [{"name": "look", "arguments": {"at": it}} for it in ("fox", "hill")]
RESULTS = [{"seen": "red"}, {"seen": "quiet"}]
TOOL_USE = {
    "messages": [
        WHY,
        assistant("today") | {"tool_calls": [{"type": "function", "function": it} for it in CALLS]},
        *({"role": "tool", "content": json.dumps(it)} for it in RESULTS),
        YES,
    ],
    "tools": [{"type": "function", "function": LOOK}],
}


def blocks(role, *parts):
    return {"role": role, "content": [{"text": it} if isinstance(it, str) else it for it in parts]}


def gemini(role, *parts):
    return {"role": role, "parts": blocks(role, *parts)["content"]}


def valued(role, weight, **parts):
    content = [{"type": kind, "value": value} for kind, value in parts.items()]
    return {"role": role, "content": content, "loss_weight": weight}


def trained(source, method="sft", **settings):
    tok = tokenizer(WITH_TOOLS)
    examples = examples_of(prepared(source, tok, method, **settings))
    return [bracketed(sequence, tok) for example in examples for sequence in example.sequences]


SAME = {
    "Bedrock": (
        {
            "system": [{"text": "rain"}],
            "messages": [blocks(it["role"], it["content"]) for it in LONGER["messages"][1:]],
        },
        LONGER,
    ),
    "Bedrock's tools": (
        {
            "toolConfig": {"tools": [{"toolSpec": {"name": "look", "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                blocks("user", "why"),
                blocks(
                    "assistant", "today", *({"toolUse": {"name": "look", "input": it["arguments"]}} for it in CALLS)
                ),
                blocks("user", *({"toolResult": {"toolUseId": "1", "content": [{"json": it}]}} for it in RESULTS)),
                blocks("assistant", "yes"),
            ],
        },
        TOOL_USE,
    ),
    "Anthropic's tools": (
        {
            "tools": [{"name": "look", "input_schema": SCHEMA}],
            "messages": [
                WHY,
                blocks(
                    "assistant",
                    {"type": "text", "text": "today"},
                    *({"type": "tool_use", "id": "1", "name": "look", "input": it["arguments"]} for it in CALLS),
                ),
                blocks("user", *({"type": "tool_result", "content": json.dumps(it)} for it in RESULTS)),
                YES,
            ],
        },
        TOOL_USE,
    ),
    "Gemini": (
        {
            "systemInstruction": gemini("system", "rain"),
            "contents": [
                {"parts": [{"text": "why"}]},
                gemini("model", "yes"),
                gemini("user", "today"),
                gemini("model", "no"),
            ],
        },
        LONGER,
    ),
    "Gemini's tools": (
        {
            "tools": [{"functionDeclarations": [LOOK]}],
            "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
            "contents": [
                gemini("user", "why"),
                gemini(
                    "model", "today", *({"functionCall": {"name": "look", "args": it["arguments"]}} for it in CALLS)
                ),
                gemini("user", *({"functionResponse": {"name": "look", "response": it}} for it in RESULTS)),
                gemini("model", "yes"),
            ],
        },
        TOOL_USE,
    ),
    "systemInstruction beside messages": (
        {"systemInstruction": {"parts": [{"text": "rain"}]}, "messages": LONGER["messages"][1:]},
        LONGER,
    ),
    "turns with a text or a message": (
        {"messages": [{"role": "User", "text": "why"}, {"role": "Chatbot", "message": "yes"}]},
        CHAT,
    ),
    "Gemini's texts": ({"text_input": "why", "output": "yes"}, CHAT),
    "Vertex's texts": ({"input_text": "why", "output_text": "yes"}, CHAT),
    "Vertex's authors": (
        {
            "context": "rain",
            "messages": [{"author": it["role"], "content": it["content"]} for it in LONGER["messages"][1:]],
        },
        LONGER,
    ),
    "LLaMA-Factory": ({"messages": [valued("user", 0.0, text="why"), valued("assistant", 1.0, text="yes")]}, CHAT),
    "LLaMA-Factory's tools": (
        {
            "tools": json.dumps([LOOK]),
            "messages": [
                WHY,
                blocks("assistant", "today", *({"type": "tool_call", "value": json.dumps(it)} for it in CALLS)),
                *(valued("tool", 0, text=json.dumps(it)) for it in RESULTS),
                YES,
            ],
        },
        TOOL_USE,
    ),
    "ms-swift's tools": (
        {
            "tools": json.dumps(TOOL_USE["tools"]),
            "messages": [
                *(WHY, assistant("today")),
                *({"role": "tool_call", "content": json.dumps(it)} for it in CALLS),
                *({"role": "tool_response", "content": json.dumps(it)} for it in RESULTS),
                YES,
            ],
        },
        TOOL_USE,
    ),
    "ms-swift's history": ({"system": "rain", "query": "today", "response": "no", "history": [["why", "yes"]]}, LONGER),
    "Firefly": (
        {
            "system": "rain",
            "conversation": [{"human": "why", "assistant": "yes"}, {"human": "today", "assistant": "no"}],
        },
        LONGER,
    ),
    "XTuner": (
        {"conversation": [{"system": "rain", "input": "why", "output": "yes"}, {"input": "today", "output": "no"}]},
        LONGER,
    ),
    "XTuner's text": ({"conversation": [{"system": "", "input": "", "output": "the fox"}]}, {"text": "the fox"}),
    "exchanges beside their text": ({"conversation": [{"q": "why", "a": "yes"}], "text": "no"}, {"text": "no"}),
    "axolotl": (
        {
            "segments": [
                {"label": False, "text": "why"},
                {"label": True, "text": " yes"},
                {"label": True, "text": " no"},
            ]
        },
        {"prompt": "why", "completion": " yes no"},
    ),
    "a reasoning column": ({"Question": "why", "Complex_CoT": "the fox", "Response": "yes"}, THINKS),
    "reasoning in tags": (CHAT | {"thinking": "<think>\nthe fox\n</think>"}, THINKS),
    "reasoning that the answer has": (THINKS | {"reasoning": "the fox"}, THINKS),
    "reasoning as a switch": ({"q": "why", "a": "yes", "reasoning": "on"}, CHAT),
    "reasoning before plain text": (
        {"prompt": "why", "rationale": "the fox", "completion": "yes"},
        {"prompt": "why", "completion": THINKS["messages"][1]["content"]},
    ),
    "reasoning that is amid the answer": (
        {"q": "why", "a": "<why>\nthe\nfox\n</why> yes", "reasoning": "the fox"},
        {"q": "why", "a": "<why>\nthe\nfox\n</why> yes"},
    ),
    "a thought that its turn repeats": (
        {"messages": [WHY, assistant("the fox\nyes") | {"thought": "the fox"}]},
        {"messages": [WHY, assistant("the fox\nyes")]},
    ),
    "a turn's thought": ({"messages": [WHY, YES | {"thought": "the fox"}]}, THINKS),
    **{
        f"{tool}'s reasoning": ({"messages": [WHY, blocks("assistant", part, "yes")]}, THINKS)
        for tool, part in {
            "Bedrock": {"reasoningContent": {"reasoningText": {"text": "the fox"}}},
            "Anthropic": {"type": "thinking", "thinking": "the fox", "signature": "x"},
            "Gemini": {"text": "the fox", "thought": True},
            "LLaMA-Factory": {"type": "reasoning", "value": "the fox"},
        }.items()
    },
    "rejected_response": (CHAT | {"rejected_response": "no"}, PAIR),
    "rejected_response in a list": (CHAT | {"rejected_response": ["no"]}, PAIR),
    "rejected_response as turns": (
        TOOL_USE | {"rejected_response": [NO]},
        PAIR | {"chosen": TOOL_USE["messages"][1:], "tools": TOOL_USE["tools"]},
    ),
    "rejected_response beside a response": ({"query": "why", "response": "yes", "rejected_response": "no"}, PAIR),
    "rejected_messages": (CHAT | {"rejected_messages": [WHY, NO]}, PAIR),
    "chosen_messages": ({"chosen_messages": [WHY, YES], "rejected_messages": [WHY, NO]}, PAIR),
    "prompt_messages": ({f"{name}_messages": turns for name, turns in PAIR.items()}, PAIR),
    "Bedrock's candidates": (
        {
            "messages": [
                blocks("user", "why"),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "no"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "yes"}], "preferenceLabel": "preferred"},
                    ],
                },
            ]
        },
        PAIR,
    ),
    "Gemini's completions": (
        {
            "system_instruction": {"parts": [{"text": "rain"}]},
            "contents": [gemini("user", "why")],
            "completions": [
                {"score": score, "completion": gemini("model", it)} for score, it in enumerate(["no", "yes"])
            ],
        },
        PAIR | {"prompt": [SYSTEM, WHY]},
    ),
    **{
        f"the winner {winner}": (
            {"prompt": "why", "response_a": "no", "response_b": "yes", "model_a": "b-7", "model_b": "a-1"}
            | {"winner": winner},
            PAIR,
        )
        for winner in ("model_b", "B", "response_b", "a-1", "A-1", "rightvote", "B is better", "Yes")
    },
    "a winner by its text": (
        {"prompt": "why", "response_a": "no", "response_b": "a hill", "preferred": "a hill"},
        PAIR | {"chosen": [assistant("a hill")]},
    ),
    "a winner by number": ({"instruction": "why", "output_1": "yes", "output_2": "no", "preference": 1}, PAIR),
    "a winner by index": ({"prompt": "why", "response_0": "no", "response_1": "yes", "better_response_id": 1}, PAIR),
    "two conversations": (
        {"conversation_a": ROUNDS["rejected"], "conversation_b": ROUNDS["chosen"], "winner": "model_b"},
        ROUNDS,
    ),
    "rounds in lists": (
        {"prompt": '["why", "today"]', "response_a": '["no", "no"]', "response_b": '["yes", "yes"]'}
        | {"winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"},
        ROUNDS,
    ),
    "SHP": ({"history": "why", "human_ref_A": "no", "human_ref_B": "yes", "labels": 0}, PAIR),
}


@pytest.mark.parametrize("name", SAME)
def test_a_shape_gives_the_tokens_of_its_messages(name):
    row, plain = SAME[name]
    method = "dpo" if "chosen" in plain else "sft"
    Path("rows.jsonl").write_text(json.dumps(row))
    assert trained("rows.jsonl", method) == trained([plain], method)
    assert holds_pairs(read_table("rows.jsonl", "rows"), {}) == (method == "dpo")


@pytest.mark.parametrize("name", ["Bedrock's tools", "Gemini's tools", "Bedrock's candidates", "XTuner"])
def test_the_nulls_that_arrow_fills_in_change_nothing(name):
    row, plain = SAME[name]
    method = "dpo" if "chosen" in plain else "sft"
    assert trained(datasets.Dataset.from_list([row]), method) == trained([plain], method)


def test_the_manual_lists_every_shape_in_order():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^\| \*\*(.+?)\*\*", manual) == list(SHAPES)


def test_ties_are_left_out_and_counted(said):
    votes = ["model_a", "tie", "tie (bothbad)", "both_bad", None, "N/A"]
    data = [{"prompt": "why", "response_a": "yes", "response_b": "no", "winner": it} for it in votes]
    assert trained(data, "dpo") == trained([PAIR], "dpo")
    assert "Dropped 3 rows in which the two answers tie" in said()
    assert prepared(data, method="dpo").summary["dropped_rows"] == 5


@pytest.mark.parametrize(("sides", "winner"), [("ab", 1), ("12", 0), ("ab", "a or b"), ("ab", "A is worse")])
def test_a_vote_that_could_mean_either_side_is_refused(sides, winner):
    with pytest.raises(InputError, match="field 'winner' must be"):
        trained([{"prompt": "why", "winner": winner} | {f"response_{it}": it for it in sides}], "dpo")


def test_sft_on_pairs_trains_no_rejected_answer_and_says_so(said):
    assert trained([CHAT | {"rejected_response": "no"}]) == trained([CHAT])
    assert "'rejected_response' is not trained. The rows look like pairs" in said()


def random_tree(seed):
    """Rows of a flat export, in no order. Each message's text is its id."""
    rng, nodes = random.Random(seed), []
    for number in range(25):
        parent = rng.choice([None, *nodes])
        role = "assistant" if parent and parent["role"] == "prompter" else "prompter"
        nodes.append({"message_id": f"m{number}", "parent_id": parent and parent["message_id"], "role": role})
    return rng.sample([node | {"text": node["message_id"]} for node in nodes], len(nodes))


def with_replies(node, nodes):
    return node | {"replies": [with_replies(it, nodes) for it in nodes if it["parent_id"] == node["message_id"]]}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["flat", "nested", "under prompt"])
def test_each_answer_of_a_tree_is_trained_once_after_its_ancestors(layout, seed):
    data = nodes = random_tree(seed)
    if layout != "flat":
        data = [with_replies(it, nodes) for it in nodes if not it["parent_id"]]
    texts = trained([{"prompt": it} for it in data] if layout == "under prompt" else data)
    answers = Counter(it for text in texts for it in re.findall(r"⟦(\w+)<", text))
    assert answers == Counter(it["text"] for it in nodes if it["role"] == "assistant")
    parents = {it["message_id"]: it["parent_id"] for it in nodes}
    for path in (re.findall(r"m\d+", text) for text in texts):
        assert [parents[it] for it in path] == [None, *path[:-1]]


def test_a_tree_can_be_held_out_from():
    sides = hold_out(read_table(random_tree(0), "rows"), 0.3, seed=0)
    assert sorted(trained(sides[0]) + trained(sides[1])) == sorted(trained(random_tree(0)))


def test_a_trees_flags_are_those_of_its_turns(said):
    Path("rows.csv").write_text(
        "id,parent_id,role,text,deleted,rank\n1,,prompter,why,False,\n2,1.0,assistant,yes,False,0\n"
        "3,1.0,assistant,no,True,1\n"
    )
    assert trained("rows.csv") == trained([CHAT])
    assert "an answer is not trained, as its 'deleted' says" in said()
    assert "a turn's 'rank' may say whether" in said()


def test_the_messages_of_a_conversation_follow_each_other():
    data = [{"conversation_id": number} | turn for turn in CHAT["messages"] for number in (1, 2)]
    assert trained(data) == trained([CHAT, CHAT])


@pytest.mark.parametrize(
    ("parents", "message"), [([None, 0, 7], "row 3 .*the parent '7' is missing"), ([None, 2, 1], "its own replies")]
)
def test_a_broken_tree_is_named(parents, message):
    rows = zip(parents, [{"role": it} for it in ("user", "assistant", "user")], strict=True)
    data = [{"id": number, "parent_id": it, "text": "why"} | turn for number, (it, turn) in enumerate(rows)]
    with pytest.raises(InputError, match=message):
        trained(data)


def test_posts_with_parents_but_no_speakers_stay_text():
    assert trained([{"id": 2, "parent_id": 1, "role": "admin", "text": "why"}]) == trained([{"text": "why"}])


def contents(data):
    return [it.content for it in Recogniser(sft_formats(), {}).rows(read_table(data, "rows"))]


def test_segments_may_be_trained_in_any_order():
    pieces = [{"label": label, "text": text} for label, text in [(True, "why "), (False, "the "), (True, "fox")]]
    assert contents([{"segments": pieces}]) == [Text("why the fox", ((0, 4), (8, 11)))]


def log(order, **columns):
    """A chat log with the turns of `LONGER` in this order. Each column has a value for each turn."""
    turns = LONGER["messages"][1:]
    return [{"chat_id": 7, "system": "rain"} | turns[at] | {k: it[at] for k, it in columns.items()} for at in order]


@pytest.mark.parametrize(
    ("order", "columns"),
    [
        ([3, 2, 1, 0], {"turn": ["8", "9", "10", "11"], "session_id": [1, 2, 3, 4]}),
        ([3, 2, 1, 0], {"Turn": [1, 1, 2, 2]}),
        ([2, 3, 0, 1], {"turn": [1, 1, 2, 2]}),
        ([1, 3, 0, 2], {"created_at": [f"2024-01-0{day}T10:00:00Z" for day in "1234"]}),
        ([0, 1, 2, 3], {"date": ["Monday"] * 4}),
    ],
)
def test_a_log_is_put_in_order_and_keeps_its_system_prompt(said, order, columns):
    assert trained(log(order, **columns)) == trained([LONGER])
    assert "order" not in said()


def test_a_log_whose_order_is_in_doubt_is_warned_of(said):
    trained(log([3, 2, 1, 0], date=["1/4", "2/4", "3/4", "4/4"]))
    assert "may be out of order" in said()
    assert trained(log([0, 1, 2, 3], time=[0, 1.5, 0, 0.7])) == trained([LONGER])
    assert "taken in the order of its rows" in said()


def test_a_logs_tool_results_keep_their_calls():
    turns = [*TOOL_USE["messages"][:2], {"role": "tool", "content": "red", "tool_call_id": "1", "name": "look"}, YES]
    assert contents([{"conversation_id": 1} | it for it in turns]) == contents([{"messages": turns}])


@pytest.mark.parametrize("roles", ["customer agent system", "customer bot agent", "user user", "user bot agent"])
def test_rows_that_are_not_dialogues_are_read_alone(said, roles):
    data = [{"thread_id": 7, "role": role} for role in roles.split()]
    assert trained([it | {"message": "no", "q": "why", "a": "yes"} for it in data]) == trained([CHAT] * len(data))
    assert "names speakers" not in said()
    assert trained([it | {"text": "why"} for it in data]) == trained([{"text": "why"}] * len(data))
    assert "'role' names speakers" in said()


def test_rows_with_a_question_and_an_answer_are_no_log():
    assert trained([{"chat_id": 1, "q": "why", "a": "no"} | it for it in (WHY, YES)]) == trained(
        [{"messages": [WHY, NO]}] * 2
    )
