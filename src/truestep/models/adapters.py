"""PEFT adapters: adding one, loading one onto its base, and merging one in."""

import dataclasses
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from truestep.errors import InputError, TruestepError, explaining, library, one_line

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_NOT_ABOUT_THE_ADAPTER = ("base_model_name_or_path", "inference_mode", "init_lora_weights", "peft_version", "task_type")
peft = partial(library, "peft", "An adapter")


def stored_adapter(name: str, hub_options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config of the adapter in a folder or a hub repository, or None if it holds no adapter."""
    try:
        path = find_adapter_config_file(name, **hub_options)
    except (OSError, ValueError):
        return None
    with explaining(f"{path} cannot be read"):
        return json.loads(Path(path).read_text(encoding="utf-8")) if path else None


def vocabulary_of(stored: dict[str, Any], folder: Path) -> int:
    """Count the tokens that a stored adapter has rows for, which may be more than its base has. 0 if it has none."""
    rows = stored.get("trainable_token_indices") or []
    sizes = [row + 1 for it in (rows.values() if isinstance(rows, dict) else [rows]) for row in it]
    with suppress(OSError, SafetensorError), safe_open(folder / "adapter_model.safetensors", "pt") as weights:
        whole = [name for name in list(weights.keys()) if name.endswith(("lm_head.weight", "embed_tokens.weight"))]
        sizes += [weights.get_slice(name).get_shape()[0] for name in whole]
    return max(sizes, default=0)


def with_adapter(model: PreTrainedModel, peft_config: "PeftConfig | None") -> PreTrainedModel:
    """Add a new adapter to the model, if one is asked for."""
    if peft_config is None:
        return model
    if hasattr(model, "peft_config"):
        raise InputError("peft_config is given, but the model has an adapter already. Merge it, or train it as is.")
    if not isinstance(peft_config, peft().PeftConfig):
        raise InputError(f"peft_config must be one of PEFT's configs, such as LoraConfig, not {peft_config!r:.80}.")
    try:
        return peft().get_peft_model(model, peft_config)
    except ValueError as error:
        raise InputError(f"peft_config does not suit {type(model).__name__}: {one_line(error)}") from error


def check_continues(stored: dict[str, Any], peft_config: "PeftConfig", name: str) -> None:
    """Refuse a `peft_config` that differs from the stored adapter, since that one is trained further."""
    defaults, differences = type(peft_config)(), []
    for field in dataclasses.fields(peft_config):
        wanted, found = getattr(peft_config, field.name), stored.get(field.name)
        is_asked = wanted not in (getattr(defaults, field.name), "all-linear") or field.name == "peft_type"
        is_same = set(wanted) == set(found or ()) if isinstance(wanted, set | list) else wanted == found
        if is_asked and not is_same and field.name not in _NOT_ABOUT_THE_ADAPTER:
            differences.append(f"{field.name} is {found}, not {wanted}")
    if differences:
        raise InputError(
            f"{name} holds an adapter, which would be trained further, but its {' and its '.join(differences)}. "
            "Ask for no new adapter, or first make a plain model of it with `truestep merge`."
        )


def merged(model: "PeftModel") -> PreTrainedModel:
    """Merge the adapter into a plain model, and check that this computes what the adapted one does."""
    ids = torch.arange(1, 9, device=model.device)[None]
    with torch.no_grad():
        expected = model.eval()(input_ids=ids).logits
        _untie_if_adapted(model.get_base_model())
        plain = model.merge_and_unload(safe_merge=True)
        gap = (plain(input_ids=ids).logits - expected).norm() / expected.norm()
    if not gap < 1e-3:
        raise TruestepError(f"This adapter cannot be merged: the model's logits would be off by {gap:.1e}.")
    return plain


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """Untie an adapted head from the embeddings, since merging into their shared weight would change both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if model.config.get_text_config().tie_word_embeddings and any(list(end.children()) for end in ends):
        for layer in (module for module in ends[1].modules() if isinstance(module, nn.Linear)):
            layer.weight = nn.Parameter(layer.weight.clone(), layer.weight.requires_grad)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
