"""Reads rows that are only asked: the model writes the answer, and the other columns are for judging it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from truestep.data.formats import fields as read
from truestep.data.formats.catalog import AROUND_A_PROMPT, SHAPES, Format, sft_formats
from truestep.data.formats.content import Content, Dialogue, Message, Prompt
from truestep.data.formats.dialogues import prompt_turns
from truestep.data.formats.fields import Fields
from truestep.data.formats.messages import holds_messages, messages
from truestep.data.formats.tools import template_arguments
from truestep.data.rows import RowError

CONTINUES = "continue_final_message"
"""The template's argument under which the model carries on a last turn that is its own."""

Arguments = Mapping[str, Any]


def prompt_formats(as_chat: bool | None = None, arguments: Arguments | None = None) -> list[Format]:
    """List the formats, in order of precedence. `arguments` go to the chat template, unless a row has others."""
    given = {"arguments": arguments or {}}
    asked = partial(Format, ("prompt",), partial(_question, **given), AROUND_A_PROMPT)
    own = asked({"prompt": ("prompt",)}, is_basic=True)
    exact = {role: (role,) for role in ("prompt", "tools", "chat_template_kwargs")}
    as_in_trl = Format(("prompt",), partial(_as_in_trl, **given), tuple(exact)[1:], exact, is_basic=True)
    plain = Format(("text",), partial(_text, as_chat=bool(as_chat), **given), (), {"text": ("text",)})
    tree, *dialogues = _of_dialogues(given["arguments"])
    formats = [
        *(tree, own if as_chat else as_in_trl, *dialogues),
        *(asked(is_basic=True), asked({"prompt": ("text_input", "input_text")}), plain),
    ]
    return [replace(it, is_prompt=True) for it in formats]


def _of_dialogues(arguments: Arguments) -> Iterator[Format]:
    """Adapt each of SFT's formats of a dialogue. The tree comes first, as its column too is called `prompt`."""
    tree = SHAPES["Nested messages"][0]
    for it in (tree, *(it for it in sft_formats() if it is not tree and (it.regroup or "messages" in it.roles))):
        optional = tuple(role for role in it.optional if role not in ("reasoning", "text"))
        yield replace(it, read=partial(_before_the_answer, dialogue=it.read, arguments=arguments), optional=optional)


def _as_in_trl(fields: Fields, arguments: Arguments) -> Prompt:
    """Read messages, or else text that stays plain."""
    if not holds_messages(given := read.required(fields, "prompt")):
        return Prompt(read.text(fields, "prompt"), (), dict(arguments))
    if isinstance(given, Mapping) and "messages" in given:  # OpenAI's, with the tools beside them
        return _question(fields, arguments)
    turns = messages(fields, "prompt", may_be_one=True)
    return Prompt(turns, (), _for_template(fields, arguments), given=_if_usual(given, turns))


def _question(fields: Fields, arguments: Arguments) -> Prompt:
    turns, fields = prompt_turns(fields)
    arguments, given = _for_template(fields, arguments), fields["prompt"]
    return Prompt(turns, (), arguments, not holds_messages(given), given=_if_usual(given, turns))


def _text(fields: Fields, as_chat: bool, arguments: Arguments) -> Prompt:
    text = read.text(fields, "text")
    return _question({"prompt": text}, arguments) if as_chat else Prompt(text, (), dict(arguments))


def _before_the_answer(fields: Fields, dialogue: Callable[[Fields], Content], arguments: Arguments) -> Prompt:
    """Read a dialogue without the turns of the assistant's that it ends with, unless the last is to be carried on."""
    if not isinstance(whole := dialogue(fields), Dialogue):
        raise RowError("field 'messages' has an answer, but no question")
    turns, arguments = list(whole.messages), {**arguments, **whole.template_arguments}
    while turns and turns[-1]["role"] == "assistant" and not arguments.get(CONTINUES):
        turns.pop()
    if not turns:
        raise RowError("field 'messages' has only the assistant's turns, so there is no prompt")
    given = _if_usual(fields["messages"], whole.messages)
    return Prompt(turns, (), arguments, given=given and given[: len(turns)], had_answer=turns != whole.messages)


def _for_template(fields: Fields, arguments: Arguments) -> dict[str, Any]:
    try:
        return {**arguments, **template_arguments(fields)}
    except RowError as problem:  # the column may be meant for a reward function
        if str(problem).startswith(opening := "field 'tools' "):
            raise read.Unwanted("tools", str(problem).removeprefix(opening)) from None
        raise


def _if_usual(given: object, turns: list[Message]) -> list[Message] | None:
    """Return the user's own messages, if they are these turns under the usual keys and roles."""
    if not isinstance(given, list) or len(given) != len(turns):
        return None
    pairs = zip(given, turns, strict=True)
    is_usual = all(isinstance(it, dict) and it.get("role") == turn["role"] and "content" in it for it, turn in pairs)
    return given if is_usual else None
