"""The command line's settings for an adapter and for quantised weights, under TRL's names."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal

from truestep.config.base import Settings
from truestep.config.values import setting

_IN_PEFT = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


@dataclass(kw_only=True)
class LoraSettings(Settings):
    use_peft: bool = setting(False, "Train a LoRA adapter, and leave the model's own weights as they are.")
    lora_r: int = setting(16, "Its rank.", least=1)
    lora_alpha: int = setting(32, "Its output is scaled by this over the rank.", least=1)
    lora_dropout: float = setting(0.05, "Dropout on its input.", least=0, below=1)
    lora_target_modules: list[str] | None = setting(None, "Layers to adapt, or `all-linear`. Unset: PEFT's choice.")
    lora_target_parameters: list[str] | None = setting(None, "Weights to adapt that are no layers, such as experts.")
    lora_modules_to_save: list[str] | None = setting(None, "Layers to train whole, such as `lm_head`.")
    use_rslora: bool = setting(False, "Scale by the root of the rank.")
    use_dora: bool = setting(False, "Train the weights' magnitudes too (DoRA).")
    load_in_4bit: bool = setting(False, "Hold the model's own weights in 4 bits (QLoRA).")
    load_in_8bit: bool = setting(False, "Hold them in 8 bits.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = setting("nf4", "The 4-bit type.")
    use_bnb_nested_quant: bool = setting(False, "Quantise the 4-bit scales too.")

    def validate(self) -> None:
        for name in ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, [getattr(self, name)])
        super().validate()

    def _lora_options(self, *, changed_only: bool) -> dict[str, Any]:
        """The arguments of a `LoraConfig`."""
        options = {
            theirs: getattr(self, ours)
            for ours, theirs in _IN_PEFT.items()
            if ours in self._changed or not changed_only
        }
        if options.get("target_modules") == ["all-linear"]:
            options["target_modules"] = "all-linear"
        return options

    @property
    def _changed(self) -> set[str]:
        return {field.name for field in fields(self) if getattr(self, field.name) != field.default}

    def _conflicts(self) -> Iterator[str]:
        for needed, names in {
            "use_peft": _IN_PEFT,
            "load_in_4bit": ("bnb_4bit_quant_type", "use_bnb_nested_quant"),
        }.items():
            if not getattr(self, needed) and (idle := sorted(self._changed.intersection(names))):
                yield f"{', '.join(idle)} has no effect without {needed}."
        if self.load_in_4bit and self.load_in_8bit:
            yield "load_in_4bit and load_in_8bit cannot both be set."
