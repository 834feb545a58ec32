"""TRL's `ModelConfig`, and the configs of PEFT and bitsandbytes that are made of it."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config import upstream
from truestep.config.lora import LoraSettings
from truestep.config.values import setting

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ModelSettings(LoraSettings):
    """All that scripts and the command line say about a model, but its name."""

    _upstream_settings = upstream.older(torch_dtype="dtype")

    model_revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting("float32", "To load the weights in.")
    attn_implementation: str | None = setting(None, "The model's own attention, such as sdpa or flash_attention_2.")


@dataclass(kw_only=True)
class ModelConfig(ModelSettings):
    """Which model a script loads and how, under TRL's names. The script hands these on."""

    model_name_or_path: str | None = setting(None, "Hub name or folder of the model.")

    def validate(self) -> None:
        super().validate()
        vars(self)["lora_target_modules"] = self._targets  # scripts also hand it to PEFT themselves


def get_peft_config(model_args: ModelSettings) -> Any:
    """The `LoraConfig` that the settings describe, or None without `use_peft`."""
    from truestep.models.adapters import peft

    _check(model_args, "use_peft")
    return peft().LoraConfig(**model_args._lora_options(changed_only=False)) if model_args.use_peft else None


def get_quantization_config(model_args: ModelSettings) -> Any:
    """The `BitsAndBytesConfig` that the settings describe, or None where they ask for neither 4 nor 8 bits."""
    _check(model_args, "load_in_4bit")
    return quantization_config(model_args, model_args.dtype)


def quantization_config(settings: LoraSettings, compute_dtype: str | None) -> Any:
    from transformers import BitsAndBytesConfig

    if not settings.load_in_4bit:
        return BitsAndBytesConfig(load_in_8bit=True) if settings.load_in_8bit else None
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.use_bnb_nested_quant,
        bnb_4bit_quant_storage=settings.bnb_4bit_quant_storage,
        bnb_4bit_compute_dtype="float32" if compute_dtype in (None, "auto") else compute_dtype,
    )


def _check(settings: ModelSettings, switch: str) -> None:
    """Idle settings are only named, since a script may read them itself."""
    settings.validate()
    for remark in settings._idle_without(switch):
        log.warning(remark)
