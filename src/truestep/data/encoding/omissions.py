"""Finds what a chat template leaves out of a dialogue, so that no loss goes unreported."""

from collections.abc import Iterator, Mapping

from truestep.data.encoding.chat import Arguments, ChatTemplate, Turn, with_mark
from truestep.data.encoding.markup import MARK, REASONING_TAG
from truestep.data.encoding.reasoning import CLOSING_TAG, OPENING_TAG
from truestep.data.formats.messages import REASONING_KEYS, USUAL_ROLES, Message
from truestep.data.rows import RowError

_OWN_MARK = "3part7qz3"  # rendering a turn may use the other
_IS_OFF = "the reasoning is not trained, since the chat template's prompt turns it off"


def lost_from_turn(template: ChatTemplate, messages: list[Message], arguments: Arguments, turn: Turn) -> Iterator[str]:
    """Name each part of the last message that is not in `turn`, which is what is trained for it."""
    message = messages[-1]
    content = message["content"]
    if len(message) == 2 and content in turn.written and CLOSING_TAG not in content:
        return

    def is_lost(part: str, key: str) -> bool:
        """A template may escape or reflow a part, so one that is not there as written is looked for with a mark."""
        may_be_repeated = key == "content" and "tool_calls" in message  # by a call's arguments
        if not part or (part in turn.written and not may_be_repeated):
            return False
        marked = message | {key: message[key].replace(part, part + _OWN_MARK)}
        return _OWN_MARK not in template.turn([*messages[:-1], marked], arguments).written

    style = template.reasoning(arguments)
    is_off = style.is_off_after(turn.prompt) and style.has_a_place_in(message)
    *thoughts, answer = _pieces(content)
    if any(is_lost(part, "content") for part in thoughts):
        yield _IS_OFF if is_off else "the chat template drops a part of an answer's reasoning, so it is not trained"
    elif content.lstrip().startswith(OPENING_TAG) and style.has_a_place_in(message) and not style.knows_tags:
        yield (
            "an answer's <think> tags are trained as text, since this model marks reasoning otherwise. "
            f"Reasoning under the message's {style.key!r} is trained in its own way"
        )
    if is_lost(answer, "content"):
        where = " of a turn with 'tool_calls'" if "tool_calls" in message else " of an 'assistant' turn"
        yield f"the chat template does not render the content{where}, so it is not trained"
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str) and is_lost(message[key].strip(), key):
            advice = "To train it, put it in the content, between <think> tags"
            yield _IS_OFF if is_off else f"the chat template does not render {key!r}, the reasoning. {advice}"
        elif message.get(key) and not isinstance(message[key], str):
            yield f"a turn's {key!r} is not text, so it may not be trained"


def lost_from_whole(
    template: ChatTemplate, messages: list[Message], index: int, arguments: Arguments, text: str
) -> Iterator[str]:
    """Name what the answer at `index` loses where `text`, the whole dialogue, is trained."""
    if is_all_in(messages[index], text):
        return
    turn = template.turn(messages[: index + 1], arguments)
    yield from lost_from_turn(template, messages[: index + 1], arguments, turn)
    if any(part in turn.written and part not in text for part in _parts(messages[index])):
        yield (
            "the chat template drops the reasoning or the text of earlier answers, so it is not trained. "
            "assistant_only_loss=True trains each answer in full"
        )


def is_all_in(message: Message, text: str) -> bool:
    return all(part in text for part in _parts(message))


def _parts(message: Message) -> list[str]:
    reasoning = [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)]
    return [*_pieces(message["content"]), *map(str.strip, reasoning)]


def _pieces(content: str) -> list[str]:
    """Split content at the tags of reasoning. The last piece is the answer."""
    return [piece.strip() for piece in REASONING_TAG.split(content)[::2]]


def _lost_from_calls(template: ChatTemplate, messages: list[Message], arguments: Arguments) -> Iterator[str]:
    """Check the last message's calls. A lost call raises, since its turn would teach the model to leave calls out."""
    calls = [_marked(call, number) for number, call in enumerate(messages[-1]["tool_calls"])]
    text = template.render([*messages[:-1], messages[-1] | {"tool_calls": calls}], arguments)
    rendered = [number for number in range(len(calls)) if f"{MARK}n{number}x" in text]
    if not rendered:
        raise RowError("the chat template does not render 'tool_calls'. Use a model or a chat_template_path that does")
    if len(rendered) < len(calls):
        how_many = "one call" if len(rendered) == 1 else f"only {len(rendered)} calls"
        raise RowError(
            f"the chat template renders {how_many} a turn, but message {len(messages)} has {len(calls)}. "
            "Give each call a turn of its own, followed by its result"
        )
    if any(f"{MARK}a{number}x" in repr(call) and f"{MARK}a{number}x" not in text for number, call in enumerate(calls)):
        yield "the chat template does not render all of a call's arguments"


def _marked(call: Mapping[str, object], number: int) -> Mapping[str, object]:
    """Give a call a name and an argument that can be told from all others."""
    function = call["function"] if isinstance(call.get("function"), Mapping) else call
    assert isinstance(function, Mapping)
    marked = {**function, "name": f"{MARK}n{number}x"}
    if isinstance(given := function.get("arguments"), Mapping) and given:
        marked["arguments"] = {**given, "z": f"{MARK}a{number}x"}
    elif isinstance(given, str) and given.strip():
        marked["arguments"] = f"{given}{MARK}a{number}x"
    return marked if function is call else {**call, "function": marked}


def lost_from_context(
    template: ChatTemplate, messages: list[Message], arguments: Arguments, text: str
) -> Iterator[str]:
    """Name the calls, the turns of others and the tools that are not in `text`, the rendering of the whole dialogue."""
    for index, message in enumerate(messages):
        role = message["role"]
        if "tool_calls" in message:
            yield from _lost_from_calls(template, messages[: index + 1], arguments)
        if role not in USUAL_ROLES:
            yield f"the role {role!r:.40} is unknown, so its turns are not trained"
        may_be_lost = role != "assistant" and message["content"].strip() not in text
        if may_be_lost and MARK not in template.render(with_mark(messages, index), arguments):
            yield f"the chat template does not render the {role!r:.40} turn"
    if arguments.get("tools") and _is_unchanged_without_tools(template, messages, arguments):
        yield "the chat template does not render 'tools'"


def _is_unchanged_without_tools(template: ChatTemplate, messages: list[Message], arguments: Arguments) -> bool:
    try:
        return template.render(messages, arguments | {"tools": None}) == template.render(messages, arguments)
    except RowError:
        return False
