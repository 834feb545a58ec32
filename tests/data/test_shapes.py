import csv
import json
from pathlib import Path

import pytest

from support.data import bracketed, examples_of, marked, prepared
from support.runs import SHARED_DATA, trainer
from support.templates import WITH_TOOLS
from support.text import CHATML, assistant, tokenizer, user
from truestep import InputError, SFTConfig
from truestep.models.loading import ModelSource

SYSTEM = {"role": "system", "content": "rain"}
CHAT = {"messages": [user("why"), assistant("yes")]}
PAIR = {"prompt": [user("why")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}
CALL = {"name": "look", "arguments": {"city": "x"}}
TOOL_USE = {
    "messages": [
        user("why"),
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "rain"},
        assistant("yes"),
    ],
    "tools": [{"type": "function", "function": {"name": "look"}}],
}


def said_by(*turns):
    return [{"from": speaker, "value": text} for speaker, text in zip(turns[::2], turns[1::2], strict=True)]


def write_csv(*rows):
    with open("rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return "rows.csv"


@pytest.mark.parametrize(
    ("row", "settings", "same_as"),
    [
        ({"conversations": said_by("human", "why", "gpt", "yes")}, {}, CHAT),
        ({" Messages": [{"Role": " User ", "Content": "why"}, {"ROLE": "Assistant", "content": "yes"}]}, {}, CHAT),
        ({"messages": json.dumps(CHAT["messages"])}, {}, CHAT),
        ({"messages": repr(CHAT["messages"])}, {}, CHAT),
        ({"instruction": "why", "input": "", "output": "yes"}, {}, CHAT),
        ({"instruction": "why", "context": "", "response": "yes", "category": "x"}, {}, CHAT),
        *(({q: "why", a: "yes"}, {}, CHAT) for q, a in [("Question ", "ANSWER"), ("Q", "A"), ("input", "output")]),
        ({"prompt": "why", "response": "yes<|close|>\n"}, {}, CHAT),
        ({"prompt": "why", "completion": "yes"}, {"as_chat": True}, CHAT),
        ({"Frage": "why", "Antwort": "yes", "text": "x"}, {"columns": "prompt=frage,completion=Antwort"}, CHAT),
        ({"t": {"en": "why", "ro": "yes"}}, {"columns": {"prompt": "t.en", "completion": "t.ro"}}, CHAT),
        ({"q": "why", "answer": "no", "response": "yes"}, {"columns": "completion=response"}, CHAT),
        ({"body": "why", "text": "no"}, {"columns": "text=body"}, {"text": "why"}),
        ({"q": "why", "context": "rain", "a": "yes"}, {}, {"messages": [user("why\n\nrain"), assistant("yes")]}),
        ({"System Prompt": "rain", "q": "why", "a": "yes"}, {}, {"messages": [SYSTEM, *CHAT["messages"]]}),
        ({"system": "rain", "conversations": CHAT["messages"]}, {}, {"messages": [SYSTEM, *CHAT["messages"]]}),
        (
            {
                "conversations": said_by(
                    *("human", "why", "function_call", json.dumps(CALL), "observation", "rain", "gpt", "yes")
                ),
                "tools": '[{"name": "look"}]',
            },
            {},
            TOOL_USE,
        ),
        (
            {
                "messages": [
                    user([{"type": "text", "text": "w"}, {"type": "text", "text": "hy"}]),
                    {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"city": "x"}'}},
                    {"role": "function", "content": "rain"},
                    assistant("yes"),
                ],
                "functions": [{"name": "look"}],
            },
            {},
            TOOL_USE,
        ),
        (
            {"q": "why", "chosen": '{"role": "admin"}', "rejected": "no"},
            {},
            PAIR | {"chosen": [assistant('{"role": "admin"}')]},
        ),
        ({"question": "why", "chosen": "yes", "rejected": "no"}, {}, PAIR),
        ({"prompt": "why", "chosen": "yes", "rejected": "no"}, {"as_chat": True}, PAIR),
        ({name: json.dumps(value) for name, value in PAIR.items()}, {}, PAIR),
        (
            {"input": {"messages": PAIR["prompt"]}, "preferred_output": PAIR["chosen"]}
            | {"non_preferred_output": PAIR["rejected"]},
            {},
            PAIR,
        ),
        (
            {"conversations": said_by("human", "why"), "chosen": said_by("gpt", "yes")[0]}
            | {"rejected": said_by("gpt", "no")[0]},
            {},
            PAIR,
        ),
        (CHAT | {"chosen": CHAT["messages"], "rejected": [user("why"), assistant("no")]}, {}, PAIR),
        (
            {"chosen": "\n\nHuman: why\n\nAssistant: yes", "rejected": "\n\nHuman: why\n\nAssistant: no"},
            {"as_chat": True},
            PAIR,
        ),
    ],
)
def test_each_shape_gives_the_tokens_of_its_messages(row, settings, same_as):
    tok = tokenizer(WITH_TOOLS)
    assert marked(row, tok, **settings) == marked(same_as, tok)


def test_tool_arguments_reach_the_template_as_written():
    arguments = [{"time": "x"}, {"time": 5}, {"city": None}]
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": it}}]} for it in arguments]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"messages": [user("why"), call]}) for call in calls))
    tok = tokenizer(WITH_TOOLS)
    for example, written in zip(examples_of(prepared("rows.jsonl", tok)), arguments, strict=True):
        assert f"⟦f{json.dumps(written)}<|close|>⟧" in bracketed(example.sequences[0], tok)


def test_a_template_that_wants_arguments_as_text_gets_them_so():
    tok = tokenizer(WITH_TOOLS.replace("c.function.arguments | tojson", "'(' + c.function.arguments"))
    assert '⟦look({"city": "x"}<|close|>⟧' in marked(TOOL_USE, tok)[0]


def test_answers_in_a_csv_stay_text():
    answers, tok = ["null", "NA", "None", "007"], tokenizer()
    examples = examples_of(prepared(write_csv(["Q", "A"], *(["why", it] for it in answers)), tok))
    assert [tok.decode(it.sequences[0].ids[it.sequences[0].targets]) for it in examples] == [
        f"{answer}<|close|>" for answer in answers
    ]


def test_trls_columns_stay_plain_with_a_warning_that_as_chat_silences(said):
    assert marked({"prompt": "why", "completion": " yes"}, as_chat=False) == ["why⟦ yes</s>⟧"]
    assert "plain text, as in TRL" not in said()
    assert marked({"prompt": "why", "completion": " yes"}) == ["why⟦ yes</s>⟧"]
    assert "plain text, as in TRL, though the model has a chat template. --as_chat true" in said()


def test_a_model_with_no_template_gets_plain_text_or_a_choice(said):
    plain, base = ["<s>why\n\n⟦yes</s>⟧"], tokenizer(None, adds="<s> $A")
    assert marked({"q": "why", "a": "yes"}, base) == plain
    assert "joined as plain text. --chat_template_path" in said()
    with pytest.raises(InputError, match=r"--chat_template_path.*--as_chat false"):
        marked(CHAT, base)
    assert marked(CHAT, base, as_chat=False) == marked(CHAT, tokenizer(adds="<s> $A"), as_chat=False) == plain


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"q": "x", "answer": "y", "response": "z"}, {}, "'answer' and 'response' could each be.*--columns"),
        ({"q": "x", "Answer": "y", "ANSWER": "z"}, {}, "'Answer' and 'ANSWER' could each be.*--columns"),
        ({"Frage": "x", "Antwort": "y"}, {}, r"fields \['Frage', 'Antwort'\].*--columns prompt=NAME"),
        ({"Frage": "x", "a": "y"}, {"columns": "prompt=Frag"}, "no column 'Frag'.*Did you mean 'Frage'"),
        ({"q": "x", "a": "y"}, {"columns": "rejected=a"}, "--columns names 'rejected', which is in none"),
        ({"Q": "x", "A": 5}, {}, "field 'A' must be text, not 5"),
        ({"text": "x"}, {"as_chat": True}, "as_chat=True needs a prompt and an answer"),
        ({"messages": '[{"role": "user"'}, {}, "field 'messages' .* is not valid JSON"),
        ({"system": "x", "messages": [SYSTEM, *CHAT["messages"]]}, {}, "field 'system' differs"),
        (CHAT | {"chat_template_kwargs": json.loads('{"a":' * 200 + "1" + "}" * 200)}, {}, "limit of 100 levels"),
    ],
)
def test_what_is_ambiguous_or_wrong_names_its_cause(row, settings, message):
    with pytest.raises(InputError, match=message):
        marked(row, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "promt=x"}, "'promt' is not a role"),
        ({"columns": "prompt"}, "Write role=column"),
        ({"columns": "prompt=x,question=y"}, "the prompt is named twice"),
        ({"encoding": "base64"}, "not a known text encoding"),
        ({"as_chat": False, "chat_template_path": "x"}, "chat_template_path has no effect"),
    ],
)
def test_settings_about_data_are_checked(settings, message):
    with pytest.raises(InputError, match=message):
        SFTConfig(**settings)


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (
            {"system": "rain", "q": "why", "a": "yes"},
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            "In 1 row, the chat template does not render the 'system' turn",
        ),
        ({"messages": [user("why"), assistant("no") | {"thinking": "x"}]}, CHATML, "does not render 'thinking'"),
        ({"messages": [{"role": "Bob", "content": "x"}, assistant("no")]}, CHATML, "the role 'bob' is unknown"),
        (PAIR | {"chosen": [assistant("no") | {"weight": 0.5}]}, CHATML, "weight has no effect on a pair"),
        ({"q": "why", "a": " "}, CHATML, "In 1 row, an answer is empty"),
    ],
)
def test_what_would_be_lost_is_counted(said, row, template, message):
    marked(row, tokenizer(template))
    assert message in said()


