"""TRL's `ModelConfig`, and the configs of PEFT and bitsandbytes that are made of it."""

import argparse
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from truestep.config import upstream
from truestep.config.base import _ChecksKeywords, declared_fields, init_names
from truestep.config.language_model import LanguageModelArguments
from truestep.config.lora import LoraSettings
from truestep.config.values import TRUST_OF_MODEL, checked, setting

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ModelSettings(LoraSettings):
    """The settings of a model that scripts and the command line share: all but its name."""

    _upstream_settings = upstream.older(torch_dtype="dtype")

    model_revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting("float32", "To load the weights in.")
    attn_implementation: str | None = setting(None, "The model's own attention, such as sdpa or flash_attention_2.")


class _TakesTrust(_ChecksKeywords):
    def __call__(cls, *positional: object, **named: object) -> Any:
        if "trust_remote_code" in named and "trust_remote_code" not in init_names(cls):  # a subclass may have it
            named[TRUST_OF_MODEL] = named.pop("trust_remote_code")
        return super().__call__(*positional, **named)


@dataclass(kw_only=True)
class ModelConfig(ModelSettings, metaclass=_TakesTrust):
    """Settings of the model that a script loads. Each argument is a field with its help; see docs/settings.md.

    Example:
        peft_config = get_peft_config(ModelConfig(use_peft=True, lora_r=8))
    """

    model_name_or_path: str | None = setting(None, "Hub name or folder of the model.")
    # `HfArgumentParser` refuses two fields of one name, and `SFTConfig` has this one too. Where no other dataclass
    # has it, argparse takes `--trust_remote_code` as short for this field's flag.
    trust_remote_code_: bool = field(default=False, repr=False, metadata={"help": argparse.SUPPRESS})

    @property
    def trust_remote_code(self) -> bool:
        """Whether the model's repository may run its own code. A script passes it to `from_pretrained`."""
        return self.trust_remote_code_

    @trust_remote_code.setter
    def trust_remote_code(self, value: bool) -> None:
        self.trust_remote_code_ = value

    def validate(self) -> None:
        super().validate()
        trust = checked(declared_fields(LanguageModelArguments)["trust_remote_code"], self.trust_remote_code_ or False)
        self.trust_remote_code_ = bool(trust)
        vars(self)["lora_target_modules"] = self._targets  # scripts also hand it to PEFT themselves


def get_peft_config(model_args: ModelSettings) -> "LoraConfig | None":
    """Return the `LoraConfig` that `model_args`, a `ModelConfig`, describes, or None without `use_peft`.

    Example:
        lora = get_peft_config(ModelConfig(use_peft=True, lora_r=8))
        trainer = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", train_dataset="chats.jsonl", peft_config=lora)
    """
    from truestep.models.adapters import peft

    _check(model_args, "use_peft")
    return peft().LoraConfig(**model_args._lora_options(changed_only=False)) if model_args.use_peft else None


def get_quantization_config(model_args: ModelSettings) -> "BitsAndBytesConfig | None":
    """Return the `BitsAndBytesConfig` that `model_args`, a `ModelConfig`, describes, or None without 4 or 8 bits.

    Example:
        quantization_config = get_quantization_config(ModelConfig(load_in_4bit=True, use_peft=True))
    """
    _check(model_args, "load_in_4bit")
    return quantization_config(model_args, model_args.dtype)


def quantization_config(settings: LoraSettings, compute_dtype: str | None) -> "BitsAndBytesConfig | None":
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
    """Validate, and warn of settings that need `switch`. They are not refused, since a script may read them."""
    settings.validate()
    for remark in settings._idle_without(switch):
        log.warning(remark)
