"""Plans which texts a dialogue becomes, and which of their tokens are trained."""

from collections.abc import Sequence
from itertools import pairwise

from transformers import PreTrainedTokenizerBase

from truestep.data.encoding import masks, omissions
from truestep.data.encoding.chat import Arguments, ChatTemplate, Turn
from truestep.data.encoding.invariants import Invariants
from truestep.data.encoding.reasoning import SWITCHES, may_reason
from truestep.data.encoding.spans import Rendering, Span, find_rewritten
from truestep.data.encoding.tokenizer_calls import Plan, Tokenised
from truestep.data.examples import TokenSequence
from truestep.data.formats.messages import STATED_REASONING, Message
from truestep.data.rows import RowError

_MAX_TURNS = 2000  # each is rendered with all that comes before it
_MAX_CHARACTERS_HELD = 32_000_000
_WEIGHT_IS_UNUSED = "the weight of a turn that is not the assistant's has no effect, since whole dialogues are trained"
_WEIGHT_IN_A_PAIR = "a turn's weight has no effect on a pair, unless it is 0"
_IS_REWRITTEN = (
    "a side of the pair has several turns, and the chat template rewrites a turn once others follow. A side is one "
    "sequence, so its later turns see the earlier ones as they were written, unlike at inference"
)


def turned_on(switch: str, value: object) -> str:
    """Return the remark on a row for which reasoning is turned on."""
    return (
        f"an answer has reasoning, which the chat template turns off by default, so it is given "
        f"{switch}={value!r}. Pass that at inference too. In chat_template_kwargs, it silences this"
    )


