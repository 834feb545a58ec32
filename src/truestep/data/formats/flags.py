"""The names and values of fields that say whether, or how much, to train a row or a turn."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from truestep.config.roles import normal
from truestep.data.formats.fields import is_empty, number


def _meaning(**names: str) -> dict[str, bool]:
    return {name: side == "trains" for side, listed in names.items() for name in listed.split()}


WEIGHTS = frozenset({"weight", "loss_weight", "loss_scale", "sample_weight", "example_weight", "train_weight"})
ORDERS = _meaning(
    trains="train training trainable do_train should_train train_on use_for_training loss compute_loss has_loss "
    "is_trainable output_with_loss loss_mask step_loss_mask keep include included",
    drops="masked is_masked skip skipped ignore ignored exclude excluded discard discarded no_train do_not_train "
    "no_loss",
)
"""Fields that speak of training itself, each with whether a true value means that it is trained."""
VERDICTS = _meaning(
    trains="kto_tag kto_label desirable is_desirable good is_good thumbs thumb thumbs_up thumb_up liked approved "
    "is_approved review_result feedback user_feedback vote",
    drops="undesirable bad is_bad thumbs_down thumb_down disliked deleted is_deleted",
)
"""Fields that judge an answer. Beside plain text or a pair, they may mean something else."""
_VAGUE = ("label", "labels", "rating", "reaction")
"""These are verdicts only if their values are plain: 0 and 1 may be classes or scores."""

_BOOLEANS = _meaning(trains="true wahr vrai verdadero verdadeiro vero waar", drops="false falsch faux falso onwaar")
"""As spreadsheets export them in each language."""
_THUMBS = _meaning(
    trains="thumbs_up thumb_up 👍 good like liked upvote desirable",
    drops="thumbs_down thumb_down 👎 bad dislike disliked downvote undesirable",
)
_JUDGEMENTS = _THUMBS | _meaning(
    trains="pass passed correct approve approved accept accepted chosen preferred helpful",
    drops="fail failed incorrect wrong reject rejected denied unhelpful not_helpful",
)
"""Values that judge an answer, whatever their field is called."""
_PLAIN_VALUES = _BOOLEANS | _THUMBS | _meaning(trains="up", drops="down")
_VALUES = (
    _PLAIN_VALUES | _JUDGEMENTS | _meaning(trains="yes y t on positive ✓ ✔ ✅", drops="no n f off negative ✗ ✘ ❌")
)
_NO_VERDICTS = frozenset({"none", "null", "nan", "na", "n_a", "-", "unrated", "no_vote", "no_feedback"})
_EMOJI_VARIANTS = "\ufe0f🏻🏼🏽🏾🏿"
_MOST_GRADES = 6  # a field with more distinct values is no scale of quality

_TELLING_WORDS = re.compile(
    r"(?:^|_)(?:[a-z]*weights?|weighting|loss|mask(?:s|ed)?|train(?:ed|ing|able)?|score|rating|reward|advantage|rank|kto"
    r"|quality|feedback|verdict|(?:up|down)?votes?|thumbs?|stars|(?:in)?correct(?:ness)?|(?:in)?valid|verified|approved"
    r"|accepted|flagged|deleted|good|bad|helpful(?:ness)?|passed|success|prefer(?:red|ence)|importance|label|status"
    r"|chosen|rejected)(?:_|$)"
)
# `skip_row` is about the row, and `skip_formatting` is not.
_OF_THE_ROW = r"(?:_(?:row|this|it|example|sample|turn|message|answer|response|flag|(?:for|in|from|by)_\w+))?$"
_WANTED = re.compile(
    r"(?:^|_)(?:use|used|usable|useful|enabled?|active|select(?:ed)?|keep|kept|included?|learn|supervised?|liked?"
    r"|upvoted|ok|okay|positive|safe|accept|acceptable|approve|accurate|pass|clean)" + _OF_THE_ROW
)
_UNWANTED = re.compile(
    r"(?:^|_)(?:drop(?:ped)?|removed?|deleted?|skip(?:ped)?|ignored?|excluded?|discard(?:ed)?|omit(?:ted)?|disabled?"
    r"|filtered(?:_out)?|hidden|disliked?|downvoted|negative|wrong|incorrect|invalid|bad|reject(?:ed)?|flagged|failed"
    r"|unhelpful|unsafe|toxic|harmful|spam|hallucinat(?:ed|ion)|low_quality)" + _OF_THE_ROW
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


def is_a_judgement(value: object) -> bool:
    """Tell whether a value means good or bad by itself, whatever its field is called."""
    return _word(value) in _JUDGEMENTS


def says_nothing(value: object) -> bool:
    """Tell whether a flag's value is empty, or a word for that."""
    return is_empty(value) or _word(value) in _NO_VERDICTS


def flag_meaning(name: object, values: Sequence[object], *, beside_an_answer: bool) -> bool | None:
    """Return the truth under which a field has its row or turn trained, or None if it is not surely a flag."""
    name = plain_name(name)
    if name in _VAGUE:
        return True if beside_an_answer and all(_word(value) in _PLAIN_VALUES for value in values) else None
    meaning = ORDERS.get(name, VERDICTS.get(name) if beside_an_answer else None)
    return meaning if meaning is not None and None not in map(truth, values) else None


@lru_cache(maxsize=4096)
def likely_meaning(name: object) -> bool | None:
    """Guess from a field's name the truth under which its row is wanted."""
    name = plain_name(name)
    if re.search(r"(response|answer)_?[ab012]_", name):
        return None  # it is about one side of a pair
    guess = False if _UNWANTED.search(name) else True if _WANTED.search(name) else None
    return ORDERS.get(name, VERDICTS.get(name, guess))


def may_be_about_training(name: object, values: Collection[object], *, beside_an_answer: bool = True) -> bool:
    """Tell whether a field that is not obeyed looks as if it might have to be."""
    name = plain_name(name)
    if name in ("mask", "masks") and all(_word(value) in ("user", "user_system", "system_user") for value in values):
        return False  # NeMo's way to say that only the answers are trained
    if name in WEIGHTS or name in ORDERS or re.search(r"(^|_)(weights|mask|train_detail|training_detail)$", name):
        return name != "attention_mask"
    if objects := [value for value in values if isinstance(value, Mapping)]:  # such as `metadata`
        inner: dict[object, list[object]] = {}
        for key, it in (item for each in objects for item in each.items()):
            if not isinstance(it, Mapping) and not says_nothing(it):
                inner.setdefault(key, []).append(it)
        return name in VERDICTS or any(
            may_be_about_training(key, given, beside_an_answer=beside_an_answer) for key, given in inner.items()
        )
    words = set(map(_word, values))
    if beside_an_answer and len(words) <= _MOST_GRADES and not words.isdisjoint(_JUDGEMENTS):
        return True
    if (meaning := likely_meaning(name)) is not None and {not meaning} == set(map(truth, values)) - {meaning}:
        return True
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
    return plain_name(value.rstrip(_EMOJI_VARIANTS)) if isinstance(value, str) and len(value) < 20 else ""
