"""Finds what is amiss with the answers in a row."""

from truestep.data.formats.content import Completions, Content, Dialogue, turns_of

NO_ANSWER = "with no answer (no turn is the assistant's)"


def why_nothing_is_trained(content: Content | None) -> str:
    """Give the reason that completes "Dropped 3 rows ...", for a row whose length is not to blame."""
    if isinstance(content, Dialogue):
        sides = [content.messages]
    elif isinstance(content, Completions) and not isinstance(content.prompt, str):
        sides = list(content.completions)
    else:
        return "in which no token is marked to be trained" if isinstance(content, tuple) else "with no text to train"
    weights = [[turn.get("weight", 1) for turn in side if turn["role"] == "assistant"] for side in sides]
    if not all(weights):
        return NO_ANSWER
    if not all(map(any, weights)):
        return "with no answer to train (each has a weight of 0, or a flag against it)"
    return "of whose answer the chat template renders nothing"


def weighs_a_question(content: Content) -> bool:
    return any(turn.get("weight") and turn["role"] != "assistant" for turn in turns_of(content))


def has_an_empty_answer(content: Content) -> bool:
    if isinstance(content, Dialogue):
        turns = content.messages
    elif not isinstance(content, Completions):
        return False
    elif isinstance(content.prompt, str):
        return not all(map(str.strip, content.completions))
    else:
        turns = [turn for completion in content.completions for turn in completion]
    answers = (it for it in turns if it["role"] == "assistant" and it.get("weight") != 0)
    return any(not it["content"].strip() and "tool_calls" not in it for it in answers)
