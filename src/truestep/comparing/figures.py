"""From what the models made of each row to its figures, their totals, and the order from worst to best."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from truestep.comparing.intervals import Estimate, Sample, difference, difference_of_shares, share_of
from truestep.comparing.rows import Row, is_match
from truestep.comparing.subject import Outcome, Rated, Subject
from truestep.data.rows import row_count
from truestep.tasks.pairs.terms import TIE_MARGIN

log = logging.getLogger(__name__)

_BETTER = {"loss": -1, "bits_per_byte": -1, "rejected_loss": 0, "margin": 0}
"""Which way a figure improves, if it is not upwards. A margin also grows with a model's mere confidence."""
_PER_TOKEN = ("loss", "token_accuracy", "rejected_loss")
_WORST_BY = (
    *("reward", "exact_match", "reward_margin", "preference_accuracy", "margin"),
    *("bits_per_byte", "loss", "rejected_loss"),
)
_CHANCE = {"reward_accuracy": 0.5}


class Figure(NamedTuple):
    value: float
    weight: float = 1.0


Figures = dict[str, Figure]


@dataclass
class Result:
    """A row, and for the model and then any baseline: what it made of it, its figures, and whether it has seen it."""

    row: Row
    outcomes: list[Outcome]
    figures: list[Figures]
    trained_on: list[bool | None]
    implicit_rewards: tuple[list[float], list[float]] | None = None
    """Those of DPO and KTO, with the baseline as the reference: of the good answers, and of the bad ones."""

    @property
    def joint(self) -> Figures:
        """The figures that take both models. A tie is half right, or an unchanged model would count as worse."""
        if self.implicit_rewards is None:
            return {}
        margin = sum(self.implicit_rewards[0]) - sum(self.implicit_rewards[1])
        accuracy = 0.5 if abs(margin) <= TIE_MARGIN else int(margin > 0)
        return {"reward_accuracy": Figure(accuracy), "reward_margin": Figure(margin)}

    @property
    def badness(self) -> tuple[float, ...]:
        """Order rows by how far the model falls behind the baseline, or without one by its own figures."""
        own, *others = self.figures
        gaps = {name: it.value - sum(other.get(name, it).value for other in others) for name, it in own.items()}
        gaps |= {name: it.value for name, it in self.joint.items()}
        bad = (gaps.get(name, 0) * -(_BETTER.get(name) or 1) for name in _WORST_BY)
        return tuple(math.inf if math.isnan(it) else it for it in bad)

    def as_json(self) -> dict[str, Any]:
        row, line = self.row, dict[str, Any](row=self.row.number - 1, loss=None, baseline_loss=None)
        line |= {"line": row.line, "source": row.origin} | ({} if row.label is None else {"label": row.label})
        sides = zip(("", "baseline_"), self.figures, self.outcomes, self.trained_on, strict=False)
        for prefix, figures, outcome, is_seen in sides:
            own: dict[str, Any] = {name: it.value for name, it in figures.items()} | {"trained_on": is_seen}
            if counted := figures.get("token_accuracy") or figures.get("rejected_loss"):
                # A thumb down has a loss of its own too, though that is no part of the total.
                own |= {"loss": own.get("loss", counted.value), "tokens": counted.weight}
            if outcome.answer is not None:
                own |= {"answer": outcome.answer, "is_cut_off": outcome.is_truncated}
                line["expected"] = row.expected
            line |= {prefix + name: it for name, it in own.items()}
        line |= {name: it.value for name, it in self.joint.items()}
        return {name: None if isinstance(it, float) and not math.isfinite(it) else it for name, it in line.items()}


