"""The registry of the shapes that rows come in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from truestep.config.roles import ALIASES, answer_names
from truestep.data.formats import dialogues, labels, logs, pairs, tokens, trees, votes
from truestep.data.formats.added_tokens import MASKS_OF_A_PAIR, OF_A_PAIR
from truestep.data.formats.content import Completions, Content, Dialogue, Text, TokenIds
from truestep.data.formats.fields import Fields
from truestep.data.formats.labels import LABEL, LABEL_NAMES, Labelled
from truestep.data.formats.messages import UTTERANCE
from truestep.data.formats.pairs import PAIR

__all__ = ["Completions", "Content", "Dialogue", "Format", "Text", "TokenIds"]

_FOR_TEMPLATE = ("tools", "tool_config", "chat_template_kwargs")
_AROUND_MESSAGES = ("system", *_FOR_TEMPLATE)
AROUND_A_PROMPT = ("context", "history", *_AROUND_MESSAGES)


@dataclass(frozen=True)
class Format:
    """The roles that a row's columns must play, and how to read such a row."""

    roles: tuple[str, ...]
    read: Callable[[Fields], Content]
    """Makes the content from the row's values, keyed by role."""
    optional: tuple[str, ...] = _FOR_TEMPLATE
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The column names of a role, where they are not its usual ones. The first is preferred."""
    fits: Callable[[Fields], bool] | None = None
    """Tells this shape by a row's values, where its columns' names are those of another."""
    fits_speakers: Callable[[list[object]], bool] | None = None
    """Tells it by the `role` of all of the first rows, where a row is one message."""
    regroup: Callable[[trees.Numbered, trees.ByRole], trees.Numbered] | None = None
    """Turns the rows into others, keyed by role, where a row is more or less than one dialogue."""
    take_apart: Callable[[Content], list[Labelled]] | None = None
    """Makes a row of each answer, where the content itself says which are good and which bad."""
    is_pair: bool = False
    is_prompt: bool = False
    """Whether the model writes the answer. The row's other columns are then for the reward functions."""
    is_basic: bool = False
    """Whether messages offer it to a user whose rows have no known shape."""
    as_chat: bool | None = None
    """The value of that setting under which alone it applies."""

    @property
    def name(self) -> str:
        return " + ".join(self.names_of(role)[0] for role in self.roles)

    @property
    def is_labelled(self) -> bool:
        """Whether each answer is read with a label, which therefore rules no row out."""
        return LABEL in self.roles or self.take_apart is not None

    def names_of(self, role: str) -> tuple[str, ...]:
        return self.names.get(role) or ALIASES.get(role, (role,))


def _only(*roles: str) -> dict[str, tuple[str, ...]]:
    return {role: (role,) for role in roles}


def completions_format(*names: str) -> Format:
    """Describe rows with a `prompt` and a completion under each of `names`: all text, or all messages."""
    read = partial(dialogues.completions, names=names)
    return Format(("prompt", *names), read, names=_only("prompt", *names), is_basic=True)


def _vote(first: str, second: str) -> Format:
    """Describe votes on two answers whose columns' names end in `first` and `second`."""
    read = partial(votes.named_winner, sides=(first, second))
    names = {"answer_a": answer_names(first), "answer_b": answer_names(second)}
    return _pair((*votes.ANSWERS, "winner"), read, ("prompt", "model_a", "model_b", *AROUND_A_PROMPT), names)


_ANSWERED = ("prompt", "completion")
_GEMINI = {"messages": ("contents",), "system": ("systemInstruction", "system_instruction", "system")}
_WITH_ROLE = {"utterance": UTTERANCE}

_text = Format(("text",), dialogues.text, (), _only("text"), is_basic=True)
_dialogue = partial(Format, ("messages",), read=dialogues.dialogue, optional=("reasoning", *_AROUND_MESSAGES))
_answer = partial(Format, _ANSWERED, dialogues.prompt_with_answer, ("reasoning", *AROUND_A_PROMPT))
_tree = partial(Format, read=dialogues.dialogue, optional=())
_pair = partial(Format, is_pair=True)
_two_answers = partial(_pair, ("prompt", *PAIR), pairs.after_prompt, AROUND_A_PROMPT)