def test_bad_rows_are_all_counted_before_the_model_loads_or_are_skipped(model_folder, monkeypatch, said):
    data = write_csv(["Q", "A"], *([f"why {n}", "yes" * (n % 100 > 0)] for n in range(700)), ["a", "b", "c"])
    with monkeypatch.context() as patched:
        patched.delattr(ModelSource, "load")
        first = r"rows.csv, row 1 \(line 2\): field 'A' is empty"
        with pytest.raises(InputError, match=rf"(?s)^8 rows cannot be read as Q \+ A:\n{first}.*and 3 more\n--on_bad"):
            trainer("sft", data, model_folder)
    summary = prepared(data, on_bad_row="skip").summary
    assert (summary["rows"], summary["bad_rows"], summary["examples"]) == (701, 8, 693)
    assert "Skipped 8 rows that cannot be read" in said()


@pytest.mark.parametrize("length", [7, 8, 13, 14, 40])
def test_long_plain_text_is_split_so_that_each_token_is_trained_once(length):
    tok, text = tokenizer(), "the" + " fox" * (length - 2)
    pieces = prepared([{"text": text}], tok, max_length=7)
    sequences = [example.sequences[0] for example in examples_of(pieces)]
    assert [token for it in sequences for token in it.ids[it.targets]] == tok(text + "</s>")["input_ids"][1:]
    assert max(map(len, sequences)) == 7
    assert (pieces.summary["split_rows"], pieces.summary["cut_rows"]) == (length > 7, 0)