class Total(NamedTuple):
    name: str
    rows: int
    means: tuple[float, ...]
    """The model's and any baseline's. A figure that takes both has neither."""
    estimate: Estimate | None = None
    """Of the difference, or of the figure that takes both models."""

    @property
    def verdict(self) -> str:
        """Say no more than the interval supports."""
        if not (self.estimate and self.estimate.interval):
            return "too few rows to tell" if self.estimate else ""
        (low, high), even = self.estimate.interval, _CHANCE.get(self.name, 0)
        if not (way := (low > even + TIE_MARGIN) - (high < even - TIE_MARGIN)):
            return "no clear difference"
        if not (better := _BETTER.get(self.name, 1)):
            return "higher" if way > 0 else "lower"
        return "better" if way == better else "worse"


def results_of(
    rows: Mapping[int, Row], subjects: Sequence[Subject], marks: Sequence[Mapping[int, bool | None]], beta: float
) -> list[Result]:
    results = []
    for number, row in rows.items():
        outcomes = [it.outcomes[number] for it in subjects]
        figures = [_figures(row, it, subjects[0].method) for it in outcomes]
        results.append(Result(row, outcomes, figures, [it[number] for it in marks]))
    if len(subjects) > 1 and subjects[0].method not in ("reward", "grpo"):
        for result in _comparable(results, *subjects):
            result.implicit_rewards = _implicit_rewards(result, beta) if subjects[0].method != "sft" else None
    if count := sum(not all(math.isfinite(it.value) for its in one.figures for it in its.values()) for one in results):
        log.warning(f"In {row_count(count)}, a figure is not finite, and so neither is its total.")
    return results


def totals_of(results: Sequence[Result]) -> Iterator[Total]:
    """Average each figure. Where the baseline has it too, only the rows count in which both do."""
    names = dict.fromkeys(name for it in results for name in it.figures[0])
    for name in sorted(names, key=lambda it: it not in ("loss", "token_accuracy")):
        having = [[its[name] for its in it.figures if name in its] for it in results if name in it.figures[0]]
        having = [it for it in having if len(it) > 1] or having
        samples = list(map(_sample, zip(*having, strict=True)))
        subtract = difference_of_shares if all(it.is_yes_or_no for it in samples) else difference
        gap = subtract(*samples) if len(samples) > 1 else None
        yield Total(name, len(having), tuple(it.mean for it in samples), gap)
    if not (rewards := [it.implicit_rewards for it in results if it.implicit_rewards]):
        return
    accuracies = np.array([it.joint["reward_accuracy"].value for it in results if it.implicit_rewards])
    yield Total("reward_accuracy", len(rewards), (), share_of(accuracies))
    sides = [
        _sample([Figure(sum(it) / max(len(it), 1), len(it)) for it in side]) for side in zip(*rewards, strict=True)
    ]
    if all(np.count_nonzero(it.weights) > 1 for it in sides):  # thumbs may all point one way
        yield Total("reward_margin", len(rewards), (), difference(*sides))


def _sample(figures: Sequence[Figure]) -> Sample:
    return Sample(*np.array(figures, dtype=np.float64).T)


def _figures(row: Row, outcome: Outcome, method: str) -> Figures:
    found = _of_rewards(outcome.rated) if method == "reward" else _of_tokens(outcome.rated, is_pair=method == "dpo")
    if outcome.answer is not None and row.expected is not None:
        found["exact_match"] = Figure(int(is_match(outcome.answer, row.expected)))
    return found | {name: Figure(it) for name, it in outcome.rewards.items()}


def _of_tokens(rated: Sequence[Rated], *, is_pair: bool) -> Figures:
    found, good, bad = {}, [it for it in rated if not it.rank], [it for it in rated if it.rank]
    if count := sum(len(it.scores) for it in good):
        found["loss"] = Figure(-_log_prob(good) / count, count)
        found["token_accuracy"] = Figure(sum(it.hits for it in good) / count, count)
    if count := sum(len(it.scores) for it in bad):
        found["rejected_loss"] = Figure(-_log_prob(bad) / count, count)
    if is_pair and rated:
        margin = _log_prob(good) - _log_prob(bad)
        found |= {"preference_accuracy": Figure(int(margin > TIE_MARGIN)), "margin": Figure(margin)}
    return found