SHAPES: dict[str, list[Format]] = {
    "Tokens": [
        Format(("input_ids",), tokens.sequences, (*tokens.PER_TOKEN, "loss_mask", "seq_lengths"), is_basic=True)
    ],
    "Prompt and completion": [
        replace(completions_format("completion"), optional=("reasoning", *_FOR_TEMPLATE), as_chat=False),
        _answer(_only(*_ANSWERED), is_basic=True, as_chat=True),
    ],
    "Exchanges": [
        _dialogue(
            read=dialogues.exchanges, optional=("text", "reasoning", *_AROUND_MESSAGES), fits=dialogues.has_exchanges
        )
    ],
    "Messages with authors": [
        _dialogue(names=_only("messages") | {"system": ("context", "system")}, fits=dialogues.has_authors)
    ],
    "Messages": [_dialogue(names=_only("messages"), is_basic=True)],
    "Nested messages": [
        _tree(("prompt",), names=_only("prompt"), fits=trees.has_root, regroup=trees.nested),
        _tree(
            ("role", "utterance", "replies"),
            optional=("parent_id",),
            names=_WITH_ROLE,
            fits=trees.has_replies,
            regroup=trees.nested,
        ),
    ],
    "Linked messages": [
        _tree(
            ("message_id", "role", "utterance"),
            optional=("parent_id", *trees.SHARED),
            names=_WITH_ROLE
            | {"message_id": ("message_id", "id"), "parent_id": ("parent_id", "parent", "parent_message_id")},
            fits=trees.has_parent,
            fits_speakers=trees.are_dialogues,
            regroup=trees.linked,
        ),
        _tree(
            ("conversation_id", "role", "utterance"),
            optional=(*logs.ORDER, *trees.SHARED),
            names=_WITH_ROLE | logs.NAMES,
            fits_speakers=trees.are_dialogues,
            regroup=logs.conversations,
        ),
    ],
    "Text": [_text],
    "Conversations": [_dialogue(is_basic=True)],
    "Question and answer": [
        _answer({"prompt": ("instruction",), "completion": ("output",)}, is_basic=True),
        _answer(is_basic=True),
        _answer({"prompt": ("text_input", "input_text"), "completion": ("output", "output_text")}),
    ],
    "Contents": [_dialogue(names=_GEMINI, fits=dialogues.has_turns)],
    "Segments": [Format(("segments",), dialogues.segments, ())],
    # Pairs
    "Token pairs": [_pair(OF_A_PAIR, tokens.pair, MASKS_OF_A_PAIR, is_basic=True)],
    "Prompt and pair": [
        _pair(("prompt", *PAIR), pairs.as_in_trl, names=_only("prompt", *PAIR), is_basic=True, as_chat=False),
        _two_answers(_only("prompt", *PAIR), is_basic=True, as_chat=True),
    ],
    "Question and pair": [
        _two_answers({"prompt": ("instruction",)} | _only(*PAIR), is_basic=True),
        _pair(("messages", *PAIR), pairs.after_messages, _AROUND_MESSAGES, is_basic=True),
        _two_answers(is_basic=True),
    ],
    "Two dialogues": [
        _pair(PAIR, pairs.implicit_prompt, is_basic=True, as_chat=False),
        _pair(PAIR, pairs.transcripts, is_basic=True, as_chat=True),
        _pair(
            PAIR,
            pairs.after_any_prompt,
            ("prompt", *_AROUND_MESSAGES),
            {"prompt": ("prompt_messages", "prompt", "messages")} | {side: (f"{side}_messages",) for side in PAIR},
        ),
    ],
    "Rejected response": [
        _pair(
            ("messages", "rejected"),
            pairs.dialogue_with_rejected,
            _AROUND_MESSAGES,
            {"rejected": ("rejected_response", "rejected_messages")},
        ),
        _two_answers({"chosen": ALIASES["completion"], "rejected": ("rejected_response",)}),
    ],
    "Candidates": [_pair(("messages",), pairs.candidates, _AROUND_MESSAGES, fits=pairs.has_candidates)],
    "Scored completions": [_pair(("messages", "completions"), pairs.scored_completions, _AROUND_MESSAGES, _GEMINI)],
    "Vote": [
        replace(_vote("a", "b"), names={}, is_basic=True),
        _vote("0", "1"),
        _vote("1", "2"),
        _pair(
            ("prompt", *votes.ANSWERS, "winner"),
            votes.first_is_better,
            names={"prompt": ("history",), "answer_a": ("human_ref_a",), "answer_b": ("human_ref_b",)}
            | {"winner": ("labels",)},
        ),
    ],
    "Two scores": [
        _pair(
            (*votes.ANSWERS, "score_a", "score_b"),
            votes.higher_score,
            ("prompt", "winner_tie", *AROUND_A_PROMPT),
            {f"score_{side}": (f"winner_model_{side}", f"score_{side}", f"rating_{side}") for side in "ab"},
        )
    ],
}
"""Each shape with its variants, in order of precedence, since a row may have the columns of several."""


def sft_formats(text_field: str = "text", as_chat: bool | None = None) -> list[Format]:
    if text_field != "text":
        return [*SHAPES["Tokens"], replace(_text, names={"text": (text_field,)})]
    formats = _formats(as_chat, is_pair=False)
    return [*(it for it in formats if it is not _text), _text] if as_chat else formats


def pair_formats(as_chat: bool | None = None) -> list[Format]:
    return _formats(as_chat, is_pair=True)


def labelled_formats(as_chat: bool | None = None) -> list[Format]:
    """List the formats in which each answer is good or bad: pairs, an answer with a label, and labelled turns."""
    answered = [
        Format(("prompt_ids", "completion_ids"), labels.tokens_of_an_answer, ()),
        *(it for it in _formats(as_chat, is_pair=False) if "completion" in it.roles or "messages" in it.roles),
    ]
    return [
        *(replace(it, take_apart=labels.sides_of) for it in pair_formats(as_chat)),
        *(replace(it, roles=(*it.roles, LABEL), names={**it.names, LABEL: LABEL_NAMES}) for it in answered),
        _dialogue(fits=labels.has_labelled_turns, take_apart=labels.labelled_turns),
    ]


def _formats(as_chat: bool | None, *, is_pair: bool) -> list[Format]:
    every = (it for variants in SHAPES.values() for it in variants)
    return [it for it in every if it.is_pair == is_pair and it.as_chat in (None, bool(as_chat))]
