"""A trainer for Hugging Face models that takes the same step however the batch is split."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truestep.config.dpo import DPOConfig
from truestep.config.sft import SFTConfig
from truestep.errors import InputError, NonFiniteError, TruestepError

if TYPE_CHECKING:
    from truestep.trainers.dpo import DPOTrainer
    from truestep.trainers.sft import SFTTrainer

__version__ = "0.1.0"
__all__ = ["DPOConfig", "DPOTrainer", "InputError", "NonFiniteError", "SFTConfig", "SFTTrainer", "TruestepError"]

# These import torch, which takes seconds that `truestep --help` should not.
_TRAINER_MODULES = {"DPOTrainer": "truestep.trainers.dpo", "SFTTrainer": "truestep.trainers.sft"}


def __getattr__(name: str) -> Any:
    if name in _TRAINER_MODULES:
        return getattr(import_module(_TRAINER_MODULES[name]), name)
    raise AttributeError(f"module 'truestep' has no attribute {name!r}")
