"""The page of `truestep eval`. It has no script, and all text enters it through `_tag`, which escapes it."""

import html
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from truestep.comparing.figures import Figures, Result
from truestep.comparing.printing import worst_first
from truestep.comparing.subject import Outcome, Rated, Subject
from truestep.comparing.summary import Section, shown
from truestep.errors import InputError
from truestep.tracking.console import printable

_MOST_ROWS, _MOST_TOKENS, _MOST_CHARACTERS = 500, 1000, 5000
_SHADES = (0.5, 1.5, 3, 6)  # the losses at which a shade gets stronger
_OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="truestep eval">
"""
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


class _Markup(str):
    """What `_tag` has made, as opposed to text."""


def check_output(output: str) -> Path:
    """Refuse a path that cannot be written, or that holds anything but an earlier page of this command."""
    path = Path(output).expanduser()
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"--output: {path.parent} is not a folder that can be written to.")
    if os.path.lexists(path) and not _is_ours(path):
        raise InputError(f"--output: {path} exists, and is no page of `truestep eval`. Name a new file.")
    return path


def write_page(page: str, path: Path | None, model: str) -> Path:
    """Write the page to `path`, or else under a new name in the current folder."""
    stem = "eval-" + re.sub(r"[^\w.-]+", "-", os.path.basename(os.path.abspath(os.path.expanduser(model))))[:100]
    names = (Path(f"{stem}-{number}.html" if number > 1 else f"{stem}.html") for number in count(1))
    path = path or next(it for it in names if not os.path.lexists(it))
    try:
        with path.open("w" if _is_ours(path) else "x", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another place with --output.") from None
    return path


def _is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open(encoding="utf-8") as file:
                return file.read(len(_OPENING)) == _OPENING
    return False


def page_of(
    data: str,
    subjects: Sequence[Subject],
    results: Sequence[Result],
    sections: Sequence[Section],
    warnings: Sequence[str],
) -> str:
    title = " against ".join(it.name for it in subjects)
    style = "".join(
        files(package).joinpath(name).read_text(encoding="utf-8")
        for package, name in (("truestep.tracking", "assets/report.css"), ("truestep.comparing", "page.css"))
    )
    body = _tag(
        "main",
        _tag("h1", title),
        _tag("div.faint", f"{data}: {subjects[0].statistics.description}"),
        *(_tag("div.card.caution", it) for it in warnings),
        *(part for it in sections if it.totals for part in (_tag("h2", it.title), _tag("div.card", _totals(it)))),
        _tag("h2", "The rows, the worst first"),
        _tag("p.faint", " ".join(_legend(subjects, results))),
        *(_row(it, subjects) for it in worst_first(results)[:_MOST_ROWS]),
    )
    return f"{_OPENING}{_HEAD}{_tag('title', title)}\n<style>{style}</style>\n{body}\n</html>\n"


def _tag(selector: str, *children: str) -> _Markup:
    """Make an element, such as `div.card`. Only the selector and other elements are taken as markup."""
    name, *classes = selector.split(".")
    inner = "".join(it if isinstance(it, _Markup) else html.escape(printable(it)) for it in children)
    attribute = f' class="{" ".join(classes)}"' if classes else ""
    return _Markup(f"<{name}{attribute}>{inner}</{name}>")


def _totals(section: Section) -> _Markup:
    heads, *lines = section.cells
    rows = [_tag("tr", *(_tag("th", it) for it in heads))]
    for (name, *cells), total in zip(lines, section.totals, strict=True):
        tone = {"better": ".good", "worse": ".bad"}.get(total.verdict, "")
        rows.append(_tag(f"tr{tone}", _tag("th", name), *(_tag("td", it) for it in cells)))
    return _tag("table.facts.totals", *rows)


def _legend(subjects: Sequence[Subject], results: Sequence[Result]) -> Iterator[str]:
    if len(subjects) > 1:
        yield "The first is where the model loses most against the baseline, or gains least."
    if subjects[0].method not in ("reward", "grpo"):
        yield "The stronger a token's shade, the less that model expected it."
    if len(results) > _MOST_ROWS:
        yield f"These are the first {_MOST_ROWS:,} of {len(results):,}; --json prints them all."


def _row(result: Result, subjects: Sequence[Subject]) -> _Markup:
    row, roles = result.row, ("model", "baseline")
    marks = [
        _tag("span.badge", f"the {role} was trained on it")
        for role, it in zip(roles, result.trained_on, strict=False)
        if it
    ]
    turns = [_tag("div.turn", _tag("span.faint", role), _text(text)) for role, text in row.turns]
    if row.expected is not None and subjects[0].method == "grpo":
        turns.append(_tag("div.turn", _tag("span.faint", "expected"), _text(row.expected)))
    sides = [
        _tag(
            "section",
            _tag("div.head", _tag("h3", role), _figures(figures)),
            *_answers(result, outcome, figures, subject),
        )
        for role, figures, outcome, subject in zip(roles, result.figures, result.outcomes, subjects, strict=False)
    ]
    head = _tag("div.head", _tag("span.faint.origin", row.origin), *marks, _figures(result.joint))
    return _tag("article.card", head, *turns, _tag("div.sides", *sides))


def _figures(figures: Figures) -> _Markup:
    numbers = {
        name: it
        for name, it in figures.items()
        if name not in ("exact_match", "preference_accuracy", "reward_accuracy")
    }
    return _tag(
        "span.numbers", *(_tag("span", f"{name} ", _tag("b", shown(name, it.value))) for name, it in numbers.items())
    )


def _answers(result: Result, outcome: Outcome, figures: Figures, subject: Subject) -> Iterator[_Markup]:
    if outcome.answer is not None:
        verdict = []
        if match := figures.get("exact_match"):
            verdict.append(_tag("span.good", "matches") if match.value else _tag("span.bad", "differs"))
        yield _tag("div.label", "its answer, cut off " if outcome.is_truncated else "its answer ", *verdict)
        yield _text(outcome.answer)
    if subject.method == "reward":
        for place, rated in enumerate(outcome.rated):
            yield _tag("div.label", f"rank {rated.rank + 1}, reward {rated.scores[0]:.4f}")
            yield _text(result.row.answers[place] if result.row.answers else f"{len(rated.sequence):,} tokens")
        return
    labels = {"dpo": ("chosen", "rejected"), "kto": ("labelled good", "labelled bad")}.get(
        subject.method, ["the data's answer" if result.row.prompt else "the text"]
    )
    for rank, group in groupby(outcome.rated, lambda it: it.rank):
        tokens = list(islice((it for one in group for it in _tokens(one, subject.lm.tokenizer)), _MOST_TOKENS + 1))
        stretches = groupby(tokens[:_MOST_TOKENS], lambda it: it[1])
        spans = [_tag(f"span.s{shade}", "".join(text for text, _ in alike)) for shade, alike in stretches]
        yield _tag("div.label", labels[rank])
        yield _tag("div.prompt.tokens", *spans, " [...]" * (len(tokens) > _MOST_TOKENS))


def _tokens(rated: Rated, tokenizer: Any) -> Iterator[tuple[str, int]]:
    """Yield each trained token's text and shade. It is decoded after the one before, or it might lose its space."""
    ids, targets, start = rated.sequence.ids.tolist(), rated.sequence.targets.tolist(), None

    def decoded(begin: int, end: int) -> str:
        if tokenizer is None:
            return "".join(f" {it}" for it in ids[begin:end])
        return tokenizer.decode(ids[begin:end], clean_up_tokenization_spaces=False)

    for at, before, shade in zip(targets, [None, *targets], np.digitize(-rated.scores, _SHADES).tolist(), strict=False):
        if before is not None and at > before + 1:
            yield "\n[...]\n", 0
        start = at if start is None else start
        text = decoded(start - 1, at + 1)[len(decoded(start - 1, start)) :]
        if not text.endswith("\ufffd") or at - start > 2:  # or else the rest of its character is to come
            start = None
            yield text, shade


def _text(text: str) -> _Markup:
    if (hidden := len(text) - _MOST_CHARACTERS) > 0:
        text = f"{text[: _MOST_CHARACTERS // 2]} [... {hidden:,} characters ...] {text[-_MOST_CHARACTERS // 2 :]}"
    return _tag("div.prompt", text)
