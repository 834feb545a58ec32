"""Writes a Modelfile: the template, the system prompt, and the parameters with which Ollama samples as we do."""

import logging
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truestep.models.generation import positions_of, stop_tokens
from truestep.serving.ollama.template import GoTemplate

log = logging.getLogger(__name__)

_LEAST_CONTEXT = 4096  # Ollama's own on a small machine
_TOP_K = 50  # transformers' where the generation config has none


def modelfile(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, template: GoTemplate, record: dict[str, Any]
) -> str:
    lines = ["FROM .", f'TEMPLATE """{template.text}"""']
    if (system := template.system) and _can_be_quoted(system):
        lines.append(f'SYSTEM """{system}"""')
    elif system:
        log.info("A SYSTEM line cannot hold the system prompt as it is, so it is written into the template alone.")
    strings = model.generation_config.stop_strings or []
    stops = [tokenizer.decode([it]) for it in stop_tokens(model) if it < len(tokenizer)]
    for stop in dict.fromkeys(filter(None, [*stops, *([strings] if isinstance(strings, str) else strings)])):
        if _can_be_quoted(stop):
            lines.append(f'PARAMETER stop """{stop}"""' if '"' in stop else f'PARAMETER stop "{stop}"')
        else:
            log.warning(f"A Modelfile cannot hold the stop string {stop!r}. Pass it with each request.")
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(model, record).items()]
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """Tell whether Ollama reads a text back unchanged. It knows no escapes, and drops what it cannot print."""
    return '"""' not in text and text.replace("\n", "").replace("\t", "").isprintable()


def _parameters(model: PreTrainedModel, record: dict[str, Any]) -> dict[str, float]:
    """Name every parameter whose default in Ollama is not that of `generate`, such as its penalty on repeats."""
    config = model.generation_config
    lengths = record.get("data", {}).get("train", {}).get("lengths", {"bin_width": 0, "counts": []})
    sampled = record.get("settings", {}).get("max_completion_length") or 0
    context = max(_LEAST_CONTEXT, 2 * (lengths["bin_width"] * len(lengths["counts"]) + sampled))
    context = min(context, positions_of(model) or context)
    penalty = float(config.repetition_penalty or 1)
    return {
        "temperature": float(1 if config.temperature is None else config.temperature) if config.do_sample else 0,
        "top_k": _TOP_K if config.top_k is None else int(config.top_k),
        "top_p": float(config.top_p or 1),
        **({"min_p": float(config.min_p)} if config.min_p else {}),
        "repeat_penalty": penalty,
        **({"repeat_last_n": context} if penalty != 1 else {}),
        "num_ctx": context,
    }
