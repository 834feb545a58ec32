"""The names and values of fields that say whether, or how much, to train a row or a turn."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from truestep.config.roles import normal
from truestep.data.formats.fields import number


def _meaning(**names: str) -> dict[str, bool]:
    return {name: side == "trains" for side, listed in names.items() for name in listed.split()}


WEIGHTS = frozenset({"weight", "loss_weight", "loss_scale", "sample_weight", "example_weight", "train_weight"})
ORDERS = _meaning(
    trains="train training trainable do_train should_train train_on use_for_training loss compute_loss has_loss "
    "output_with_loss loss_mask step_loss_mask keep include",
    drops="masked is_masked skip ignore exclude excluded discard no_train do_not_train no_loss",
)
"""Fields that speak of training itself, each with whether a true value means that it is trained."""
VERDICTS = _meaning(
    trains="kto_tag kto_label desirable is_desirable good is_good thumbs thumb thumbs_up thumb_up liked approved "
    "is_approved review_result feedback user_feedback vote",
    drops="undesirable bad is_bad thumbs_down thumb_down disliked deleted is_deleted",
)
"""Fields that judge an answer. Beside plain text or a pair, they may mean something else."""
_VAGUE = ("label", "rating", "reaction")
"""These are verdicts only if their values are plain: 0 and 1 may be classes or scores."""

_PLAIN_VALUES = _meaning(
    trains="true up thumbs_up thumb_up 👍 good like liked upvote desirable",
    drops="false down thumbs_down thumb_down 👎 bad dislike disliked downvote undesirable",
)
_VALUES = _PLAIN_VALUES | _meaning(
    trains="yes y t on positive pass correct approved accepted chosen preferred",
    drops="no n f off negative fail incorrect wrong rejected",
)
_TELLING_WORDS = re.compile(
    r"(?:^|_)(?:weights?|loss|mask(?:s|ed)?|train(?:ed|ing)?|score|rating|reward|rank|quality|feedback|(?:up|down)?votes?"
    r"|thumbs?|stars|(?:in)?correct(?:ness)?|(?:in)?valid|verified|approved|accepted|flagged|deleted|skip|keep|good|bad"
    r"|helpful(?:ness)?|passed|success|prefer(?:red|ence)|importance|label|status|chosen|rejected)(?:_|$)"
)


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """Normalise a name, and part the words of one like `isGood`."""
    return normal(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)))


def truth(value: object) -> bool | None:
    """Read a yes or a no, however it is spelt. Any other value gives None."""
    if (found := number(value)) is not None:
        return found == 1 if found in (1, 0, -1) else None
    return _VALUES.get(_word(value))


def flag_meaning(name: object, values: Sequence[object], *, beside_an_answer: bool) -> bool | None:
    """Return the truth under which a field has its row or turn trained, or None if it is not surely a flag."""
    name = plain_name(name)
    if name in _VAGUE:
        return True if beside_an_answer and all(_word(value) in _PLAIN_VALUES for value in values) else None
    meaning = ORDERS.get(name, VERDICTS.get(name) if beside_an_answer else None)
    return meaning if meaning is not None and None not in map(truth, values) else None


def may_be_about_training(name: object, values: Collection[object]) -> bool:
    """Tell whether a field that is not obeyed looks as if it might have to be."""
    name = plain_name(name)
    if name in ("mask", "masks") and all(_word(value) in ("user", "user_system", "system_user") for value in values):
        return False  # NeMo's way to say that only the answers are trained
    if name in WEIGHTS or name in ORDERS or re.search(r"(^|_)(weights|mask|train_detail|training_detail)$", name):
        return name != "attention_mask"
    if objects := [value for value in values if isinstance(value, Mapping)]:  # such as `metadata`
        inner = ((key, it) for key, it in objects[0].items() if it is not None and not isinstance(it, Mapping))
        return name in VERDICTS or any(may_be_about_training(key, [it]) for key, it in inner)
    if name not in VERDICTS and name not in _VAGUE and not _TELLING_WORDS.search(name):
        return False
    if re.search(r"_(chosen|rejected)|(chosen|rejected)_", name) and not name.startswith(("is_", "was_")):
        return False  # the scores by which a pair was made
    numbers = {it for value in values if (it := number(value)) is not None}
    if "label" in name and len(numbers) > 2 and all(map(float.is_integer, numbers)):
        return False  # classes
    return 2 * sum(number(value) is not None or truth(value) is not None for value in values) >= len(values)


def _word(value: object) -> str:
    is_boolean = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
    if is_boolean and not getattr(value, "ndim", 0):
        return "true" if value else "false"
    return plain_name(value) if isinstance(value, str) and len(value) < 20 else ""
