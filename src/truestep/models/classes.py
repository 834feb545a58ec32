"""Chooses the class that a checkpoint is loaded as.

Some families, such as Qwen3.5, have two: the whole model, and its language model alone, whose weights have other names.
"""

import re
from collections.abc import Iterable
from typing import Any

import transformers
from transformers import PreTrainedConfig

_AUTO_CLASSES = {
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
_OF_A_LANGUAGE_MODEL_ALONE = re.compile(r"(base_model\.model\.)?model\.(layers|embed_tokens|norm)\.")


def is_for_images(config: PreTrainedConfig) -> bool:
    has_own_code = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    return has_own_code or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_causal(config: PreTrainedConfig) -> bool:
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def has_two_classes(config: PreTrainedConfig) -> bool:
    """Tell whether `AutoModelForCausalLM` would load only the language model of a checkpoint that has more."""
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    alone = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return bool(whole and alone) and whole is not alone and alone.__name__ not in (config.architectures or ())


def fit_the_language_model_alone(names: Iterable[str]) -> bool:
    return any(map(_OF_A_LANGUAGE_MODEL_ALONE.match, names))


def names_the_language_model_alone(peft_config: object) -> bool:
    """Tell whether an adapter's config has paths from the root, such as `model.layers.0`, that fit only that class."""
    given = (
        getattr(peft_config, name, None) for name in ("target_modules", "modules_to_save", "trainable_token_indices")
    )
    paths = [path for it in given for path in ([it] if isinstance(it, str) else it or ()) if isinstance(path, str)]
    return fit_the_language_model_alone(path.replace("\\", "").lstrip("^(") + "." for path in paths)


def language_model_class(config: PreTrainedConfig, *, is_whole: bool) -> Any:
    if (is_whole and has_two_classes(config)) or not is_causal(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def class_under(config: PreTrainedConfig, task_type: str | None, trained_as: str | None) -> Any:
    """Return the class of an adapter's base, or None for a language model. `trained_as` is the name of one."""
    if task_type == "CAUSAL_LM":
        return None
    if own_code := [
        name for name, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{trained_as}")
    ]:
        return getattr(transformers, own_code[0], None)
    if found := _of_transformers(trained_as, config):
        return found
    if task_type in _AUTO_CLASSES:
        return getattr(transformers, _AUTO_CLASSES[task_type])
    named = _of_transformers(next(iter(config.architectures or ()), None), config)
    return None if has_two_classes(config) else named


def _of_transformers(name: str | None, config: PreTrainedConfig) -> Any:
    found = getattr(transformers, name, None) if name else None
    return found if getattr(found, "config_class", None) is type(config) else None
