"""Reads rows with two answers and a vote that says which is better, as arenas export them."""

import re
from contextlib import suppress

from truestep.data.formats import fields as read
from truestep.data.formats.content import Completions
from truestep.data.formats.fields import Fields, LeftOut
from truestep.data.formats.flags import plain_name, says_nothing, truth
from truestep.data.formats.messages import turn
from truestep.data.formats.pairs import after_any_prompt
from truestep.data.rows import RowError

ANSWERS = ("answer_a", "answer_b")
_TIES = {"tie", "tied", "tievote", "draw", "equal", "same", "both", "bothbad", "neither"}
_SIDE = re.compile(
    r"(?:(?:model|response|answer|output|completion|conversation|assistant|option|candidate)_?)?"
    r"(?P<side>[ab012]|left|right)"
    r"(?:_?vote|_wins|_won|(?:_is)?(?:_much|_slightly)?_(?:better|preferred))?"
)


def named_winner(fields: Fields, sides: tuple[str, str]) -> Completions:
    """Read a vote that is the letter or number in an answer's column's name, or its model, or its very text."""
    winner = fields["winner"] if "winner" in fields else read.required(fields, "winner")
    if says_nothing(winner):
        raise LeftOut("with no vote")
    as_number = read.number(winner)
    name = plain_name(str(winner)[:100]) if as_number is None else f"{as_number:g}"
    side = match["side"] if (match := _SIDE.fullmatch(name)) else None
    first, second = (
        side in (own, position) or _is_same(winner, fields.get(model)) or _is_same(winner, fields.get(answer))
        for own, position, model, answer in zip(sides, ("left", "right"), ("model_a", "model_b"), ANSWERS, strict=True)
    )
    if first != second and name not in _TIES:
        return _pair(fields, first_wins=first)
    if not _TIES.isdisjoint(name.split("_")):
        raise LeftOut("in which the two answers tie")
    expected = "a name of only one answer" if first else f"{sides[0]!r}, {sides[1]!r} or 'tie'"
    raise read.wrong_shape("winner", expected, winner)


def _is_same(vote: object, text: object) -> bool:
    return isinstance(vote, str) and isinstance(text, str) and vote.strip().casefold() == text.strip().casefold()


def higher_score(fields: Fields) -> Completions:
    """Read a vote that is a number for each side, such as a 1 for the winner."""
    first, second = (_score(fields, name) for name in ("score_a", "score_b"))
    if first == second:
        raise LeftOut("in which the two answers tie")
    return _pair(fields, first_wins=first > second)


def first_is_better(fields: Fields) -> Completions:
    if (first_wins := truth(read.required(fields, "winner"))) is None:
        raise read.wrong_shape("winner", "1 or 0", fields["winner"])
    return _pair(fields, first_wins=first_wins)


def _score(fields: Fields, name: str) -> float:
    if (score := read.number(read.required(fields, name))) is None:
        raise read.wrong_shape(name, "a number", fields[name])
    return score


def _pair(fields: Fields, *, first_wins: bool) -> Completions:
    return after_any_prompt(_with_rounds_as_turns(fields), ANSWERS if first_wins else (ANSWERS[1], ANSWERS[0]))


def _with_rounds_as_turns(fields: Fields) -> Fields:
    """Make two dialogues of a prompt and answers that are each a list of texts, one for every round."""
    with suppress(RowError):
        questions, *sides = (read.unpacked(fields.get(name), name, "a list") for name in ("prompt", *ANSWERS))
        if isinstance(questions, list) and questions and isinstance(questions[0], str):
            whole: dict[str, object] = {"prompt": None}
            for name, answers in zip(ANSWERS, sides, strict=True):
                if not isinstance(answers, list) or len(answers) != len(questions):
                    return fields
                rounds = zip(questions, answers, strict=True)
                whole[name] = [it for asked, said in rounds for it in (turn("user", asked), turn("assistant", said))]
            return {**fields, **whole}
    return fields
