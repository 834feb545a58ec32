"""Finds a vision-language model's vision tower, and freezes it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import nn
from transformers import PreTrainedModel

from truestep.errors import InputError
from truestep.models.parts import base_model_of, uncompiled

_PROJECTOR = "merger"  # which Qwen keeps inside its tower, and other families beside it


def vision_tower(model: nn.Module) -> nn.Module | None:
    base = base_model_of(uncompiled(model))
    if (found := base.get_encoder(modality="image")) not in (base, base.base_model):
        return found
    kind = type(getattr(base.config, "vision_config", None))
    return next((it for it in base.modules() if type(getattr(it, "config", base)) is kind), None)


def tower_weights(model: nn.Module) -> list[nn.Parameter]:
    """List the vision tower's weights, with those of any adapter in it, but not the projector's."""
    tower = vision_tower(model)
    return [weight for name, weight in (tower.named_parameters() if tower else ()) if _PROJECTOR not in name]


def freeze_tower(model: nn.Module) -> None:
    if not (weights := tower_weights(model)):
        raise InputError(f"freeze_vision_tower is set, but {type(model).__name__} has no vision tower.")
    for weight in weights:
        weight.requires_grad_(False)


@contextmanager
def sparing_a_frozen_tower(model: nn.Module) -> Iterator[None]:
    """Keep autograd out of a tower that is not trained.

    For activation checkpointing, transformers has the output of every embedding require a gradient, the tower's too.
    """
    with ExitStack() as hooks:
        if (tower := vision_tower(model)) and not any(it.requires_grad for it in tower_weights(model)):
            for part in (it for it in tower.modules() if isinstance(it, PreTrainedModel)):
                with suppress(NotImplementedError, AttributeError):
                    hooks.enter_context(part.get_input_embeddings().register_forward_hook(lambda *it: it[2].detach()))
        yield
