"""Tells transformers' standard losses from all others, of which nothing is known beyond what trials show."""

import re
from collections.abc import Iterable, Iterator

from torch import nn

from truestep.models.parts import Signature
from truestep.scoring.hooks import is_users

# Each is one mean or sum over a tensor of labels. Detection, segmentation and pretraining losses are not.
_TASK_HEAD = re.compile(
    r"(For(CausalLM|MaskedLM|ConditionalGeneration|QuestionAnswering|MultipleChoice|CTC|\w+Classification)"
    r"|LMHeadModel|EncoderDecoderModel)$"
)


def has_known_loss(model: nn.Module) -> bool:
    """Tell whether the model is one of transformers' standard task heads, as it was written."""
    is_altered, model = alterations(model, model.modules()), Signature(model).model
    owner = next(it for it in type(model).__mro__ if "forward" in vars(it))
    is_standard = owner.__module__.startswith("transformers.") and _TASK_HEAD.search(owner.__name__)
    has_own_criterion = any(type(module).__name__.endswith("Loss") for module in model.modules())
    return bool(is_standard) and not (is_altered or has_own_criterion or any(users_modules(model)))


def alterations(model: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    """Name the user's replacements on the model, and forward hooks on its `modules`. It is quick to do each step."""
    base = Signature(model).model
    hooks = [hook for module in modules for hook in module._forward_hooks.values() if is_users(hook)]
    replaced = [name for name in ("forward", "_loss_function") if is_users(vars(base).get(name))]
    return sorted([*replaced, *(getattr(hook, "__qualname__", type(hook).__name__) for hook in hooks)])


def users_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules whose `forward` is the user's, or a checkpoint's remote code."""
    return (it for it in model.modules() if is_users(type(it).forward) or "transformers_modules" in type(it).__module__)
