"""Builds dialogues from a chat log: a message a row, each with the id of its conversation."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby, pairwise

from truestep.data.formats import fields as read
from truestep.data.formats.messages import role_of
from truestep.data.formats.trees import REMARK, ByRole, Node, Numbered, dialogue_of, identity, turn_of
from truestep.data.reading.tables import Record
from truestep.data.rows import RowError

ORDER = ("turn", "time")
NAMES = {
    "conversation_id": ("conversation_id", "conv_id", "dialogue_id", "dialog_id", "chat_id", "thread_id", "session_id"),
    "turn": (
        *("turn", "turn_index", "turn_idx", "turn_number", "turn_id", "message_index", "message_number"),
        *("position", "sequence", "seq", "order", "step", "index", "idx"),
    ),
    "time": ("timestamp", "created_at", "create_time", "created", "sent_at", "datetime", "time", "ts", "date"),
}
_DISAGREES = "a conversation is taken in the order of its rows, as its speakers would not take turns by number or time"
_MAY_BE_OUT_OF_ORDER = (
    "a conversation opens with an answer, so its messages may be out of order. They are taken as in the file, "
    "unless a column 'turn' or 'timestamp' orders them by numbers or ISO dates"
)


def conversations(records: Numbered, by_role: ByRole) -> Numbered:
    """Yield each conversation, in the order of its turns' numbers or times, or else of its rows."""
    logs: dict[str, list[Node]] = {}
    for record, number in records:
        try:
            if record.problem:
                raise RowError(record.problem)
            fields = by_role(record.fields)
            turn = turn_of(record.fields, fields.get("role"), fields.get("utterance"))
            conversation = identity(read.required(fields, "conversation_id"))
            logs.setdefault(conversation, []).append(Node(turn, None, record.origin, number, fields))
        except RowError as problem:
            yield Record({}, record.origin, str(problem)), number
    placed = [(nodes, _places(nodes)) for nodes in sorted(logs.values(), key=lambda nodes: nodes[-1].number)]
    ends = [(places[0], places[-1]) for _, places in placed]
    is_newest_first = sum(first > last for first, last in ends) > sum(first < last for first, last in ends)
    for nodes, places in placed:
        ordered = _in_order(nodes, places, is_newest_first)
        if _repeats(ordered) > _repeats(nodes):  # the column may be something else, such as a duration
            row = dialogue_of(nodes) | {REMARK: _DISAGREES}
        elif places[0] == places[-1] and _seems_out_of_order(ordered):
            row = dialogue_of(ordered) | {REMARK: _MAY_BE_OUT_OF_ORDER}
        else:
            row = dialogue_of(ordered)
        yield nodes[-1].as_row(row)


def _places(nodes: list[Node]) -> list[list[float]]:
    """Give each message its number and its time, leaving out either unless all of the messages have one."""
    columns = [[_place(node.fields.get(role)) for node in nodes] for role in ORDER]
    whole = [[it for it in column if it is not None] for column in columns if None not in column]
    return [[column[index] for column in whole] for index in range(len(nodes))]


def _place(value: object) -> float | None:
    if (found := read.number(value)) is not None:
        return found
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def _in_order(nodes: list[Node], places: list[list[float]], is_newest_first: bool) -> list[Node]:
    ordered: list[Node] = []
    for _, indexes in groupby(sorted(range(len(nodes)), key=places.__getitem__), key=places.__getitem__):
        tied = [nodes[index] for index in indexes]  # a question may share its number with its answer
        ordered += reversed(tied) if is_newest_first and role_of(tied[0].turn["role"]) == "assistant" else tied
    return ordered


def _repeats(nodes: list[Node]) -> int:
    return sum(first.turn["role"] == second.turn["role"] for first, second in pairwise(nodes))


def _seems_out_of_order(nodes: list[Node]) -> bool:
    """Tell an answer that comes first from a greeting: a question comes last, or the times say nothing."""
    speakers = [role for node in nodes if (role := role_of(node.turn["role"])) in ("user", "assistant")]
    has_order = any(role in nodes[0].fields for role in ORDER)
    return speakers[:1] == ["assistant"] and (has_order or speakers[-1] == "user")
