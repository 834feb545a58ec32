"""Looking through a model's wrappers, and at what its `forward` takes."""

import inspect
from functools import cached_property
from typing import Any


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def tokenizer_of(processing_class: Any) -> Any:
    """A processor's, or the tokenizer itself."""
    return getattr(processing_class, "tokenizer", processing_class)


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Signature:
    """Of the model itself, under any adapter or `torch.compile`."""

    def __init__(self, model: Any) -> None:
        model = uncompiled(model)
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model

    @cached_property
    def arguments(self) -> list[str]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    @property
    def takes_any_keyword(self) -> bool:
        return any(it.kind == it.VAR_KEYWORD for it in inspect.signature(self.model.forward).parameters.values())

    @property
    def label_names(self) -> list[str]:
        return [name for name in self.arguments if "label" in name or name in ("start_positions", "end_positions")]

    @property
    def takes_item_count(self) -> bool:
        """A bare `**kwargs` is not consent: it may be handed on to a part that takes none."""
        return "num_items_in_batch" in self.arguments or getattr(self.model, "accepts_loss_kwargs", None) is True

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.model, "config", None), "is_encoder_decoder", False))

    @property
    def is_decoder_only(self) -> bool:
        return hasattr(self.model, "can_generate") and self.model.can_generate() and not self.is_encoder_decoder
