"""Settings for an adapter and for quantised weights, under TRL's names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config.base import Settings, changed_names
from truestep.config.values import setting

_IN_PEFT = {f"lora_{it}": it for it in ("r", "target_modules", "target_parameters", "modules_to_save", "task_type")}
_IN_PEFT |= {it: it for it in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
_OF_4_BITS = ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")


@dataclass(kw_only=True)
class LoraSettings(Settings):
    use_peft: bool = setting(False, "Train a LoRA adapter, and leave the model's own weights as they are.")
    lora_r: int = setting(16, "Its rank.", least=1)
    lora_alpha: int = setting(32, "Its output is scaled by this over the rank.", least=1)
    lora_dropout: float = setting(0.05, "Dropout on its input.", least=0, below=1)
    lora_target_modules: list[str] | None = setting(
        None, "Layers to adapt, a pattern, or `all-linear`. Unset: PEFT's choice."
    )
    lora_target_parameters: list[str] | None = setting(None, "Weights to adapt that are no layers, such as experts.")
    lora_modules_to_save: list[str] | None = setting(None, "Layers to train whole, such as `lm_head`.")
    lora_task_type: str = setting("CAUSAL_LM", "PEFT's name of the task.")
    use_rslora: bool = setting(False, "Scale by the root of the rank.")
    use_dora: bool = setting(False, "Train the weights' magnitudes too (DoRA).")
    load_in_4bit: bool = setting(False, "Hold the model's own weights in 4 bits (QLoRA).")
    load_in_8bit: bool = setting(False, "Hold them in 8 bits.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = setting("nf4", "The 4-bit type.")
    use_bnb_nested_quant: bool = setting(False, "Quantise the 4-bit scales too.")
    bnb_4bit_quant_storage: Literal["uint8", "bfloat16", "float16", "float32"] | None = setting(
        None, "The type that 4-bit weights are packed into."
    )

    def _lora_options(self, *, changed_only: bool) -> dict[str, Any]:
        """Return the arguments of a `LoraConfig`."""
        names = {*changed_names(self), "lora_task_type"} if changed_only else _IN_PEFT
        options = {theirs: getattr(self, ours) for ours, theirs in _IN_PEFT.items() if ours in names}
        return options | ({"target_modules": self._targets} if "target_modules" in options else {})

    @property
    def _targets(self) -> str | list[str] | None:
        """The target modules as PEFT takes them: names in a list, and `all-linear` or a pattern as text."""
        targets = self.lora_target_modules
        is_text = isinstance(targets, list) and len(targets) == 1 and re.search(r"[^\w.]", targets[0])
        return targets[0] if targets and is_text else targets

    def _idle_without(self, switch: str) -> Iterator[str]:
        names = _IN_PEFT if switch == "use_peft" else _OF_4_BITS
        if not getattr(self, switch) and (idle := sorted(set(changed_names(self)).intersection(names))):
            yield f"{', '.join(idle)} has no effect without {switch}."

    def _conflicts(self) -> Iterator[str]:
        if self.load_in_4bit and self.load_in_8bit:
            yield "load_in_4bit and load_in_8bit cannot both be set."
