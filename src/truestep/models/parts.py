"""Looks through a model's wrappers, and at what its `forward` takes."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin


def uncompiled(model: nn.Module) -> PreTrainedModel:
    return getattr(model, "_orig_mod", model)


def base_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model under a PEFT adapter, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapter(model: nn.Module) -> bool:
    """Tell whether an adapter is in use. PEFT's wrapper outlasts one that has been merged in or unloaded."""
    is_in_layers = hasattr(getattr(model := uncompiled(model), "base_model", None), "targeted_module_names")
    return hasattr(base_model_of(model) if is_in_layers else model, "peft_config")


def is_classifier(model: nn.Module) -> bool:
    """Tell whether a model gives one row of logits for a whole sequence, as a reward model does."""
    base = base_model_of(uncompiled(model))
    if any("ForSequenceClassification" in it.__name__ for it in type(base).__mro__):
        return True
    return base.config.num_labels == 1 and not base.can_generate() and base.get_output_embeddings() is None


def head_of(model: PreTrainedModel) -> nn.Module | None:
    """Return the layer that makes logits of each token's state: the vocabulary's, or a decoder classifier's."""
    return getattr(base_model_of(model), "score", None) if is_classifier(model) else model.get_output_embeddings()


def ends_of(model: nn.Module) -> list[nn.Module]:
    """Return the token embeddings and the head, of those that the model has."""
    ends = []
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            ends.append(getattr(model, name)())
    return [end for end in ends if isinstance(end, nn.Module)]


def weights_by_module(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each weight with the module that holds it and its full name. A tied one comes under each name."""
    for path, module in model.named_modules():
        yield from ((module, *named) for named in module.named_parameters(path, recurse=False))


def base_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that belong to no adapter."""
    adapters = getattr(model, "peft_config", {}).keys()
    return {name: it for name, it in model.named_parameters() if adapters.isdisjoint(name.split("."))}


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are saved, such as BatchNorm's statistics. The others are caches, which may differ."""
    return {
        name: buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(path, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


def tokenizer_of(processing_class: PreTrainedTokenizerBase | ProcessorMixin | None) -> PreTrainedTokenizerBase:
    """Return a processor's tokenizer, or else what was given."""
    return getattr(processing_class, "tokenizer", processing_class)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Signature:
    """Describes the `forward` of the model itself, under any adapter or `torch.compile`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = base_model_of(uncompiled(model))

    @cached_property
    def arguments(self) -> list[str]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    @property
    def takes_any_keyword(self) -> bool:
        return any(it.kind == it.VAR_KEYWORD for it in inspect.signature(self.model.forward).parameters.values())

    def mismatch(self, inputs: Mapping[str, object]) -> str | None:
        """Say why these inputs do not suit the `forward`, if their names show that."""
        name, main = type(self.model).__name__, getattr(self.model, "main_input_name", None)
        try:
            inspect.signature(self.model.forward).bind(**inputs)
        except TypeError as error:
            return f"{name} cannot be called: {error}."
        lacks_main = main in self.arguments and main not in inputs and "inputs_embeds" not in inputs
        return f"{name} needs {main}." if lacks_main else None

    @property
    def label_names(self) -> list[str]:
        return [name for name in self.arguments if "label" in name or name in ("start_positions", "end_positions")]

    @property
    def takes_item_count(self) -> bool:
        """Whether it takes `num_items_in_batch`. A bare `**kwargs` may be handed on to a part that takes none."""
        return "num_items_in_batch" in self.arguments or getattr(self.model, "accepts_loss_kwargs", None) is True

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.model, "config", None), "is_encoder_decoder", False))

    @property
    def is_decoder_only(self) -> bool:
        return hasattr(self.model, "can_generate") and self.model.can_generate() and not self.is_encoder_decoder
