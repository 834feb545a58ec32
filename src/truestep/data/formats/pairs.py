"""Reads rows with a chosen and a rejected answer: what DPO trains."""

from itertools import takewhile

from truestep.config.roles import normal
from truestep.data.examples import shared_length
from truestep.data.formats import dialogues
from truestep.data.formats import fields as read
from truestep.data.formats.content import Completions, Message
from truestep.data.formats.fields import Fields
from truestep.data.formats.messages import holds_messages, messages, transcript
from truestep.data.formats.tools import template_arguments
from truestep.data.rows import RowError

PAIR = ("chosen", "rejected")
Names = tuple[str, str]
"""The fields with the chosen and the rejected answer."""


def as_in_trl(fields: Fields) -> Completions:
    if _repeats_its_prompt(fields):
        return implicit_prompt(fields)
    if not holds_messages(read.required(fields, "prompt")) and all(holds_messages(fields.get(it)) for it in PAIR):
        return after_prompt(fields)
    return dialogues.completions(fields, PAIR)


def _repeats_its_prompt(fields: Fields) -> bool:
    """Detect UltraFeedback's format: two whole dialogues, with the user's turn repeated as a text prompt."""
    if not isinstance(fields.get("prompt"), str) or not holds_messages(fields.get("chosen")):
        return False
    return any(it["content"] == fields["prompt"] for it in messages(fields, "chosen", may_be_one=True)[:-1])


def implicit_prompt(fields: Fields, names: Names = PAIR) -> Completions:
    chosen, rejected = dialogues.all_text_or_all_messages(fields, *names)
    if isinstance(chosen, str):
        split = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
        split *= any(map(str.isspace, chosen[: split + 1]))  # less than a word in common is chance
    else:
        split = len(list(takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    if split == 0:
        raise RowError("field 'prompt' is missing, and the two answers do not start with a shared one")
    return Completions(chosen[:split], (chosen[split:], rejected[split:]), template_arguments(fields))


def transcripts(fields: Fields) -> Completions:
    """Read a pair of whole texts as dialogues, if both mark their speakers."""
    turns = {name: transcript(it) for name in PAIR if isinstance(it := fields.get(name), str)}
    return implicit_prompt({**fields, **turns} if all(turns.values()) else fields)


def after_prompt(fields: Fields, names: Names = PAIR) -> Completions:
    prompt, fields = dialogues.prompt_turns(fields)
    return _pair(prompt, fields, names, is_from_text=not holds_messages(fields["prompt"]))


def after_any_prompt(fields: Fields, names: Names = PAIR) -> Completions:
    """Read two answers to the row's prompt or, if it has none, two whole dialogues."""
    if fields.get("prompt") is not None:
        return after_prompt(fields, names)
    pair = implicit_prompt(fields, names)
    if isinstance(pair.prompt, str):
        return pair
    return Completions(dialogues.with_system(fields, pair.prompt), pair.completions, pair.template_arguments)


def after_messages(fields: Fields) -> Completions:
    return _pair(dialogues.with_system(fields, messages(fields, "messages")), fields, PAIR)


def _pair(prompt: list[Message], fields: Fields, names: Names, *, is_from_text: bool = False) -> Completions:
    answers = dialogues.without_prompt(prompt, [dialogues.answer(fields, name) for name in names])
    if all(len(answer) > 1 and answer[0]["role"] in ("system", "user") for answer in answers):
        return implicit_prompt(fields, names)  # each is a whole dialogue
    return Completions(prompt, answers, template_arguments(fields), is_from_text)


def dialogue_with_rejected(fields: Fields) -> Completions:
    """Read a dialogue that ends with the chosen answer, beside a rejected answer or a whole rejected dialogue."""
    turns = messages(fields, "messages")
    if isinstance(given := fields.get("rejected"), list) and given and not any(map(holds_messages, given)):
        if len(given) > 1:
            raise RowError(f"field 'rejected' has {len(given)} answers, but a pair has one. Give each a row")
        fields = {**fields, "rejected": given[0]}
    rejected = dialogues.answer(fields, "rejected")
    if rejected[0]["role"] != "assistant":
        return after_any_prompt(fields, ("messages", "rejected"))
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if turns[-1]["role"] != "assistant" or not questions:
        raise RowError("field 'messages' must have a question, and end with the chosen answer")
    # Text stands in for the last turn, and a list of turns for all that follows the last question.
    split = questions[-1] + 1 if holds_messages(fields["rejected"]) else len(turns) - 1
    prompt = dialogues.with_system(fields, turns[:split])
    return Completions(prompt, (turns[split:], rejected), template_arguments(fields))


def candidates(fields: Fields) -> Completions:
    """Read a dialogue whose last turn has two `candidates`, each with a `preferenceLabel`."""
    *prompt, last = read.objects(fields, "messages", "a list of messages")
    expected = "a 'preferred' and a 'non-preferred' candidate"
    given = read.objects({"messages[-1].candidates": last.get("candidates")}, "messages[-1].candidates", expected)
    labelled = {normal(str(it.pop("preferenceLabel", None))): {"role": "assistant"} | it for it in given}
    if len(given) != 2 or labelled.keys() != {"preferred", "non_preferred"}:
        raise read.wrong_shape("messages[-1].candidates", expected, last["candidates"])
    answers = {"chosen": labelled["preferred"], "rejected": labelled["non_preferred"]}
    return after_messages({**fields, "messages": prompt, **answers})


def has_candidates(fields: Fields) -> bool:
    return "candidates" in read.objects(fields, "messages", "a list of messages")[-1]


def scored_completions(fields: Fields) -> Completions:
    """Read a dialogue with two `completions`, each with a `score`."""
    given = read.objects(fields, "completions", expected := "two objects, each with a 'completion' and a 'score'")
    scores = [score for it in given if "completion" in it and (score := read.number(it.get("score"))) is not None]
    if len(given) != 2 or len(scores) != 2:
        raise read.wrong_shape("completions", expected, given)
    if scores[0] == scores[1]:
        raise read.LeftOut("in which the two answers tie")
    answers = [it["completion"] for it in (given if scores[0] > scores[1] else given[::-1])]
    answers = [it if isinstance(it, str) else {"role": "model"} | read.without_nulls(it) for it in answers]
    return after_messages({**fields, **dict(zip(PAIR, answers, strict=True))})
