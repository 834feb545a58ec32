"""Sets how a trained model generates: its generation config, where it stops, and its cache."""

import copy
import logging
import os
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from truestep.data.encoding.chat import ChatTemplate
from truestep.errors import InputError, explaining
from truestep.models.parts import base_model_of, tokenizer_of

log = logging.getLogger(__name__)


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


def stop_where_trained(
    model: PreTrainedModel, processing_class: PreTrainedTokenizerBase | ProcessorMixin | None
) -> None:
    """Make generation also stop at the tokenizer's EOS, and at the token with which its template closes a turn."""
    tokenizer = tokenizer_of(processing_class)
    ends = [getattr(tokenizer, "eos_token_id", None)]
    if template := getattr(tokenizer, "chat_template", None) or getattr(processing_class, "chat_template", None):
        chat = ChatTemplate(tokenizer, source=template if isinstance(template, str) else None)
        ends.append(tokenizer.get_added_vocab().get(chat.markup.closing))
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if new := [token for token in dict.fromkeys(ends) if token is not None and token not in stops]:
        model.generation_config.eos_token_id = [*new, *stops]


def restore_cache(model: PreTrainedModel) -> None:
    """Turn the config's `use_cache` on again. Scripts turn it off for training, which never has a cache here.

    A model whose generation config turns it off too is meant to have none.
    """
    config, generation = getattr(model, "config", None), getattr(model, "generation_config", None)
    if getattr(config, "use_cache", None) is False and getattr(generation, "use_cache", False) is not False:
        model.config.use_cache = True
        log.info("The config's use_cache is turned on again, for generating. Training keeps no cache either way.")
