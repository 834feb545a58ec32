"""The model card. It is made to be public, so of a run it has only numbers, switches and named choices."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from transformers import TrainerState

from truestep.config.base import changed_names, declared_fields
from truestep.config.training import RunArguments
from truestep.config.values import choices_of, kind_of
from truestep.tracking.results import results
from truestep.tracking.run_files import versions
from truestep.tracking.secrets import hidden

CARD = "README.md"
_MARK = "<!-- truestep writes this card anew at each save. Remove this line to keep changes of your own. -->"
_BLANK_FORM = re.compile(rb"# Model Card for Model ID\s+<!--[^>]*-->\s+## Model Details")
_ALWAYS_SHOWN = ("learning_rate", "lr_scheduler_type", "optim", "seed", "max_length", "beta", "loss_type")
_NOT_ABOUT_THE_MODEL = re.compile(
    r"(hub|push|log|logging|save|do|disable_tqdm|use_wandb|overwrite|resume|ddp)(_|$)|.*_to_print$"
)
_A_RESULT = re.compile(r"eval_|test_|train_loss|reward$|rewards/.*/mean$")
_NOT_A_RESULT = re.compile(r"(runtime|_per_second|num_tokens)( \(|$)")
_PATH = re.compile(r"^[/.~]|://|\\|/.*/|\.(jsonl?|[ct]sv|xlsx|parquet|txt|gz)$", re.IGNORECASE)
_OF_AN_ADAPTER = ("peft_type", "r", "lora_alpha", "lora_dropout")

Names = str | Sequence[str] | None


@dataclass(kw_only=True)
class CardDetails:
    """What `create_model_card` takes, in transformers and in TRL."""

    model_name: str | None = None
    finetuned_from: str | None = None
    dataset_name: Names = None
    dataset: Names = None
    dataset_tags: Names = None
    dataset_args: Names = None
    tags: Names = None
    tasks: Names = None
    language: Names = None
    license: str | None = None


def is_users_own(card: Path) -> bool:
    """Tell whether the user wrote a card: it is neither truestep's nor the blank form that PEFT leaves."""
    text = card.read_bytes() if card.exists() else _MARK.encode()
    return _MARK.encode() not in text and not _BLANK_FORM.search(text)


def is_model_card(card: Path) -> bool:
    """Tell whether a README opens with the Hub's metadata. Any other may be private notes."""
    metadata = re.match(rb"(?s)(?:\xef\xbb\xbf)?---\r?\n(.*?)\n---", card.read_bytes())
    return bool(metadata and re.search(rb"(?m)^(library_name|license|base_model|pipeline_tag|datasets):", metadata[1]))


@contextmanager
def keeping_notes(card: Path) -> Iterator[None]:
    """Put back a README of private notes that PEFT, in a script's own code, has made to look like a model card."""
    notes = card.read_bytes() if is_users_own(card) and not is_model_card(card) else None
    try:
        yield
    finally:
        now = card.read_bytes() if notes and card.exists() else b""
        if notes and b"library_name: peft" in now and notes.strip() in now:
            card.write_bytes(notes)


def card_text(
    details: CardDetails, method: str, model: nn.Module, args: RunArguments, state: TrainerState, best: int | None
) -> str:
    """Return the card as Markdown. `best` is the step whose weights the model was put back to, if it was."""
    base = details.finetuned_from or getattr(getattr(model, "config", None), "name_or_path", None)
    base = base if _is_on_the_hub(base) or (details.finetuned_from and not _is_path(str(base))) else None
    datasets = [it for it in _listed(details.dataset_name, details.dataset, details.dataset_tags) if not _is_path(it)]
    adapters = list(getattr(model, "peft_config", {}).values())
    own_tags = [it for it in _listed(getattr(model, "model_tags", None)) if it != "trl"]  # which did not train it
    metadata = {
        "library_name": "peft" if adapters else "transformers" if hasattr(model, "save_pretrained") else None,
        "base_model": base if _is_on_the_hub(base) else None,
        "datasets": [it for it in datasets if it in _listed(details.dataset_tags) or _is_on_the_hub(it)],
        "pipeline_tag": next(iter(_listed(details.tasks)), None),
        "language": _listed(details.language),
        "license": details.license,
        "tags": _listed("generated_from_trainer", "truestep", method, own_tags, details.tags),
    }
    name = details.model_name or Path(args.hub_model_id or args._folder).absolute().name
    origin = {
        "Base model": base,
        "Data": ", ".join(_listed(datasets, details.dataset_args)),
        "Method": method.upper() if len(method) <= 4 else method.capitalize(),  # an abbreviation, or a word
        "Steps": state.global_step,
        "Weights of the best step": best,
        "Epochs": state.epoch,
        "Examples in a step": args._step_size,
    }
    adapter = {f"adapter: {it}": getattr(adapters[0], it, None) for it in _OF_AN_ADAPTER} if adapters else {}
    parts = [
        f"---\n{yaml.safe_dump(hidden({key: it for key, it in metadata.items() if it}), sort_keys=False)}---",
        _MARK,
        f"# {_text(name)}",
        _table("Training", {key: it for key, it in origin.items() if it}),
        _table("Results", _results(state.log_history, best)),
        _table("Settings", _settings(args) | {key: it for key, it in adapter.items() if it is not None}),
        _table("Versions", versions()),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _settings(args: RunArguments) -> dict[str, str]:
    fields, shown = declared_fields(args), {}
    for name in dict.fromkeys([*(it for it in _ALWAYS_SHOWN if it in fields), *changed_names(args)]):
        values = value if isinstance(value := getattr(args, name), list) else [value]
        choices = list(choices_of(kind_of(fields[name])))
        is_public = values and all(isinstance(it, int | float) or it in choices for it in values)
        if is_public and not _NOT_ABOUT_THE_MODEL.match(name):
            shown[name] = ", ".join(map(_figure, values))
    return shown


def _results(history: Sequence[Mapping[str, Any]], best_step: int | None) -> dict[str, str]:
    return {
        name: f"{_figure(value)} at step {step}"
        for name, (value, step) in results(history, best_step).items()
        if _A_RESULT.match(str(name)) and not _NOT_A_RESULT.search(name)
    }


def _table(title: str, rows: Mapping[str, object]) -> str:
    lines = [f"| {_text(name)} | {_text(_figure(value))} |" for name, value in rows.items()]
    return "\n".join([f"## {title}", "", "| | |", "|---|---|", *lines]) if lines else ""


def _figure(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(getattr(value, "value", value))


def _text(text: object) -> str:
    """Put text on one line, and escape all that Markdown or HTML would obey."""
    line = " ".join(hidden(str(text)).split())
    return re.sub(r"[\\`*\[\]<>|&#!~$]|(?<![^\W_])_|_(?![^\W_])", lambda it: f"&#{ord(it[0])};", line)


def _listed(*groups: Names) -> list[str]:
    each = ([group] if isinstance(group, str | os.PathLike) else group or () for group in groups)
    return list(dict.fromkeys(str(name) for names in each for name in names if name))


def _is_path(name: str) -> bool:
    return os.path.exists(name) or bool(_PATH.search(name))


def _is_on_the_hub(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"([\w.-]+/)?[\w.-]+", name) and not _is_path(name))
