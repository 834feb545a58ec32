"""Tokenises the data of `truestep inspect`, and prints it."""

import json
import os
import pkgutil
import re
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from truestep.cli.job import Job
from truestep.cli.methods import METHODS
from truestep.config.distillation import DistillationConfig
from truestep.data.examples import Example, TokenSequence
from truestep.data.formats.labels import LABEL
from truestep.data.formats.rankings import MARGIN
from truestep.data.reading.tables import Table
from truestep.data.sets import ExampleSet
from truestep.models.precision import Precision
from truestep.rollout.reward_calls import KEYWORDS, WITHHELD
from truestep.tasks.rewards.objective import ranks_of
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tasks.teaching.teacher import teacher_source
from truestep.tasks.teaching.vocabulary import check_vocabulary
from truestep.tracking.console import printable

_BAR_WIDTH, _SHOWN_CHARACTERS = 40, 1200
_VALUES = reprlib.Repr()
_VALUES.maxstring = _VALUES.maxother = 200
_COUNTS = {
    "rows": "Rows",
    "bad_rows": "  bad, and skipped",
    "dropped_rows": "  with nothing to train",
    "cut_rows": "  cut to max_length",
    "split_rows": "  split at max_length",
    "empty_answer_rows": "  with an empty answer",
    "identical_rows": "  with chosen = rejected",
    "overlap_rows": "  with a prompt in train",
    "examples": "Examples",
    "desirable_rows": "  labelled good",
    "undesirable_rows": "  labelled bad",
    "images": "Images",
    "tokens": "Tokens",
}
_NOT_SHOWN = {
    **dict.fromkeys(("sft", "kto", "distill"), ("identical_rows",)),
    "dpo": (),
    "reward": ("cut_rows", "split_rows"),
}
_NOT_PASSED = ("prompt", WITHHELD, *KEYWORDS)
_OF_ANSWERS = ("cut_rows", "split_rows", "empty_answer_rows", "identical_rows")


