"""Builds dialogues from messages that are linked into trees, so that each answer is trained exactly once."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from truestep.config.roles import ALIASES, normal
from truestep.data.formats import fields as read
from truestep.data.formats.content import Message
from truestep.data.formats.fields import Fields
from truestep.data.formats.flags import may_be_about_training
from truestep.data.formats.messages import UTTERANCE, role_of
from truestep.data.reading.tables import Record
from truestep.data.rows import RowError, check_depth

ByRole = Callable[[Fields], Fields]
"""Gives a row's values, keyed by their roles."""
Numbered = Iterable[tuple[Record, int]]
"""Rows, each with its number."""
SHARED = ("system", "tools")
"""The roles that belong to a whole dialogue, though any of its rows may give them."""
REMARK = "remark"
"""The key of what the user should be told about a dialogue that is built here."""


class Node(NamedTuple):
    turn: Message
    parent: Hashable
    """None for a root."""
    origin: str
    number: int
    fields: Fields
    """Its row's values by role, where it has a row to itself."""

    def as_row(self, fields: Fields, problem: str | None = None) -> tuple[Record, int]:
        return Record(fields, self.origin, problem), self.number


def are_dialogues(speakers: list[object]) -> bool:
    """Tell messages between a user and an assistant from posts or tickets, whose writers have other roles."""
    roles = list(map(role_of, speakers))
    return "user" in roles and "assistant" in roles and roles.count(None) <= 0.1 * len(roles)


def is_message(fields: Fields) -> bool:
    return any(normal(key) == "role" and role_of(value) for key, value in fields.items())


def has_parent(fields: Fields) -> bool:
    return is_message(fields) and "parent_id" in fields


def has_replies(fields: Fields) -> bool:
    """Tell a nested tree from a flat one, whose rows may have an empty list of replies."""
    return is_message(fields) and is_message(read.objects(fields, "replies", "messages")[0])


def has_root(fields: Fields) -> bool:
    root = fields.get("prompt")
    return isinstance(root, Mapping) and is_message(root) and "replies" in root


def linked(records: Numbered, by_role: ByRole) -> Numbered:
    """Read a message from each row. It follows its parent."""
    nodes: dict[Hashable, Node] = {}
    for record, number in records:
        try:
            if record.problem:
                raise RowError(record.problem)
            fields = by_role(record.fields)
            key = identity(read.required(fields, "message_id"))
            parent = None if read.is_empty(fields.get("parent_id")) else identity(fields["parent_id"])
            if key in nodes:
                raise RowError(f"another message of this tree has the id {reprlib.repr(key)}")
            turn = turn_of(record.fields, fields.get("role"), fields.get("utterance"))
            nodes[key] = Node(turn, parent, record.origin, number, fields)
        except RowError as problem:
            yield Record({}, record.origin, str(problem)), number
    yield from _branches(nodes)


def nested(records: Numbered, by_role: ByRole) -> Numbered:
    """Read a tree from each row, in which every message holds its `replies`."""
    for record, number in records:
        nodes: dict[Hashable, Node] = {}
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
                nodes[len(nodes)] = Node(turn_of(given, given.get("role"), said), parent, record.origin, number, {})
        except RowError as problem:
            yield Record({}, record.origin, str(problem)), number
        else:
            yield from _branches(nodes)


def identity(value: object) -> str:
    """Spell an id. pandas makes floats of a column of numbers with gaps, as that of the parents is."""
    return str(value).strip().removesuffix(".0")


def turn_of(row: Fields, role: object, said: object) -> Message:
    more = {key: value for key, value in row.items() if goes_to_the_turn(role, key, value)}
    return more | {"role": role, "content": said}


def goes_to_the_turn(role: object, key: str, value: object) -> bool:
    if read.is_empty(value):
        return False
    if role_of(role) == "assistant":
        return normal(key) in ("tool_calls", *ALIASES["reasoning"]) or may_be_about_training(key, [value])
    return role_of(role) == "tool" and normal(key) in ("tool_call_id", "name")


def dialogue_of(nodes: Sequence[Node]) -> dict[str, object]:
    """Make the row that these messages stand for."""
    row: dict[str, object] = {"messages": [node.turn for node in nodes]}
    for role in SHARED:
        if given := [value for node in nodes if not read.is_empty(value := node.fields.get(role))]:
            row[role] = given[0]
            if len(set(map(repr, given))) > 1:
                row[REMARK] = f"the messages of one dialogue differ in {role!r}, and only the first is used"
    return row


def _branches(nodes: Mapping[Hashable, Node]) -> Numbered:
    """Yield the dialogue that leads to each leaf. An answer that an earlier one has trained is only context."""
    parents = {node.parent for node in nodes.values()}
    seen: set[Hashable] = set()
    for leaf in (key for key in nodes if key not in parents):
        path: dict[Hashable, Node] = {}
        key = leaf
        while key in nodes and key not in path:
            path[key], key = nodes[key], nodes[key].parent
        new = path.keys() - seen
        seen |= new
        if key is not None:
            cause = "is among its own replies" if key in path else "is missing"
            yield nodes[leaf].as_row({}, f"in this message tree, the parent {reprlib.repr(key)} {cause}")
        elif len(new) == len(path) or any(role_of(path[it].turn["role"]) == "assistant" for it in new):
            path |= {it: node._replace(turn=node.turn | {"weight": 0}) for it, node in path.items() if it not in new}
            yield nodes[leaf].as_row(dialogue_of(list(reversed(path.values()))))
    for key in (key for key in nodes if key not in seen):
        yield nodes[key].as_row({}, "in this message tree, the message is among its own replies")
