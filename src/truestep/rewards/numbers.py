"""Finds the number that a text gives as its answer."""

import re
from fractions import Fraction

# Bounded, since a model may write thousands of digits or a vast exponent, which would take long to convert.
_PLAIN = r"(?:(?:\d{1,3}(?:,\d{3}){1,100}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})(?:[eE][+-]?\d{1,3})?"
_NUMBER = re.compile(
    rf"""(?<!\d)(?:(?<![\w)}}\]%])(?P<minus>-)[$€£]?)?  # after a word or a number, it is a dash or a subtraction
    (?:
        (?:(?P<whole>\d{{1,300}})\ ?)?\\frac\{{(?P<top>-?{_PLAIN})\}}\{{(?P<bottom>-?{_PLAIN})\}}
        | (?P<value>{_PLAIN})(?:\ ?/\ ?(?P<divisor>{_PLAIN}))?
    )(?!\d)""",
    re.VERBOSE,
)
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", r",\!": ",", r"\$": "$", r"\dfrac": r"\frac", r"\tfrac": r"\frac"}
_VARIABLE = r"|\d[a-z](?![a-z\d+-])|\b[a-z] ?[-+*]|[-+*] ?[a-z]\b"
_WITHOUT_LATEX = r"|[√π∞±]|\bpi\b|(?:sqrt|log|ln|sin|cos|tan|exp)\("
_NUMBERED_HEADING = re.compile(r"\d+[.):] +\S")
_EXPRESSION = re.compile(
    r"\\(sqrt|pi|log|ln|sin|cos|tan|infty|pm)(?![a-z])|\^(?!\{?\\circ)|\d!" + _VARIABLE + _WITHOUT_LATEX
)
_SHORT_FRACTION = re.compile(r"\\frac ?(\d)(\d)")
_THIN_SPACE = re.compile(r"(?<=\d)\\,(?=\d{3}(?!\d))")
_POWER_OF_A_UNIT = re.compile(r"(\\(?:text|mathrm)\{[a-z ]{1,30}\})\^(?:[23]|\{[23]\})")
_LATEX = re.compile(r"\\(?:text|begin|end)\w*\{[^{}]*\}|\\[a-zA-Z]+|\b[a-z]+\(")
_MARK = re.compile(r"####|\\boxed\{")
_WORD = re.compile(r"[^\W\d_]{3}|[^\x00-\u2e7f]")  # Chinese and Japanese words are shorter


def wanted_number(text: str) -> Fraction | None:
    r"""Read a reference answer. One without words is read as a box is, or else 2 would do for `\sqrt{2}`."""
    if _MARK.search(text) or _WORD.search(_LATEX.sub(" ", text)):
        return last_number(text)
    return _only_number(_spelt_usually(text))


def last_number(text: str) -> Fraction | None:
    r"""Read the number in the last `\boxed{}`, or else the first after the last `####`, or else the text's last."""
    if (boxed := _last_box(text := _spelt_usually(text))) is not None:
        return _only_number(boxed)
    # Lines such as `#### Step 2` and `#### 2. Add them` are headings.
    after = text.rpartition("####")[2].lstrip(" \n*$€£")
    if "####" in text and (marked := _NUMBER.match(after)) and not _NUMBERED_HEADING.match(after):
        return _value(marked)
    found = list(_NUMBER.finditer(text))
    return _value(found[-1]) if found else None


def _spelt_usually(text: str) -> str:
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = _POWER_OF_A_UNIT.sub(r"\1", _THIN_SPACE.sub(",", text))
    return _SHORT_FRACTION.sub(r"\\frac{\1}{\2}", text)


def _only_number(text: str) -> Fraction | None:
    found = list(_NUMBER.finditer(text := text.rpartition("=")[2]))
    return _value(found[0]) if len(found) == 1 and not _EXPRESSION.search(text) else None


def _last_box(text: str) -> str | None:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if opening else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:place]
    return None


def _value(found: re.Match[str]) -> Fraction | None:
    parts = found["whole"] or "0", found["top"] or found["value"], found["bottom"] or found["divisor"] or "1"
    whole, top, bottom = (Fraction(it.replace(",", "")) for it in parts)
    return (whole + top / bottom) * (-1 if found["minus"] else 1) if bottom else None
