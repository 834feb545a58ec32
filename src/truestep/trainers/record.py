"""The description of a run, for `run.json` and for trackers."""

import shlex
from collections.abc import Mapping
from typing import Any

from torch import nn

from truestep.config.base import changed_names, own_values
from truestep.config.training import RunArguments
from truestep.data.holdout import Side
from truestep.data.seen_prompts import SeenPrompts
from truestep.data.sets import ExampleSet
from truestep.tasks.base import Context
from truestep.tasks.sequences.tokenising import Tokenised
from truestep.tracking import secrets
from truestep.tracking.run_files import as_json, versions


def record_of(args: RunArguments, **facts: object) -> dict[str, Any]:
    record = {"versions": versions(), "settings": own_values(args), "changed": changed_names(args)}
    command = " ".join(it if it == secrets.HIDDEN else shlex.quote(it) for it in secrets.command_line())
    return secrets.hidden(as_json(record | {"command": command} | facts))


def about_model(model: nn.Module) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return {
        "model": {
            "name": getattr(config, "name_or_path", None) or type(model).__name__,
            "weights": sum(weight.numel() for weight in model.parameters()),
            "trained_weights": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            "config": config.to_dict() if config is not None and hasattr(config, "to_dict") else None,
        },
        "adapters": {name: it.to_dict() for name, it in getattr(model, "peft_config", {}).items()},
    }


def about_data(sets: Mapping[str, ExampleSet | None]) -> dict[str, Any]:
    return {name: examples.summary or {"rows": examples.count} for name, examples in sets.items() if examples}


def seen_prompts(context: Context) -> SeenPrompts | None:
    """Collect the hashes that tokenising has made. A stream has none, nor have rows that only a collator reads."""
    if not isinstance(train_set := context.train_set, Tokenised):
        return None
    eval_set = context.eval_sets.get("")
    if isinstance(eval_set, Tokenised) and isinstance(eval_set.table.side, Side):
        return SeenPrompts(train_set.prompt_keys, eval_set.prompt_keys)
    return SeenPrompts(train_set.prompt_keys)
