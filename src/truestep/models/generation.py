"""Sets how a trained model generates: its generation config, where it stops, and its cache."""

import copy
import logging
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from truestep.data.encoding.chat import ChatTemplate
from truestep.errors import InputError, explaining
from truestep.models.modes import overriding
from truestep.models.parts import base_model_of, ends_of, tokenizer_of, uncompiled

log = logging.getLogger(__name__)

_SPECIAL_TOKENS = ("eos_token_id", "bos_token_id", "pad_token_id")
_FIRST_TOKENS = "_truestep_first_tokens"


def adopt_generation_config(model: PreTrainedModel, given: GenerationConfig | str | os.PathLike[str] | None) -> None:
    """Give the model a generation config, or the one in a file, a folder or a hub repository."""
    if given is None:
        return
    if not hasattr(model, "generate"):
        raise InputError(f"generation_config is set, but {type(model).__name__} cannot generate.")
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        with explaining(f"generation_config: {given} cannot be read"):
            given = GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (given,)))
    if not isinstance(given, GenerationConfig):
        raise InputError(f"generation_config must be a GenerationConfig or the name of one, not {given!r:.80}.")
    base_model_of(model).generation_config = copy.deepcopy(given)


def align_special_tokens(model: PreTrainedModel, processing_class: object) -> None:
    """Give the config and the generation config the tokenizer's BOS, EOS and pad, as transformers' trainer does.

    A token that the tokenizer lacks stays as the model has it, and generation still stops where it did.
    """
    tokenizer, base = tokenizer_of(processing_class), base_model_of(uncompiled(model))
    if not (isinstance(tokenizer, PreTrainedTokenizerBase) and (config := _text_config(base))):
        return
    generation, aligned = getattr(base, "generation_config", None), []
    for name in _SPECIAL_TOKENS:
        token, own = getattr(tokenizer, name), getattr(config, name, None)
        # A model could not be built again with a pad token that it has no row for.
        if token is None or token >= (getattr(config, "vocab_size", None) or token + 1):
            continue
        if all(token in _listed(getattr(it, name, None)) for it in (config, generation) if it is not None):
            continue
        vars(base).setdefault(_FIRST_TOKENS, {}).setdefault(name, own)
        may_be_several = name == "eos_token_id"
        setattr(config, name, _led_by(token, own) if may_be_several and isinstance(own, list) else token)
        if generation is not None:
            setattr(generation, name, _led_by(token, generation.eos_token_id) if may_be_several else token)
        aligned.append(f"{name}={token}")
    if aligned:
        log.info(f"The model's configs take the tokenizer's {', '.join(aligned)}.")


def first_tokens(model: PreTrainedModel) -> dict[str, Any]:
    """Return the special tokens that the config had before they were aligned, by which a reference is known."""
    return vars(base_model_of(uncompiled(model))).get(_FIRST_TOKENS, {})


def take_first_tokens(model: PreTrainedModel, tokens: dict[str, Any]) -> None:
    """Take over those of the run that is resumed, whose checkpoint may be the model now."""
    base, own = base_model_of(uncompiled(model)), first_tokens(model)
    if "pad_token_id" in tokens.keys() - own.keys():
        # Built from the aligned config, the embeddings would give no gradient to a row that the run has trained.
        for table in (it for end in ends_of(base) for it in end.modules() if isinstance(it, nn.Embedding)):
            if table.padding_idx is not None and table.padding_idx == getattr(_text_config(base), "pad_token_id", None):
                table.padding_idx = tokens["pad_token_id"]
    vars(base)[_FIRST_TOKENS] = tokens | own


def with_first_tokens(model: PreTrainedModel) -> AbstractContextManager[None]:
    config = _text_config(model)
    return overriding((config, name, it) for name, it in first_tokens(model).items() if hasattr(config, name))


def _text_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    config = getattr(model, "config", None)
    return config.get_text_config() if isinstance(config, PreTrainedConfig) else None


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _led_by(token: int, others: int | list[int] | None) -> list[int]:
    return list(dict.fromkeys([token, *_listed(others)]))


def stop_where_trained(
    model: PreTrainedModel, processing_class: PreTrainedTokenizerBase | ProcessorMixin | None
) -> None:
    """Make generation also stop at the tokenizer's EOS, and at the token with which its template closes a turn."""
    tokenizer = tokenizer_of(processing_class)
    ends = [getattr(tokenizer, "eos_token_id", None)]
    if template := getattr(tokenizer, "chat_template", None) or getattr(processing_class, "chat_template", None):
        chat = ChatTemplate(tokenizer, source=template if isinstance(template, str) else None)
        ends += map(tokenizer.get_added_vocab().get, chat.markup.missing_stops or [chat.markup.closing])
    stops = stop_tokens(model)
    if new := [token for token in dict.fromkeys(ends) if token is not None and token not in stops]:
        model.generation_config.eos_token_id = [*new, *stops]


def stop_tokens(model: PreTrainedModel) -> list[int]:
    return _listed(model.generation_config.eos_token_id)


def positions_of(model: PreTrainedModel) -> int | None:
    """Return the most tokens that a sequence may have, or None for a model that names no limit."""
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(most, int) or most < 1:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "yarn"):  # which stretch the positions past those that the config names
        return max(most, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", most)))
    return most


def restore_cache(model: PreTrainedModel) -> None:
    """Turn the config's `use_cache` on again. Scripts turn it off for training, which never has a cache here.

    A model whose generation config turns it off too is meant to have none.
    """
    config, generation = getattr(model, "config", None), getattr(model, "generation_config", None)
    if getattr(config, "use_cache", None) is False and getattr(generation, "use_cache", False) is not False:
        model.config.use_cache = True
        log.info("The config's use_cache is turned on again, for generating. Training keeps no cache either way.")
