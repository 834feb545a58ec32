import pytest
from transformers import ByT5Tokenizer

from support import text as styles
from support.data import bracketed, examples_of, marked, prepared
from support.text import assistant, tokenizer, user
from truestep import InputError

DIALOGUE = [{"role": "system", "content": "rain"}, user("why"), assistant("the fox"), user("today"), assistant("no")]


def turn(role, content):
    return f"<|open|>{role}\n{content}<|close|>\n"


def trained_turn(content):
    return f"<|open|>assistant\n⟦{content}<|close|>⟧\n"


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["the fox", "the fox</s>", "<s>the fox", "<s>the fox</s>"])
def test_a_text_gets_one_bos_and_one_trained_eos(text, adds):
    assert marked({"text": text}, tokenizer(adds=adds)) == ["<s>⟦the fox</s>⟧"]


def test_template_and_tokenizer_both_add_bos():
    tok = tokenizer("<s>" + styles.CHATML, adds="<s> $A")
    assert marked({"messages": DIALOGUE[1:3]}, tok) == ["<s>" + turn("user", "why") + trained_turn("the fox")]


@pytest.mark.parametrize("adds", ["$A", "$A </s>"])
def test_a_token_that_spans_the_end_of_the_prompt_is_trained(adds):
    tok = tokenizer(adds=adds)
    assert len(tok.tokenize(" yes")) == 1
    assert marked({"prompt": "Answer: ", "completion": "yes"}, tok) == ["Answer:⟦ yes</s>⟧"]
    pair = {"prompt": "Answer: ", "chosen": "yes", "rejected": "no"}
    assert marked(pair, tok) == ["Answer:⟦ yes</s>⟧", "Answer:⟦ no</s>⟧"]


def test_a_dialogue_trains_the_assistants_turns_through_their_closing_tokens(said):
    assert marked({"messages": DIALOGUE}) == [
        turn("system", "rain")
        + turn("user", "why")
        + trained_turn("the fox")
        + turn("user", "today")
        + trained_turn("no")
    ]
    assert "only the assistant's turns are trained, unlike in TRL" in said()


def test_a_tokenizer_without_offsets_trains_the_same_text():
    tok = ByT5Tokenizer(chat_template=styles.CHATML, extra_ids=0)
    tok.add_tokens(styles.SPECIAL[2:], special_tokens=True)
    assert marked({"messages": DIALOGUE}, tok) == marked({"messages": DIALOGUE})


@pytest.mark.parametrize("options", [{"assistant_only_loss": False}, {"completion_only_loss": False}])
def test_everything_can_be_trained(said, options):
    assert marked({"messages": DIALOGUE[1:3]}, **options) == [
        "<|open|>⟦user\nwhy<|close|>\n" + turn("assistant", "the fox") + "⟧"
    ]
    assert "unlike in TRL" not in said()


def test_an_answer_that_repeats_the_question_or_the_markup_is_found_by_position():
    messages = [user("<|open|>assistant\nyes"), assistant("<|open|>assistant\nyes")]
    assert marked({"messages": messages}) == [
        turn("user", messages[0]["content"]) + trained_turn(messages[1]["content"])
    ]


def test_turns_that_a_template_rewrites_are_each_trained_in_their_context_at_inference():
    messages = [user("why"), assistant("<think>rain</think>yes"), user("today"), assistant("<think>hill</think>no")]
    assert marked({"messages": messages}, tokenizer(styles.DROPS_EARLIER_REASONING)) == [
        turn("user", "why") + turn("assistant", "yes") + turn("user", "today") + trained_turn("<think>hill</think>no"),
        turn("user", "why") + trained_turn("<think>rain</think>yes"),
    ]


def test_a_system_prompt_that_moves_to_the_last_user_turn_is_there_for_each_answer():
    assert marked({"messages": DIALOGUE}, tokenizer(styles.SYSTEM_IN_LAST_USER_TURN)) == [
        "[Q]why[A]the fox</s>[Q]rain: today[A]⟦no</s>⟧",
        "[Q]rain: why[A]⟦the fox</s>⟧",
    ]


def test_an_eos_after_the_whole_dialogue_does_not_split_it():
    [sequence] = marked({"messages": DIALOGUE}, tokenizer(styles.ENDS_WITH_EOS))
    assert sequence.endswith(trained_turn("the fox") + turn("user", "today") + "<|open|>assistant\n⟦no<|close|>\n</s>⟧")


