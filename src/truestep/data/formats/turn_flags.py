"""Obeys the fields of a turn that say whether to train it, and names those that only might."""

from collections.abc import Iterator, Mapping

from truestep.config.roles import ALIASES, columns_flag, ignored_columns, normal
from truestep.data.formats.content import Message
from truestep.data.formats.fields import number
from truestep.data.formats.flags import (
    ORDERS,
    WEIGHTS,
    flag_meaning,
    may_be_about_training,
    plain_name,
    says_nothing,
    truth,
)
from truestep.data.formats.messages import REASONING_KEYS, STATED_REASONING, is_part_of

_NO_FLAGS = frozenset({"role", "content", "weight", "name", "tool_calls", "tool_call_id"})
_DETAILS = ("train_detail", "training_detail")


def weigh_turn(turn: Message, chosen: Mapping[str, str], *, obeys_verdicts: bool) -> Iterator[str]:
    """Fold the turn's flags into its `weight`, in place. Yields what the user should be told."""
    ignored, is_answer = set(map(normal, ignored_columns(chosen))), turn["role"] == "assistant"
    for key, value in list(turn.items()):
        if is_answer and key not in REASONING_KEYS and normal(key) in ALIASES["reasoning"] and isinstance(value, str):
            yield from _settle_thought(turn, key, chosen, is_ignored=normal(key) in ignored)
            continue
        if key in _NO_FLAGS or key in REASONING_KEYS or normal(key) in ignored or says_nothing(value):
            continue
        factor = _weight_of_all_parts(value, len(turn["content"])) if key in _DETAILS else None
        meaning = flag_meaning(key, [value], beside_an_answer=is_answer and obeys_verdicts)
        if meaning is not None:
            factor = float(truth(value) == meaning)
        if factor is not None:
            turn["weight"] = turn.get("weight", 1) * factor
            del turn[key]
            if not factor and key not in _DETAILS and plain_name(key) not in ORDERS:
                yield f"an answer is not trained, as its {key!r} says ({columns_flag(chosen, ignore=key)} trains it)"
        elif key in _DETAILS:
            yield (
                "a turn's flags ask to train only a part of it, which is not obeyed: all of an answer is trained "
                f"({columns_flag(chosen, ignore=key)} silences this)"
            )
        elif may_be_about_training(key, [value], beside_an_answer=is_answer):
            yield (
                f"a turn's {key!r:.40} may say whether or how much to train it, but is not obeyed "
                f"(a turn's 'weight' is, and {columns_flag(chosen, ignore=key)} silences this)"
            )


def _settle_thought(turn: Message, key: str, chosen: Mapping[str, str], *, is_ignored: bool) -> Iterator[str]:
    """Say what becomes of reasoning under a name such as `thought`, which no template reads."""
    thought, ignoring = turn.pop(key), columns_flag(chosen, ignore=key)
    if turn.get(STATED_REASONING) == thought:
        if is_ignored:
            del turn[STATED_REASONING]
        else:
            yield f"a turn's {key!r} is trained as its reasoning ({ignoring} leaves it out)"
    elif not is_ignored and not any(is_part_of(thought, turn.get(it)) for it in ("content", *REASONING_KEYS)):
        yield f"a turn's {key!r} may hold reasoning, but is not trained ({ignoring} silences this)"


def _weight_of_all_parts(details: object, length: int) -> float | None:
    """Return the weight that the flags on a turn's parts give them all, or None if they differ."""
    if not isinstance(details, list) or not all(isinstance(part, Mapping) for part in details):
        return None
    weights = set(map(_weight_of_part, details))
    spans = [(number(part.get("begin_offset")), number(part.get("end_offset"))) for part in details]
    covered = [end - start + 1 for start, end in spans if start is not None and end is not None]
    if covered and sum(covered) < length:
        weights.add(0)  # of what no span names
    return weights.pop() if len(weights) == 1 else None


def _weight_of_part(part: Mapping[str, object]) -> float | None:
    weight = 1.0
    for key, value in part.items():
        if (found := number(value)) is None or found < 0:
            return None
        weight *= found if key in WEIGHTS else bool(found) == ORDERS[key] if key in ORDERS else 1
    return weight
