"""Writes a model's weights to a folder and reads them back: a transformers model, an adapter, or any module."""

import logging
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from truestep.errors import one_line
from truestep.models.adapters import peft
from truestep.models.deferred import deferred_file, deferring
from truestep.models.modes import overriding
from truestep.models.parts import base_weights, uncompiled

log = logging.getLogger(__name__)

_PLAIN_FILE = "model.safetensors"
_BESIDE_THE_ADAPTER = "beside_adapter.safetensors"


def model_writer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, state: dict[str, Tensor] | None = None
) -> Callable[[Path], None]:
    """Return a function that saves the model and its tokenizer to a folder. `state` replaces its `state_dict`."""
    model = uncompiled(model)

    def write(folder: Path) -> None:
        if hasattr(model, "save_pretrained"):
            _save_pretrained(model, folder, state)
        else:
            _save_copies(state or model.state_dict(), folder / _PLAIN_FILE)
        if hasattr(model, "peft_config"):
            tensors = state or model.state_dict()
            buffers = [name for name, _ in model.named_buffers() if name in tensors]
            if beside := trained_beside_the_adapter(model) + buffers:
                _save_copies({name: tensors[name] for name in beside}, folder / _BESIDE_THE_ADAPTER)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    return write


def trained_beside_the_adapter(model: PreTrainedModel) -> list[str]:
    """Name the trained weights that are not the adapter's, and which PEFT therefore does not save."""
    adapters = getattr(model, "peft_config", {})
    saves_biases = any(getattr(config, "bias", "none") != "none" for config in adapters.values())
    trained = [name for name, weight in base_weights(model).items() if weight.requires_grad] if adapters else []
    return [name for name in trained if not (saves_biases and name.endswith(".bias"))]


def _save_copies(tensors: dict[str, Tensor], path: Path) -> None:
    """Save copies of the tensors, since safetensors refuses tied weights and views."""
    save_file({name: it.to("cpu", copy=True).contiguous() for name, it in tensors.items()}, path)


def _save_pretrained(model: PreTrainedModel, folder: Path, state: dict[str, Tensor] | None) -> None:
    """Save a model with its generation config, which PEFT leaves out, and for which transformers may refuse it all."""
    config, changes = getattr(model, "generation_config", None), []
    try:
        if isinstance(config, GenerationConfig) and "generation_config" in vars(model):
            config.validate(strict=True)
    except ValueError as fault:  # say, a temperature without `do_sample`
        log.warning(f"The generation config is saved as it is, although transformers objects: {one_line(fault)}")
        changes = [(model, "generation_config", GenerationConfig())]
    with overriding(changes):
        model.save_pretrained(folder, **({"state_dict": state} if state else {}))
    if isinstance(config, GenerationConfig) and (changes or hasattr(model, "peft_config")):
        config.to_json_file(folder / "generation_config.json")


def read_weights(model: PreTrainedModel, folder: Path) -> None:
    """Read weights back into the model that wrote them, in place."""
    model = uncompiled(model)
    if not hasattr(model, "save_pretrained"):
        model.load_state_dict(load_file(folder / _PLAIN_FILE))
    elif hasattr(model, "peft_config"):
        _read_adapters(model, folder)
    else:
        files = [deferred_file(path) for path in sorted(folder.glob("model*.safetensors"))]
        if _are_its_weights({name for tensors in files for name in tensors}, model):
            for tensors in files:  # what the files lack is tied to what they hold
                model.load_state_dict(tensors, strict=False)
        else:  # the family stores its weights in another form than it holds them
            with deferring():
                converted = type(model).from_pretrained(folder, dtype=model.dtype)
            model.load_state_dict(converted.state_dict())


def _read_adapters(model: PreTrainedModel, folder: Path) -> None:
    for name in model.peft_config:
        place = folder / name  # PEFT puts each adapter but `default` in a folder of its name
        if (place / "adapter_config.json").exists() or name == "default" or len(model.peft_config) == 1:
            stored = peft().load_peft_weights(str(place if place.is_dir() else folder), device="cpu")
            peft().set_peft_model_state_dict(model, stored, adapter_name=name)
    if (folder / _BESIDE_THE_ADAPTER).exists():
        model.load_state_dict(load_file(folder / _BESIDE_THE_ADAPTER), strict=False)


def _are_its_weights(names: set[str], model: PreTrainedModel) -> bool:
    """Tell whether the names are the model's own for all of its weights, and no others."""
    state = model.state_dict(keep_vars=True)
    return names <= state.keys() and {id(state[name]) for name in names} >= set(map(id, model.parameters()))