class Dialogues:
    """Plans dialogues under one template. Warnings about a row are added to `remarks`."""

    def __init__(
        self, template: ChatTemplate, tokenizer: PreTrainedTokenizerBase, remarks: set[str], *, is_plain: bool = False
    ) -> None:
        self._template, self._tokenizer, self._remarks, self._is_plain = template, tokenizer, remarks, is_plain
        self._invariants = Invariants(template, tokenizer)

    def assistant_turns(self, messages: list[Message], arguments: Arguments, first: int = 0) -> Plan:
        """Train each of the assistant's turns from `first` on once, in the context that it has at inference.

        That is one text, unless the template rewrites a turn when others follow it.
        """
        [messages], arguments = self._adapted([messages], arguments, first)
        return self._of_spans(self._renderings(messages, arguments, first))

    def completions(self, prompt: list[Message], completions: Sequence[list[Message]], arguments: Arguments) -> Plan:
        """Train the assistant's turns of each completion. Where there are several, each stays one sequence."""
        first = len(prompt)
        wholes, arguments = self._adapted([prompt + it for it in completions], arguments, first)
        if not all(any(it["role"] == "assistant" for it in completion) for completion in completions):
            return self._after_prompt(wholes, arguments, first)  # the model is to play another role
        if len(wholes) == 1:
            renderings = self._renderings(wholes[0], arguments, first)
        else:
            renderings = [self._side_of_a_pair(whole, arguments, first) for whole in wholes]
        for rendering in renderings[: len(wholes)]:
            if rendering.spans:  # as in TRL, a completion includes the whitespace that the template ends with
                rendering.spans[0] = rendering.spans[0]._replace(end=len(rendering.text))

        spans = [span for it in renderings for span in it.spans]
        are_single_turns = len(spans) == len(renderings) == len(wholes) and all(it.place == first for it in spans)
        if are_single_turns and all(it.weight == 1 and not it.splits_whitespace for it in spans):
            return _after(renderings[0].text[: spans[0].start], [it.text for it in renderings])
        return self._of_spans(renderings)

    def whole(self, messages: list[Message], arguments: Arguments, first: int = 0) -> Plan:
        """Train every token from the message at `first` on, and obey the weights of the assistant's turns."""
        [messages], arguments = self._adapted([messages], arguments, first)
        with_weight = [index for index in range(first, len(messages)) if messages[index].get("weight", 1) != 1]
        weighted = [index for index in with_weight if messages[index]["role"] == "assistant"]
        if weighted != with_weight:
            self._remarks.add(_WEIGHT_IS_UNUSED)
        if not weighted:
            return self._after_prompt([messages], arguments, first)

        rendering = Rendering(self._whole_text(messages, arguments, first))
        start = len(self._template.render(messages[:first], arguments, awaiting_answer=True)) if first else 0
        rendering.spans.append(Span(first, start, len(rendering.text)))
        for index in weighted:
            turn = self._template.turn(messages[: index + 1], arguments)._replace(splits_whitespace=False)
            if not rendering.add_if_unchanged(turn, index, self._template):
                history = messages[:-1] if messages[-1]["role"] == "assistant" else messages
                rendering.spans.append(find_rewritten(turn, index, history, arguments, self._template))
        return self._of_spans([rendering])

    def prompt(self, messages: list[Message], arguments: Arguments, continuing: Arguments | None = None) -> str:
        """Render what the model is given at inference. `continuing` has the template leave the last turn open."""
        template = self._template
        messages = [template.reasoning(arguments).adapted(it) if STATED_REASONING in it else it for it in messages]
        text = template.render(messages, arguments | (continuing or {}), awaiting_answer=not continuing)
        self._report_context(messages, arguments, text)
        return text

    def _after_prompt(self, wholes: list[list[Message]], arguments: Arguments, first: int) -> Plan:
        prompt = self._template.render(wholes[0][:first], arguments, awaiting_answer=True) if first else ""
        return _after(prompt, [self._whole_text(whole, arguments, first) for whole in wholes])

    def _whole_text(self, messages: list[Message], arguments: Arguments, first: int) -> str:
        template, last = self._template, len(messages) - 1
        if messages[last]["role"] == "assistant":
            text = Rendering.of(template.turn(messages, arguments), last).text
        else:
            text = template.render(messages, arguments)
        self._report_context(messages, arguments, text)
        for index in range(first, last + 1):
            if messages[index]["role"] == "assistant":
                self._remarks.update(omissions.lost_from_whole(template, messages, index, arguments, text))
        return text

    def _renderings(self, messages: list[Message], arguments: Arguments, first: int) -> list[Rendering]:
        renderings: list[Rendering] = []
        for index in _trained(messages, first):
            turn = self._turn(messages[: index + 1], arguments)
            if not any(it.add_if_unchanged(turn, index, self._template) for it in renderings):
                renderings.append(Rendering.of(turn, index))
                if sum(len(it.text) for it in renderings) > _MAX_CHARACTERS_HELD:
                    break  # which the encoder refuses
        if renderings:
            self._report_context(messages, arguments, renderings[0].text)
            self._remarks.update(self._invariants.broken_by(messages, arguments, renderings))
        return renderings

    def _side_of_a_pair(self, messages: list[Message], arguments: Arguments, first: int) -> Rendering:
        template, indices = self._template, _trained(messages, first)
        if not indices:
            return Rendering("")
        if any(messages[index].get("weight", 1) != 1 for index in indices):
            self._remarks.add(_WEIGHT_IN_A_PAIR)
            messages = [it | {"weight": 1} if it.get("weight") else it for it in messages]
        rendering = Rendering.of(self._turn(messages[: indices[0] + 1], arguments), indices[0])
        self._report_context(messages, arguments, rendering.text)
        self._remarks.update(self._invariants.broken_by(messages, arguments, [rendering]))
        for later, index in pairwise(indices):
            turn = self._turn(messages[: index + 1], arguments)
            if rendering.add_if_unchanged(turn, index, template):
                continue
            span = find_rewritten(turn, index, messages[:later], arguments, template)
            # A template may drop an empty block of reasoning or close the turn otherwise, and nothing is lost.
            closed = rendering.text[span.start : span.end]
            kept, written = map(template.without_last_token, (closed, turn.written))
            is_whole = kept != closed and written.endswith(kept) and omissions.is_all_in(messages[index], kept)
            if is_whole and rendering.text[: span.start] == turn.prompt and not turn.splits_whitespace:
                rendering.spans.append(span)
            else:
                rendering.start_with(Rendering.of(turn._replace(trailing=""), index), span.end)
                self._remarks.add(_IS_REWRITTEN)
        return rendering

    def _turn(self, messages: list[Message], arguments: Arguments) -> Turn:
        try:
            turn = self._template.turn(messages, arguments)
        except RowError as problem:
            if any(it["role"] == "user" for it in messages):
                raise
            advice = "The assistant speaks before any user does; with a 'weight' of 0, that turn is only context"
            raise RowError(f"{str(problem).removesuffix('.')}. {advice}") from None
        self._remarks.update(omissions.lost_from_turn(self._template, messages, arguments, turn))
        return turn

    def _report_context(self, messages: list[Message], arguments: Arguments, text: str) -> None:
        self._remarks.update(omissions.lost_from_context(self._template, messages, arguments, text))
        for message in () if self._is_plain else messages:
            if markers := self._template.finder.at_either_end(message["content"]):
                self._remarks.add(
                    f"a message has chat markup ({markers}) already, and is wrapped in this model's as well. "
                    "Remove the markup from the data"
                )
                break

    def _adapted(
        self, dialogues: list[list[Message]], arguments: Arguments, first: int
    ) -> tuple[list[list[Message]], Arguments]:
        """Strip closing tokens, place a column's reasoning, and turn reasoning on if an answer has some."""
        template = self._template
        dialogues = list(map(template.without_closing_tokens, dialogues))
        if not any(may_reason(message) for messages in dialogues for message in messages):
            return dialogues, arguments
        if template.reasoning(arguments).is_off and arguments.keys().isdisjoint(SWITCHES):
            answers = [messages[index] for messages in dialogues for index in _trained(messages, first)]
            for name, value in SWITCHES.items():
                style = template.reasoning(arguments | {name: value})
                if not style.is_off and any(map(style.is_in, answers)):
                    arguments = arguments | {name: value}
                    self._remarks.add(turned_on(name, value))
                    break
        style = template.reasoning(arguments)  # other reasoning stays as written in the history, as at inference
        placed = [[style.adapted(it) if STATED_REASONING in it else it for it in messages] for messages in dialogues]
        return placed, arguments

    def _of_spans(self, renderings: list[Rendering]) -> Plan:
        def finish(found: list[Tokenised]) -> list[TokenSequence]:
            return [masks.of_spans(*pair, self._tokenizer) for pair in zip(renderings, found, strict=True)]

        return Plan([it.text for it in renderings], False, finish)


def _trained(messages: list[Message], first: int) -> list[int]:
    """List the places of the turns to train, last first."""
    places = range(len(messages) - 1, first - 1, -1)
    trained = [it for it in places if messages[it]["role"] == "assistant" and messages[it].get("weight") != 0]
    if len(trained) > _MAX_TURNS:
        raise RowError(f"the dialogue has {len(trained):,} answers, more than the limit of {_MAX_TURNS:,}. Split it")
    return trained


def _after(prompt: str, wholes: list[str]) -> Plan:
    return Plan([prompt, *wholes], False, lambda found: masks.after_prompt(found[0].ids, [it.ids for it in found[1:]]))
