"""Rendering dialogues with a chat template, and finding the assistant's turns in the result."""

from dataclasses import dataclass, field
from typing import Any

from truestep.data.examples import shared_length
from truestep.data.fields import Message
from truestep.data.rows import RowError
from truestep.errors import one_line

# A private-use character: no answer starts with it, so a rendering with it parts from the real one at the answer.
_STAND_IN = {"role": "assistant", "content": "\ue000"}


@dataclass
class Rendering:
    text: str
    trained_spans: list[tuple[int, int]] = field(default_factory=list)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._markers = tuple(marker for marker in tokenizer.get_added_vocab() if marker.strip())

    def render(self, messages: list[Message], arguments: dict[str, Any], *, awaiting_answer: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=awaiting_answer, **arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template cannot render the messages: {one_line(error)}") from None

    def omissions(self, messages: list[Message], arguments: dict[str, Any]) -> list[str]:
        """What the template leaves out of a dialogue with tools. Without its call, a turn would teach silence."""
        if any(message.get("tool_calls") for message in messages):
            without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            if self.render(without, arguments) == self.render(messages, arguments):
                raise RowError("the chat template does not render 'tool_calls'. Use a model whose template does")
        if arguments.get("tools") and self.render(messages, arguments | {"tools": None}) == self.render(
            messages, arguments
        ):
            return ["the chat template does not render 'tools'"]
        return []

    def assistant_turns(self, messages: list[Message], arguments: dict[str, Any], first: int = 0) -> list[Rendering]:
        """Texts in which each assistant turn from `first` on is trained once, in the context it has at inference.

        That is one text, unless the template rewrites a turn when others follow it (by dropping its reasoning, say).
        """
        renderings: list[Rendering] = []
        for index in reversed(range(first, len(messages))):
            if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
                continue
            text, start = self._up_to_turn(messages[: index + 1], arguments)
            through_turn = self._through_closing_token(text)
            for rendering in renderings:
                if end := self._shared_end(through_turn, rendering.text):
                    rendering.trained_spans.append((start, end))
                    break
            else:
                renderings.append(Rendering(text, [(start, len(through_turn))]))
        return renderings

    def _up_to_turn(self, messages: list[Message], arguments: dict[str, Any]) -> tuple[str, int]:
        """The text that ends with the last message, and where that message's own part starts."""
        history = messages[:-1]
        text = self.render(messages, arguments)
        prompt = self.render(history, arguments, awaiting_answer=True) if history else None
        if prompt is not None and text.startswith(prompt):
            return text, len(prompt)

        start = shared_length(text, self.render([*history, _STAND_IN], arguments))
        if prompt is None:
            return text, start
        if self._shared_end(self._through_closing_token(self.render(history, arguments)), text):
            # Only the turn's opening differs: the prompt adds something, such as the start of a reasoning block.
            return text, shared_length(text, prompt)
        # The answer's presence changes the history: some templates keep the system prompt only for a last user turn.
        return prompt + text[start:], len(prompt)

    def _through_closing_token(self, text: str) -> str:
        """Whitespace after a closing token only separates turns. Where there is no such token, it closes the turn."""
        return text.rstrip() if text.rstrip().endswith(self._markers) else text

    def _shared_end(self, through_turn: str, longer: str) -> int | None:
        """Where the turn ends in `longer`, if it stands there unchanged."""
        if longer.startswith(through_turn):
            return len(through_turn)
        # Some templates put an EOS after the dialogue's last closing token.
        closed = through_turn.removesuffix(self._tokenizer.eos_token or "").rstrip()
        return len(closed) if closed.endswith(self._markers) and longer.startswith(closed) else None