def test_an_answer_without_reasoning_closes_the_block_that_the_prompt_opens():
    [text] = marked({"messages": DIALOGUE[1:3]}, tokenizer(styles.PROMPTS_FOR_REASONING))
    assert text == turn("user", "why") + "<|open|>assistant\n<think>⟦</think>the fox<|close|>⟧\n"


def test_a_completion_follows_the_prompt_that_it_has_at_inference():
    row = {"prompt": DIALOGUE[:2], "completion": DIALOGUE[2:3]}
    assert marked(row, tokenizer(styles.SYSTEM_IN_LAST_USER_TURN)) == ["[Q]rain: why[A]⟦the fox</s>⟧"]


def test_a_dialogue_may_open_with_the_assistant_and_leave_a_turn_untrained():
    messages = [assistant("yes"), user("why"), assistant("rain") | {"weight": 0}, user("no"), assistant("fox")]
    assert marked({"messages": messages}) == [
        trained_turn("yes") + turn("user", "why") + turn("assistant", "rain") + turn("user", "no") + trained_turn("fox")
    ]


def test_a_conversational_completion_trains_the_assistants_turns_unless_all_are_asked_for():
    row = {"prompt": DIALOGUE[1:2], "completion": DIALOGUE[2:]}
    turns = turn("user", "why") + trained_turn("the fox") + turn("user", "today")
    assert marked(row) == [turns + "<|open|>assistant\n⟦no<|close|>\n⟧"]  # as in TRL, with the last line break
    assert marked(row, assistant_only_loss=True) == [turns + trained_turn("no")]
    assert marked(row, assistant_only_loss=False) == [
        turn("user", "why")
        + "<|open|>assistant\n⟦the fox<|close|>\n"
        + turn("user", "today")
        + turn("assistant", "no")
        + "⟧"
    ]


def test_a_completion_in_another_role_is_trained():
    [text] = marked({"prompt": DIALOGUE[1:3], "completion": [user("today")]})
    assert text.endswith("<|open|>⟦user\ntoday<|close|>\n⟧")


def test_a_turn_of_weight_0_is_left_out_of_a_whole_dialogue_and_of_a_pair():
    turns = [assistant("rain") | {"weight": 0}, user("no"), assistant("fox")]
    [whole] = marked({"messages": [user("why"), *turns]}, assistant_only_loss=False)
    assert "<|open|>assistant\n⟧rain<|close|>⟦\n<|open|>user\nno" in whole
    chosen, _ = marked({"prompt": [user("why")], "chosen": turns, "rejected": [assistant("hill")]})
    assert chosen.partition("⟦")[2] == "fox<|close|>\n⟧"


def test_segments_are_trained_where_their_labels_say():
    def row(*labels):
        pieces = ["the fox", " runs over", " a hill"]
        return {"segments": [{"label": label, "text": text} for label, text in zip(labels, pieces, strict=True)]}

    assert marked(row(True, False, True)) == ["the⟦ fox⟧ runs over⟦ a hill</s>⟧"]
    assert marked(row(False, True, False)) == ["the fox⟦ runs over⟧ a hill</s>"]
    pieces = examples_of(prepared([row(False, True, False)], max_length=2))
    assert [bracketed(it.sequences[0], tokenizer()) for it in pieces] == [" fox⟦ runs⟧", " runs⟦ over⟧"]


def test_tools_and_template_arguments_reach_the_template():
    tok = tokenizer("{{ tools | tojson }}{{ mood }}" + styles.CHATML)
    row = {"messages": DIALOGUE[1:3], "tools": '[{"time": 5, "city": null}]', "chat_template_kwargs": {"mood": "quiet"}}
    assert marked(row, tok)[0].startswith('[{"time": 5, "city": null}]quiet<|open|>')


