"""Reads rows with one answer, or one dialogue: what SFT trains."""

from collections.abc import Mapping
from itertools import accumulate, compress, pairwise
from typing import Any

from truestep.config.roles import ALIASES, normal
from truestep.data.formats import fields as read
from truestep.data.formats.content import Completions, Dialogue, Message, Text
from truestep.data.formats.fields import Fields
from truestep.data.formats.flags import says_nothing, truth
from truestep.data.formats.messages import REASONING_KEYS, STATED_REASONING, holds_messages, is_part_of, messages, turn
from truestep.data.formats.parts import read_parts
from truestep.data.formats.tools import template_arguments
from truestep.data.rows import RowError

_EXCHANGES = "a list of exchanges, each with a question and an answer"


def text(fields: Fields) -> Text:
    return Text(read.text(fields, "text"))


def dialogue(fields: Fields) -> Dialogue:
    turns = with_system(fields, messages(fields, "messages"))
    return Dialogue(_with_reasoning(fields, turns), template_arguments(fields))


def has_turns(fields: Fields) -> bool:
    return bool(read.objects(fields, "messages", "messages"))


def has_authors(fields: Fields) -> bool:
    return {"role", "from", "author"} & read.objects(fields, "messages", "messages")[0].keys() == {"author"}


def exchanges(fields: Fields) -> Dialogue | Text:
    """Read a dialogue whose items each hold a question and its answer. An item's other keys are the answer's."""
    turns: list[object] = []
    for index, item in enumerate(items := read.objects(fields, "messages", _EXCHANGES)):
        system, question, answer = (_taken(item, role) for role in ("system", "prompt", "completion"))
        if question is None or (answer is None and index < len(items) - 1):
            raise read.wrong_shape(f"messages[{index}]", "a question with its answer", fields["messages"])
        if len(items) == 1 and question == "" and not system:  # XTuner's form for plain text
            return Text(read.as_text(answer, "messages"))
        turns += [turn("system", system)] if system else []
        turns += [turn("user", question), *([] if answer is None else [item | turn("assistant", answer)])]
    return dialogue({**fields, "messages": turns})


def has_exchanges(fields: Fields) -> bool:
    if fields.get("text") is not None:
        return False  # the dialogue is written out already
    keys = set(map(normal, read.objects(fields, "messages", _EXCHANGES)[0]))
    return keys.isdisjoint({"role", "from"}) and not keys.isdisjoint(ALIASES["prompt"])


def _taken(item: dict[str, Any], role: str) -> Any:
    keys = [key for key in item if normal(key) in ALIASES[role]]
    if len(keys) > 1:
        raise RowError(
            f"field 'messages' has an exchange in which {keys[0]!r} and {keys[1]!r} could each be the {role}"
        )
    return item.pop(keys[0]) if keys else None


def segments(fields: Fields) -> Completions | Text:
    """Read pieces of text, each with a `label` that says whether it is trained."""
    pieces = read.objects(fields, "segments", "a list of objects with 'label' and 'text'")
    texts = [read.as_text(piece.get("text"), "segments") for piece in pieces]
    labels = [bool(truth(piece.get("label"))) for piece in pieces]
    if not any(labels):
        raise read.LeftOut("with no answer: no segment has a true 'label'")
    first = labels.index(True)
    if all(labels[first:]):
        prompt, answer = "".join(texts[:first]), "".join(texts[first:])
        return Completions(prompt, (answer,), {}) if prompt else Text(answer)
    spans = pairwise(accumulate(map(len, texts), initial=0))
    return Text("".join(texts), tuple(compress(spans, labels)))


def completions(fields: Fields, names: tuple[str, ...]) -> Completions:
    """Read a prompt and its completions as TRL does: all are text, which stays plain, or all are messages."""
    if not holds_messages(read.required(fields, "prompt")) and all(holds_messages(fields.get(it)) for it in names):
        fields = {**fields, "prompt": [turn("user", read.text(fields, "prompt"))]}
    prompt, *answers = all_text_or_all_messages(fields, "prompt", *names)
    if isinstance(prompt, list):
        answers = [_with_reasoning(fields, it) for it in without_prompt(prompt, answers)]
    elif thought := _reasoning_for(fields, turn("assistant", answers[0])):
        answers = [f"<think>\n{thought}\n</think>\n\n{it}" for it in answers]
    return Completions(prompt, tuple(answers), template_arguments(fields))


