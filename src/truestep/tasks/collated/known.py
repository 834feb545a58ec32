"""Tells transformers' standard losses from all others, of which nothing is known beyond what trials show."""

import re
from collections.abc import Iterator

from torch import nn

from truestep.models.parts import Signature

_LIBRARIES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "accelerate.", "wandb.", "truestep.")
# Each is one mean or sum over a tensor of labels. Detection, segmentation and pretraining losses are not.
_TASK_HEAD = re.compile(
    r"(For(CausalLM|MaskedLM|ConditionalGeneration|QuestionAnswering|MultipleChoice|CTC|\w+Classification)"
    r"|LMHeadModel|EncoderDecoderModel)$"
)


def has_known_loss(model: nn.Module) -> bool:
    """Tell whether the model is one of transformers' standard task heads, as it was written."""
    model = Signature(model).model
    forward = type(model).forward
    is_standard = forward.__module__.startswith("transformers.") and _TASK_HEAD.search(forward.__qualname__[:-8])
    has_own_criterion = any(type(module).__name__.endswith("Loss") for module in model.modules())
    return bool(is_standard) and not (alterations(model) or has_own_criterion or any(users_modules(model)))


def alterations(model: nn.Module) -> list[str]:
    """Name what has been set on the model itself that can change its loss. It is quick enough for every step."""
    base = Signature(model).model
    hooks = [hook for module in {model, base} for hook in module._forward_hooks.values() if _is_users(hook)]
    replaced = {"forward", "_loss_function"} & vars(base).keys()
    return sorted([*replaced, *(getattr(hook, "__qualname__", type(hook).__name__) for hook in hooks)])


def users_modules(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if _is_users(type(module).forward))


def _is_users(code: object) -> bool:
    return not (getattr(code, "__module__", None) or "").startswith(_LIBRARIES)
