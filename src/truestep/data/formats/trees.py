"""Builds dialogues from messages that are linked into trees, so that each answer is trained exactly once."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from truestep.config.roles import ALIASES, normal
from truestep.data.formats import fields as read
from truestep.data.formats.content import Message
from truestep.data.formats.fields import Fields
from truestep.data.formats.flags import may_be_about_training
from truestep.data.formats.messages import role_of
from truestep.data.reading.tables import Record
from truestep.data.rows import RowError, check_depth

ByRole = Callable[[Fields], Fields]
"""Gives a row's values, keyed by their roles."""
Numbered = Iterable[tuple[Record, int]]
"""Rows, each with its number."""
UTTERANCE = ("text", "content", "message")


class _Node(NamedTuple):
    turn: Message
    parent: Hashable
    """None for a root."""
    origin: str
    number: int

    def as_row(self, fields: Fields, problem: str | None = None) -> tuple[Record, int]:
        return Record(fields, self.origin, problem), self.number


def is_message(fields: Fields) -> bool:
    return role_of(fields.get("role")) is not None


def has_parent(fields: Fields) -> bool:
    return is_message(fields) and "parent_id" in fields


def has_replies(fields: Fields) -> bool:
    """Tell a nested tree from a flat one, whose rows may have an empty list of replies."""
    return is_message(fields) and ("parent_id" not in fields or bool(read.objects(fields, "replies", "messages")))


def has_root(fields: Fields) -> bool:
    root = fields.get("prompt")
    return isinstance(root, Mapping) and is_message(root) and "replies" in root


def linked(records: Numbered, by_role: ByRole) -> Numbered:
    """Read a message from each row. It follows its parent, or else the last message of its conversation."""
    nodes: dict[Hashable, _Node] = {}
    latest: dict[str, Hashable] = {}
    for record, number in records:
        try:
            if record.problem:
                raise RowError(record.problem)
            fields = by_role(record.fields)
            key: Hashable = len(nodes)
            if "conversation_id" in fields:
                conversation = _identity(read.required(fields, "conversation_id"))
                parent, latest[conversation] = latest.get(conversation), key
            else:
                key = _identity(read.required(fields, "message_id"))
                parent = None if read.is_empty(fields.get("parent_id")) else _identity(fields["parent_id"])
            if key in nodes:
                raise RowError(f"another message of this tree has the id {reprlib.repr(key)}")
            turn = _turn(record.fields, fields.get("role"), fields.get("utterance"))
            nodes[key] = _Node(turn, parent, record.origin, number)
        except RowError as problem:
            yield Record({}, record.origin, str(problem)), number
    yield from _branches(nodes)


def nested(records: Numbered, by_role: ByRole) -> Numbered:
    """Read a tree from each row, in which every message holds its `replies`."""
    for record, number in records:
        nodes: dict[Hashable, _Node] = {}
        try:
            if record.problem:
                raise RowError(record.problem)
            check_depth(record.fields)
            waiting: list[tuple[object, Hashable]] = [(by_role(record.fields).get("prompt", record.fields), None)]
            while waiting:
                item, parent = waiting.pop()
                given = {normal(key): value for key, value in read.without_nulls(item).items()}
                said = next((given[key] for key in UTTERANCE if key in given), None)
                replies = read.unpacked(given.get("replies", []), "replies", "a list of messages")
                if not isinstance(replies, list):
                    raise read.wrong_shape("replies", "a list of messages", replies)
                waiting += [(reply, len(nodes)) for reply in reversed(replies)]
                nodes[len(nodes)] = _Node(_turn(given, given.get("role"), said), parent, record.origin, number)
        except RowError as problem:
            yield Record({}, record.origin, str(problem)), number
        else:
            yield from _branches(nodes)


def _identity(value: object) -> str:
    """Spell an id. pandas makes floats of a column of numbers with gaps, as that of the parents is."""
    return str(value).strip().removesuffix(".0")


def _turn(row: Fields, role: object, said: object) -> Message:
    turn = {"role": role, "content": said}
    if role_of(role) != "assistant":
        return turn
    kept = ("tool_calls", *ALIASES["reasoning"])
    filled = ((key, value) for key, value in row.items() if not read.is_empty(value))
    return {key: value for key, value in filled if normal(key) in kept or may_be_about_training(key, [value])} | turn


def _branches(nodes: Mapping[Hashable, _Node]) -> Numbered:
    """Yield the dialogue that leads to each leaf. An answer that an earlier one has trained is only context."""
    parents = {node.parent for node in nodes.values()}
    seen: set[Hashable] = set()
    for leaf in (key for key in nodes if key not in parents):
        path: dict[Hashable, Message] = {}
        key = leaf
        while key in nodes and key not in path:
            path[key], key = nodes[key].turn, nodes[key].parent
        new = path.keys() - seen
        seen |= new
        if key is not None:
            cause = "is among its own replies" if key in path else "is missing"
            yield nodes[leaf].as_row({}, f"in this message tree, the parent {reprlib.repr(key)} {cause}")
        elif len(new) == len(path) or any(role_of(path[it]["role"]) == "assistant" for it in new):
            turns = [turn if it in new else turn | {"weight": 0} for it, turn in reversed(path.items())]
            yield nodes[leaf].as_row({"messages": turns})
    for key in (key for key in nodes if key not in seen):
        yield nodes[key].as_row({}, "in this message tree, the message is among its own replies")
