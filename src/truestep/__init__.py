"""A trainer for Hugging Face models that takes the same step however the batch is split."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truestep.compat.datasets import DatasetConfig, DatasetMixtureConfig, ScriptArguments, get_dataset
from truestep.compat.model_config import ModelConfig, get_peft_config, get_quantization_config
from truestep.config.distillation import DistillationConfig
from truestep.config.dpo import DPOConfig
from truestep.config.grpo import GRPOConfig
from truestep.config.kto import KTOConfig
from truestep.config.orpo_cpo import CPOConfig, ORPOConfig
from truestep.config.reward import RewardConfig
from truestep.config.rloo import RLOOConfig
from truestep.config.sft import SFTConfig
from truestep.config.training import Seq2SeqTrainingArguments, TrainingArguments
from truestep.errors import InputError, NonFiniteError, TruestepError
from truestep.errors import naming_missing_libraries as _naming_missing_libraries

if TYPE_CHECKING:
    from truestep import losses, rewards
    from truestep.compat.completion_only import DataCollatorForCompletionOnlyLM
    from truestep.compat.parser import TrlParser
    from truestep.losses.preference import Answers
    from truestep.losses.report import LossReport
    from truestep.losses.tokens import Tokens
    from truestep.losses.unpaired import LabelledAnswers
    from truestep.trainers.distillation import DistillationTrainer
    from truestep.trainers.dpo import DPOTrainer
    from truestep.trainers.kto import KTOTrainer
    from truestep.trainers.orpo_cpo import CPOTrainer, ORPOTrainer
    from truestep.trainers.policy import GRPOTrainer, RLOOTrainer
    from truestep.trainers.reward import RewardTrainer
    from truestep.trainers.sft import SFTTrainer
    from truestep.trainers.trainer import Seq2SeqTrainer, Trainer

__version__ = "0.1.0"
__all__ = [
    "Answers",
    "CPOConfig",
    "CPOTrainer",
    "DPOConfig",
    "DPOTrainer",
    "DataCollatorForCompletionOnlyLM",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "KTOConfig",
    "KTOTrainer",
    "LabelledAnswers",
    "LossReport",
    "ModelConfig",
    "NonFiniteError",
    "ORPOConfig",
    "ORPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Tokens",
    "Trainer",
    "TrainingArguments",
    "TrlParser",
    "TruestepError",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "losses",
    "rewards",
]

# These import torch, which takes seconds that `truestep --help` should not.
_LAZY_MODULES = {
    "Answers": "truestep.losses.preference",
    "LabelledAnswers": "truestep.losses.unpaired",
    "Tokens": "truestep.losses.tokens",
    "DPOTrainer": "truestep.trainers.dpo",
    "SFTTrainer": "truestep.trainers.sft",
    "KTOTrainer": "truestep.trainers.kto",
    "RewardTrainer": "truestep.trainers.reward",
    "DistillationTrainer": "truestep.trainers.distillation",
    "GRPOTrainer": "truestep.trainers.policy",
    "RLOOTrainer": "truestep.trainers.policy",
    "LossReport": "truestep.losses.report",
    "Trainer": "truestep.trainers.trainer",
    "Seq2SeqTrainer": "truestep.trainers.trainer",
    "CPOTrainer": "truestep.trainers.orpo_cpo",
    "ORPOTrainer": "truestep.trainers.orpo_cpo",
    "DataCollatorForCompletionOnlyLM": "truestep.compat.completion_only",
    "TrlParser": "truestep.compat.parser",
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "rewards"):
        return import_module(f"truestep.{name}")
    if name in _LAZY_MODULES:
        with _naming_missing_libraries():
            return getattr(import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'truestep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
