import random

import pytest

from support.data import examples_of, prepared
from support.templates import STYLES, styled_tokenizer
from support.text import WORDS, assistant, user
from truestep import InputError
from truestep.data.encoding import encoder, invariants, long_texts, tokenizer_calls


def prose(seed):
    words = [*WORDS, "\n\n", "雨", "é", "   ", "aaaaaaaaaaaa"]
    return " ".join(random.Random(seed).choices(words, k=400))


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("method", "row"),
    [
        ("sft", {"text": prose(0)}),
        ("sft", {"prompt": prose(1), "completion": prose(2)}),
        ("sft", {"messages": [user(prose(3)), assistant(prose(4)), user("why"), assistant(prose(5))]}),
        ("dpo", {"question": prose(6), "chosen": prose(7), "rejected": "no"}),
    ],
    ids=range(4),
)
def test_a_row_that_is_tokenised_in_windows_gives_the_tokens_of_the_whole(method, row, kind, monkeypatch):
    def tokens():
        tok = styled_tokenizer(STYLES["Llama 3"].template, kind)
        [example] = examples_of(prepared([row], tok, method, max_length=None))
        return [(it.ids.tolist(), it.trained.tolist()) for it in example.sequences]

    whole = tokens()
    monkeypatch.setenv("XDG_CACHE_HOME", "another")
    monkeypatch.setattr(tokenizer_calls, "_CHARACTERS_A_CALL", 500)
    monkeypatch.setattr(long_texts, "_WINDOW", 150)
    monkeypatch.setattr(long_texts, "_OVERLAP", 50)
    monkeypatch.setattr(tokenizer_calls.Batcher, "_by_the_tokenizer", lambda *_, **__: iter(()))
    monkeypatch.setattr(invariants, "_LONGEST", 0)
    monkeypatch.setattr(tokenizer_calls.Batcher, "_rendered", lambda *_: iter(()))
    assert tokens() == whole


def test_a_row_that_comes_to_too_much_text_is_refused_by_its_number(monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_BYTES", 1000)
    pairs = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in ("why " * 50, "雨" * 200)]
    with pytest.raises(InputError, match=r"^rows, row 2 .*more text than the limit"):
        prepared(pairs, method="dpo")


def test_running_out_of_memory_names_the_longest_row(monkeypatch):
    monkeypatch.setattr(tokenizer_calls.Batcher, "carry_out", lambda *_: bytearray(1 << 60))
    with pytest.raises(InputError, match=r"^rows, row 2 .*memory ran out"):
        prepared([{"text": "why"}, {"text": "the red fox"}, {"text": "no"}])


def test_a_dialogue_of_too_many_turns_is_refused():
    with pytest.raises(InputError, match=r"row 1 .*2,001 answers, more than the limit of 2,000"):
        prepared([{"messages": [user("why"), assistant("no")] * 2001}])
