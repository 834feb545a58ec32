"""PEFT adapters: adding one, and refusing a model whose adapter could not be loaded as it was trained."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel

from truestep.errors import InputError, first_few, library, one_line
from truestep.models.parts import base_model_of, ends_of, has_adapter, uncompiled
from truestep.quieting import quiet

if TYPE_CHECKING:
    from peft import PeftConfig

_AFRESH = "To start afresh, load the model again"
_NOT_ABOUT_THE_ADAPTER = ("base_model_name_or_path", "inference_mode", "init_lora_weights", "peft_version", "task_type")
peft = partial(library, "peft", "An adapter")
importing_quietly = partial(quiet, "bitsandbytes", "kernels")
"""PEFT imports bitsandbytes, which then warns of 4-bit kernels. A quantised model has imported it before that."""


def with_adapter(model: PreTrainedModel, peft_config: "PeftConfig | None") -> PreTrainedModel:
    """Add a new adapter to the model, if one is asked for."""
    if peft_config is None:
        return model
    if hasattr(model, "peft_config"):
        raise InputError(
            "peft_config is given, but the model has an adapter already: PEFT adds one in place, also for an earlier "
            f"trainer. {_AFRESH}. To train that adapter further, leave peft_config out."
        )
    if not isinstance(peft_config, peft().PeftConfig):
        raise InputError(f"peft_config must be one of PEFT's configs, such as LoraConfig, not {peft_config!r:.80}.")
    if peft_config.is_prompt_learning and peft_config.task_type is None:
        raise InputError("peft_config needs a task_type, such as 'CAUSAL_LM', or its virtual tokens are never used.")
    try:
        with importing_quietly():
            return peft().get_peft_model(model, peft_config)
    except ValueError as error:
        raise InputError(f"peft_config does not suit {type(model).__name__}: {one_line(error)}") from error


def virtual_tokens(model: object) -> int:
    """Count the tokens that a model's adapter puts before each sequence, as in prompt tuning."""
    configs = getattr(model, "peft_config", {}).values()
    return max((it.num_virtual_tokens for it in configs if it.is_prompt_learning), default=0)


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


def unmatched(names: Iterable[str]) -> list[str]:
    """Of the tensors that PEFT found no place for, leave out a prompt's, and the second copies that it saves."""
    return [name for name in names if "." in name and ".modules_to_save." not in name and ".token_adapter." not in name]


def check_adapted_once(model: nn.Module) -> None:
    """Refuse what a second `get_peft_model` leaves behind, as when a notebook's cell is run again."""
    if not has_adapter(model := uncompiled(model)):
        return
    base = base_model_of(model)
    if isinstance(base, peft().PeftModel):
        raise InputError(
            "get_peft_model was called twice on this model, so its saved adapter would match no weight of the base. "
            f"{_AFRESH}, and call it once."
        )
    if base is not model and (left := _left_over(model, base)):
        raise InputError(
            f"{first_few(left, ', ', shown=2)} hold an adapter that its config does not name, as a second "
            f"get_peft_model with other targets leaves them, so it would load in part. {_AFRESH}, and call it once."
        )


def _left_over(model: PreTrainedModel, base: nn.Module) -> list[str]:
    tuners, targeted = peft().tuners.tuners_utils, getattr(model.base_model, "targeted_module_names", None)
    configs = [it for it in model.peft_config.values() if getattr(it, "target_modules", None)]
    if not targeted or not configs or any(getattr(it, "target_parameters", None) for it in configs):
        return []
    heads = {module for end in ends_of(base) for module in end.modules()}  # PEFT adapts a tied one unasked
    layers: dict[str, Any] = {
        name: it for name, it in base.named_modules() if isinstance(it, tuners.BaseTunerLayer) and it not in heads
    }
    outermost = [
        name
        for name, it in layers.items()
        if name not in targeted and not isinstance(it.get_base_layer(), nn.Embedding)
    ]
    return [name for name in outermost if not any(tuners.check_target_module_exists(it, name) for it in configs)]