def prompt_with_answer(fields: Fields) -> Dialogue | Completions:
    prompt, fields = prompt_turns(fields)
    if holds_messages(fields["prompt"]):
        [turns] = without_prompt(prompt, [answer(fields, "completion")])
        return Completions(prompt, (_with_reasoning(fields, turns),), template_arguments(fields))
    turns = _with_reasoning(fields, answer(fields, "completion", may_be_packed=False))
    return Dialogue([*prompt, *turns], template_arguments(fields), is_from_text=True)


def prompt_turns(fields: Fields) -> tuple[list[Message], Fields]:
    """Return the turns before the answer, and the fields with OpenAI's nested `messages` and `tools` lifted out."""
    prompt = read.required(fields, "prompt")
    if isinstance(prompt, str) and prompt.lstrip().startswith(('{"messages":', "{'messages':")):
        prompt = read.unpacked(prompt, "prompt", "an object with 'messages'")
    if isinstance(prompt, Mapping) and "messages" in prompt:
        fields = {**fields, "prompt": prompt["messages"], "tools": prompt.get("tools") or fields.get("tools")}
    if holds_messages(fields["prompt"]):
        return with_system(fields, messages(fields, "prompt", may_be_one=True)), fields

    turns = []
    expected = "a list of [question, answer] pairs"
    history = [] if fields.get("history") is None else read.unpacked(fields["history"] or [], "history", expected)
    if not isinstance(history, list) or not all(isinstance(item, list | tuple) and len(item) == 2 for item in history):
        raise read.wrong_shape("history", expected, history)
    for question, reply in history:
        turns += [turn("user", read.as_text(question, "history")), turn("assistant", read.as_text(reply, "history"))]
    request = read.text(fields, "prompt"), read.optional_text(fields, "context")
    return with_system(fields, [*turns, turn("user", "\n\n".join(part for part in request if part))]), fields


def answer(fields: Fields, name: str, *, may_be_packed: bool = True) -> list[Message]:
    value = read.required(fields, name)
    if holds_messages(value) and (may_be_packed or not isinstance(value, str)):
        return messages(fields, name, may_be_one=True)
    return [turn("assistant", read.as_text(value, name))]


def all_text_or_all_messages(fields: Fields, *names: str) -> list[Any]:
    if holds_messages(read.required(fields, names[0])):
        return [messages(fields, name, may_be_one=True) for name in names]
    return [read.text(fields, name) for name in names]


def without_prompt(prompt: list[Message], answers: list[list[Message]]) -> tuple[list[Message], ...]:
    are_whole = all(len(it) > len(prompt) and it[: len(prompt)] == prompt for it in answers)
    return tuple(it[len(prompt) :] if are_whole else it for it in answers)


def with_system(fields: Fields, turns: list[Message]) -> list[Message]:
    if (given := fields.get("system")) is None:
        return turns
    if isinstance(given, Mapping):  # Gemini's is a message
        given = given.get("parts") or [given]
    if not (system := read_parts(given, "system").text):
        return turns
    if turns[0]["role"] != "system":
        return [turn("system", system), *turns]
    if turns[0]["content"] != system:
        raise read.Unwanted("system", "differs from the system turn that the messages open with")
    return turns


def _with_reasoning(fields: Fields, turns: list[Message]) -> list[Message]:
    """Give the row's reasoning to its last answer."""
    if "reasoning" in fields and (answers := [it for it in turns if it["role"] == "assistant"]):
        thought = _reasoning_for(fields, answers[-1])
        answers[-1] |= {STATED_REASONING: thought} if thought else {}
    return turns


def _reasoning_for(fields: Fields, answer: Message) -> str:
    """Return the row's reasoning, or nothing if the answer has it already."""
    given = fields.get("reasoning")
    if says_nothing(given):
        return ""
    steps = given if isinstance(given, list) else [given]
    thought = "\n".join(read.as_text(step, "reasoning") for step in steps).strip()
    thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
    own = [str(answer[key]) for key in REASONING_KEYS if answer.get(key)]
    own += [answer["content"]] if "</think>" in answer["content"] else []
    if own and not any(is_part_of(thought, it) for it in own):
        raise read.Unwanted("reasoning", "differs from the reasoning that the answer has already")
    return "" if own or is_part_of(thought, answer["content"]) else thought