def _of_rewards(rated: Sequence[Rated]) -> Figures:
    """Compare each answer with every worse one, as the training of a reward model does."""
    leads = np.array(
        [_log_prob([one]) - _log_prob([other]) for one in rated for other in rated if one.rank < other.rank]
    )
    if not len(leads):
        return {}
    values = {"loss": np.logaddexp(0, -leads), "preference_accuracy": leads > TIE_MARGIN, "margin": leads}
    return {name: Figure(float(it.mean())) for name, it in values.items()}


def _log_prob(rated: Sequence[Rated]) -> float:
    return sum(float(it.scores.sum(dtype=np.float64)) for it in rated)


def _implicit_rewards(result: Result, beta: float) -> tuple[list[float], list[float]]:
    found: tuple[list[float], list[float]] = [], []
    for ours, theirs in zip(*(it.rated for it in result.outcomes), strict=False):
        found[ours.rank].append(beta * (_log_prob([ours]) - _log_prob([theirs])))
    return found


def _comparable(results: Sequence[Result], model: Subject, baseline: Subject) -> list[Result]:
    """Take from the baseline each figure that does not mean what the model's does. Return the rows that both scored."""
    both, are_tokens_alike, tokenizers = [], True, [it.lm.tokenizer for it in (model, baseline)]
    if any(it is None for it in tokenizers):  # so the rows are tokens
        tokenizers = [None, None]
    for result in results:
        ours, theirs = result.outcomes
        is_alike = _targets(ours, tokenizers[0]) == _targets(theirs, tokenizers[1])
        if is_alike or (theirs.rated and not (_may_be_cut(ours, model) or _may_be_cut(theirs, baseline))):
            both.append(result)
            are_tokens_alike &= is_alike
        else:
            result.figures[1] = {name: it for name, it in result.figures[1].items() if name == "exact_match"}
    if left := len(results) - len(both):
        log.warning(f"No loss is compared in {row_count(left)}, which the baseline drops or cuts elsewhere.")
    if not are_tokens_alike:
        log.warning(
            f"{baseline.name} has another tokenizer or chat template than {model.name}, so its loss per token is not "
            "comparable, and is left out. bits_per_byte is compared in its place."
        )
        for result in results:
            result.figures[1] = {name: it for name, it in result.figures[1].items() if name not in _PER_TOKEN}
        for result in both:
            _add_bits_per_byte(result, model.lm.tokenizer)
    elif any(_contexts(it.outcomes[0]) != _contexts(it.outcomes[1]) for it in both):
        log.warning(
            f"{baseline.name} has another tokenizer or chat template, but is scored on the same trained tokens."
        )
    return both


def _add_bits_per_byte(result: Result, tokenizer: Any) -> None:
    good = [[it for it in outcome.rated if not it.rank] for outcome in result.outcomes]
    texts = (
        tokenizer.decode(it.sequence.ids[it.sequence.targets].tolist(), skip_special_tokens=True) for it in good[0]
    )
    if size := len("".join(texts).encode()):
        for figures, rated in zip(result.figures, good, strict=True):
            figures["bits_per_byte"] = Figure(-_log_prob(rated) / math.log(2) / size, size)


def _targets(outcome: Outcome, tokenizer: Any) -> list[object]:
    """List the trained tokens as text, since two vocabularies may number them differently."""
    ids = [token for it in outcome.rated for token in it.sequence.ids[it.sequence.targets].tolist()]
    return ids if tokenizer is None else tokenizer.convert_ids_to_tokens(ids)


def _contexts(outcome: Outcome) -> list[bytes]:
    return [it.sequence.context.tobytes() for it in outcome.rated]


def _may_be_cut(outcome: Outcome, subject: Subject) -> bool:
    """Tell whether a row reaches `max_length`. Plain text that is split there ends with a shorter piece."""
    is_text = len(outcome.rated) > 1 and all(it.sequence.trained[1:].all() and not it.rank for it in outcome.rated)
    return not is_text and any(len(it.sequence) == subject.args.max_length for it in outcome.rated)