def inspect(job: Job, train_rows: Table, eval_rows: Table | None, example_count: int, *, as_json: bool) -> None:
    model = CausalLM(
        job.model, None, job.settings, Precision(torch.device("cpu")), as_classifier=job.command == "reward"
    )
    if isinstance(job.settings, DistillationConfig) and job.settings.teacher_model_name_or_path:
        check_vocabulary(model.sources[0], model.tokenizer, teacher_source(None, job.settings, torch.device("cpu")))
    tokenised: Callable[..., ExampleSet] = pkgutil.resolve_name(METHODS[job.command].tokenised)
    sets = {train_rows.name: tokenised(model.tokenising, job.settings, train_rows, "--data", "train")}
    if eval_rows is not None:
        sets[f"{eval_rows.name} (eval)"] = tokenised(model.tokenising, job.settings, eval_rows, "--eval_data", "eval")
    try:
        if as_json:
            _print_json(sets[train_rows.name], job.command)
        else:
            _show(sets, job.command, model.tokenizer, example_count)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`, which has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_json(examples: ExampleSet, method: str) -> None:
    for index in range(examples.count or 0):
        [example] = examples.fetch([index])
        # A sequence's first token is never trained, since nothing comes before it.
        sequences = [
            {"input_ids": it.ids.tolist(), "trained": [0, *it.trained[1:].astype(int).tolist()]}
            | ({} if it.weights is None else {"weights": it.weights.tolist()})
            | ({"images": [[image.start, image.end] for image in it.images]} if it.images else {})
            for it in example.sequences
        ]
        print(json.dumps({"row": example.row or None, "sequences": sequences} | _verdict(example, method)))


def _verdict(example: Example, method: str) -> dict[str, Any]:
    """Give what a loss or a reward function reads of an example besides its tokens."""
    if example.is_prompt:
        return {"columns": list(map(str, example.source or ()))}
    if method == "kto":
        return {"label": bool(example.fields[LABEL])}
    if method == "reward":
        return {"ranks": [1 + it for it in ranks_of(example)], "margin": example.fields.get(MARGIN, 0)}
    return {}


def _labels(example: Example, method: str) -> list[str]:
    """Say what each of an example's sequences is."""
    count, verdict = len(example.sequences), _verdict(example, method)
    if method == "kto":
        return ["good" if verdict["label"] else "bad"] * count
    if method == "reward":
        margin = f", margin {verdict['margin']:g}" if verdict["margin"] else ""
        return [f"rank {it} of {count}{margin}" for it in verdict["ranks"]]
    if method == "dpo":
        return ["chosen", "rejected"]
    return [f"sequence {n + 1} of {count}" for n in range(count)] if count > 1 else [""]


def _show(sets: Mapping[str, ExampleSet], method: str, tokenizer: PreTrainedTokenizerBase, example_count: int) -> None:
    """Print the figures of each set, and examples from all over the first."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    is_unicode = console.encoding.startswith("utf")
    opening, closing, block = "⟦⟧█" if is_unicode else ("[[", "]]", "#")

    def write(text: Text | str, style: str | None = None) -> None:
        text = Text(printable(text)) if isinstance(text, str) else text
        console.print(text if is_unicode else text.plain.encode("ascii", "backslashreplace").decode(), style=style)

    for name, examples in sets.items():
        assert examples.summary is not None
        write(name, "bold")
        for line in (*_figures(examples.summary, method), "", *_histogram(examples.summary["lengths"], block), ""):
            write(line)

    if shown := next(iter(sets.values())).sample(example_count):
        is_whole = method == "reward" or shown[0].is_prompt
        heading = (
            "Each text is scored as a whole." if is_whole else f"Trained tokens are between {opening} and {closing}."
        )
        write("The model writes what follows each prompt." if shown[0].is_prompt else heading)
    for example in shown:
        for label, sequence in zip(_labels(example, method), example.sequences, strict=True):
            place = f"{example.origin}, {label}" if label else example.origin
            if is_whole:
                write(f"\n{place}: {len(sequence):,} tokens", "bold")
                write(next(_stretches(TokenSequence(sequence.ids, [False] * len(sequence)), tokenizer))[0])
                for name, value in (example.source or {}).items() if method != "distill" else ():
                    if name not in _NOT_PASSED:
                        write(f"  {name} = {_VALUES.repr(value)}", "dim")
                continue
            write(f"\n{place}: {len(sequence):,} tokens, {sequence.trained_count:,} trained", "bold")
            parts = (
                (f"{opening}{text}{closing}", "green") if is_trained else (text, "dim")
                for text, is_trained in _stretches(sequence, tokenizer)
            )
            write(Text.assemble(*parts))


def _figures(summary: dict[str, Any], method: str) -> Iterator[str]:
    tokens, trained, saved = summary["tokens"], summary["trained_tokens"], summary["tokens"] - summary["tree_tokens"]
    yield f"Format: {summary['format']}, for {METHODS[method].title}"
    is_whole = method == "reward" or not trained  # as prompts are
    for key, label in _COUNTS.items():
        if key in summary and key not in (_NOT_SHOWN[method] if trained else _OF_ANSWERS):
            label = "  dropped" if key == "dropped_rows" and is_whole else label  # for their length too
            yield f"{label:<26}{summary[key]:>14,}"
    if not is_whole:
        yield f"{'  trained':<26}{trained:>14,}  {trained / tokens:.0%}"
    yield f"{'  saved by the tree':<26}{saved:>14,}  {saved / tokens:.0%}"
    if "columns" in summary and method != "distill":
        others = [repr(it) for it in summary["columns"] if it not in _NOT_PASSED]
        yield f"Columns for the reward functions: {', '.join(others) or 'none'}"
    if summary.get("is_weighted"):
        yield "The data weights the losses of some tokens. --json shows by how much."


def _histogram(lengths: dict[str, Any], block: str) -> Iterator[str]:
    width, counts = lengths["bin_width"], lengths["counts"]
    yield "Sequences by length in tokens"
    first = next(place for place, count in enumerate(counts) if count)
    for place, count in enumerate(counts[first:], first):
        span = f"{place * width + 1}-{(place + 1) * width}" if width > 1 else str(place + 1)
        yield f"{span:>13} {count:>10,} {block * -(-count * _BAR_WIDTH // max(counts))}".rstrip()


def _stretches(sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, bool]]:
    """Decode the trained and untrained stretches, each in context: alone, one may lose its leading space."""
    ids, end, before = sequence.ids.tolist(), 0, ""
    for is_trained, run in groupby([False, *sequence.trained[1:].tolist()]):
        end += len(list(run))
        if tokenizer is None:
            whole = " ".join(map(str, ids[:end]))
        else:
            whole = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text, before = whole[len(before.rstrip("\ufffd") if not whole.startswith(before) else before) :], whole
        if sequence.images:  # which have hundreds of tokens, all alike
            text = re.sub(r"(<[^<>]+>)\1{3,}", lambda it: f"[{it[0].count(it[1])} times {it[1]}]", text)
        if (hidden := len(text) - _SHOWN_CHARACTERS) > 50:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [... {hidden:,} characters ...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        yield printable(text), is_trained