@pytest.mark.parametrize(
    ("row", "same_as"),
    [
        (
            {"instruction": "why", "input": "rain", "output": "yes"},
            {"messages": [user("why\n\nrain"), assistant("yes")]},
        ),
        (
            {"system": "rain", "history": [["why", "the fox"]], "instruction": "today", "input": "", "output": "no"},
            {"messages": DIALOGUE},
        ),
        (
            {"instruction": "why", "output": "unused", "chosen": "yes", "rejected": "no"},
            {"prompt": [user("why")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        ),
        (
            {"chosen": DIALOGUE, "rejected": [*DIALOGUE[:4], assistant("yes")]},
            {"prompt": DIALOGUE[:4], "chosen": DIALOGUE[4:], "rejected": [assistant("yes")]},
        ),
        (
            {"prompt": "why", "chosen": [user("why"), assistant("yes")], "rejected": [user("why"), assistant("no")]},
            {"prompt": [user("why")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        ),
        (
            {
                "prompt": [user("why")],
                "chosen": [user("why"), assistant("yes")],
                "rejected": [user("why"), assistant("no")],
            },
            {"prompt": [user("why")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        ),
        (
            {"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 0, 1, 2]},
            {"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [2, 3]},
        ),
        (
            {"chosen": "the fox runs", "rejected": "the fox falls"},
            {"prompt": "the fox", "chosen": " runs", "rejected": " falls"},
        ),
        (
            {"messages": [user([{"type": "text", "text": "why"}]), assistant("yes") | {"tool_calls": None}]},
            {"messages": [user("why"), assistant("yes")]},
        ),
    ],
)
def test_one_content_in_two_formats_gives_the_same_tokens(row, same_as):
    assert marked(row) == marked(same_as)


def test_tokenised_rows_are_taken_as_they_are():
    ids = tokenizer()("the fox runs over a hill")["input_ids"]
    last_two = [0, 0, 0, 0, 1, 1]
    assert marked({"input_ids": ids}) == ["the⟦ fox runs over a hill⟧"]
    assert marked({"input_ids": ids, "labels": [-100] * 4 + ids[4:]}) == ["the fox runs over⟦ a hill⟧"]
    assert marked({"input_ids": ids, "completion_mask": last_two}) == ["the fox runs over⟦ a hill⟧"]
    assert marked({"input_ids": ids, "assistant_masks": last_two}) == ["the fox runs over⟦ a hill⟧"]
    assert marked({"input_ids": ids, "completion_mask": last_two}, completion_only_loss=False) == marked(
        {"input_ids": ids}
    )
    assert marked({"input_ids": ids, "attention_mask": [0, 1, 1, 1, 0, 0]}) == [" fox⟦ runs over⟧"]
    assert marked({"input_ids": ids, "seq_lengths": [2, 4]}) == ["the⟦ fox⟧", " runs⟦ over a hill⟧"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "fox"}, {"assistant_only_loss": True}, "assistant_only_loss=True needs dialogues"),
        ({"text": "fox"}, {"completion_only_loss": True}, "completion_only_loss=True needs rows with a prompt"),
        ({"chosen": "Paris", "rejected": "Prague"}, {}, "field 'prompt' is missing"),
        ({"messages": [{"role": "asistant", "content": "no"}]}, {}, "must be 'assistant'"),
        ({"messages": [user("why"), {"role": "assistant", "tool_calls": [{}]}]}, {}, "does not render 'tool_calls'"),
        ({"messages": [{"role": "b\ud83d", "content": "x"}, assistant("no")]}, {}, "row 1.*surrogate"),
        ({"input_ids": [4, 5]}, {"assistant_only_loss": True}, "field 'assistant_masks' is missing"),
        ({"messages": DIALOGUE}, {"tok": tokenizer(chat_template=None)}, "no chat template"),
        ({"messages": DIALOGUE}, {"tok": tokenizer("{{ raise_exception('No system turns') }}")}, "row 1.*No system"),
    ],
)
def test_what_cannot_be_encoded_as_asked_is_refused(row, options, message):
    with pytest.raises(InputError, match=message):
        marked(row, **options)


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": DIALOGUE, "tools": [{}]}, styles.CHATML, "In 1 row, the chat template does not render 'tools'"),
        ({"prompt": "why", "chosen": "no", "rejected": "no"}, None, "In 1 row, chosen and rejected are the same"),
        ({"text": "the fox", "system": "rain"}, None, "these fields are not used: 'system'"),
    ],
)
def test_what_does_not_reach_the_model_as_written_is_reported(said, row, template, message):
    marked(row, tokenizer(template))
    assert message in said()
