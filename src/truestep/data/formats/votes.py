"""Reads rows with two answers and a vote that says which is better, as arenas export them."""

from contextlib import suppress

from truestep.data.formats import fields as read
from truestep.data.formats.content import Completions
from truestep.data.formats.fields import Fields, LeftOut
from truestep.data.formats.flags import plain_name, truth
from truestep.data.formats.messages import turn
from truestep.data.formats.pairs import after_any_prompt
from truestep.data.rows import RowError

ANSWERS = ("answer_a", "answer_b")
_TIES = {"tie", "tied", "draw", "equal", "same", "both", "bothbad", "neither", "none"}


def named_winner(fields: Fields, sides: tuple[str, str]) -> Completions:
    """Read a vote that names a side, by the letter or number in its column's name, or by its model."""
    if "winner" in fields and read.is_empty(fields["winner"]):
        raise LeftOut("with no vote")
    winner = read.required(fields, "winner")
    models = [str(fields[name]) if name in fields else None for name in ("model_a", "model_b")]
    if isinstance(winner, str) and models.count(winner) == 1:
        return _pair(fields, first_wins=winner == models[0])
    as_number = read.number(winner)
    words = set(plain_name(str(winner)).split("_")) if as_number is None else {f"{as_number:g}"}
    if words & _TIES:
        raise LeftOut("in which the two answers tie")
    first, second = (
        not words.isdisjoint({side, f"response{side}", position})
        for side, position in zip(sides, ("left", "right"), strict=True)
    )
    if first == second:
        raise read.wrong_shape("winner", f"{sides[0]!r}, {sides[1]!r} or 'tie'", winner)
    return _pair(fields, first_wins=first)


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
