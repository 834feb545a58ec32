"""How a trained model generates: its generation config, where it stops, and its cache."""

import copy
import logging
import os
from pathlib import Path
from typing import Any, cast

from transformers import GenerationConfig

from truestep.data.encoding.chat import ChatTemplate
from truestep.errors import InputError, one_line
from truestep.models.parts import tokenizer_of

log = logging.getLogger(__name__)


def adopt_generation_config(model: Any, given: Any) -> None:
    """`given` is a config, or the name of a file, a folder or a hub repository that has one."""
    if given is None:
        return
    if not hasattr(model, "generate"):
        raise InputError(f"generation_config is set, but {type(model).__name__} cannot generate.")
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        try:
            given = GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (given,)))
        except Exception as error:  # the hub client and JSON each have errors of their own
            raise InputError(f"generation_config: {given} cannot be read: {one_line(error)}") from error
    if not isinstance(given, GenerationConfig):
        raise InputError(f"generation_config must be a GenerationConfig or the name of one, not {given!r:.80}.")
    (model.get_base_model() if hasattr(model, "get_base_model") else model).generation_config = copy.deepcopy(given)


def stop_where_trained(model: Any, processing_class: Any) -> None:
    """At the tokenizer's EOS, and at the token with which its template closes a turn, besides the model's own stops."""
    tokenizer = tokenizer_of(processing_class)
    ends = [getattr(tokenizer, "eos_token_id", None)]
    if template := getattr(tokenizer, "chat_template", None) or getattr(processing_class, "chat_template", None):
        chat = ChatTemplate(tokenizer, source=template if isinstance(template, str) else None)
        ends.append(tokenizer.get_added_vocab().get(chat.markup.closing))
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if new := [token for token in dict.fromkeys(ends) if token is not None and token not in stops]:
        model.generation_config.eos_token_id = [*new, *stops]


def restore_cache(model: Any) -> None:
    """Scripts turn the config's `use_cache` off for training, which never has a cache here, and leave it so.

    A model whose generation config turns it off too is meant to have none.
    """
    config, generation = getattr(model, "config", None), getattr(model, "generation_config", None)
    if getattr(config, "use_cache", None) is False and getattr(generation, "use_cache", False) is not False:
        cast(Any, config).use_cache = True
        log.info("The config's use_cache is turned on again, for generating. Training keeps no cache either way.")