def test_overlap_with_the_training_data_is_counted(said):
    train = [{"q": f"why {n}", "a": "yes"} for n in range(5)]
    held = [{"messages": [user(f"why {n}"), assistant("no")]} for n in range(3, 9)]
    run = trainer("sft", train, eval_dataset=held)
    assert run._context.eval_sets[""].summary["overlap_rows"] == 2
    assert "in 2 rows, the prompt is also in the training data" in said()


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("axolotl_conversation.missingturns.json", "sft", 1),
        ("dolly_sample100.jsonl", "sft", 100),
        ("fastchat_dummy_conversation.json", "sft", 500),
        ("gsm8k_test.jsonl", "sft", 1319),
        ("llamafactory_c4_demo.jsonl", "sft", 300),
        ("llamafactory_glaive_toolcall_en_demo.json", "sft", 300),
        ("openai_drone_training.jsonl", "sft", 103),
        ("openai_toy_chat_fine_tuning.jsonl", "sft", 5),
        ("rasbt_instruction-data.json", "sft", 1100),
        ("user_qnamaker_bom.tsv", "sft", 11),
        ("hh_implicit_prompt_100.derived.jsonl", "dpo", 100),
        ("hh_rmstatic_sample100_prettyprinted.jsonl", "dpo", 100),
        ("llamafactory_dpo_en_demo.json", "dpo", 300),
        ("orca_dpo_pairs_openai_preference_format.jsonl", "dpo", 284),
        ("rasbt_instruction-data-with-preference.json", "dpo", 1100),
        ("user_rwkv_empty_reject.csv", "dpo", "(?s)31 rows.*field 'reject' is empty.*every row"),
        ("user_indonesian_qa_pipe.csv", "sft", r"(?s)4 rows.*\(line 312\): the row is ragged"),
    ],
)
def test_public_files_are_read_with_no_flag_or_refused_for_their_fault(name, method, expected):
    if not (path := SHARED_DATA / name).exists():
        pytest.skip("the public data is not here")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            prepared(path, tokenizer(WITH_TOOLS), method)
    else:
        assert prepared(path, tokenizer(WITH_TOOLS), method, max_length=None).count == expected
