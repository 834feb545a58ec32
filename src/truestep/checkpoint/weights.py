"""A model's weights to a folder and back: a transformers model, an adapter, or any other module."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from truestep.errors import one_line
from truestep.models.deferred import deferred_file, deferring
from truestep.models.parts import uncompiled

log = logging.getLogger(__name__)

_PLAIN_FILE = "model.safetensors"
_BESIDE_THE_ADAPTER = "beside_adapter.safetensors"


def model_writer(model: Any, tokenizer: Any, state: dict[str, Any] | None = None) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        write_weights(model, folder, state)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    return write


def write_weights(model: Any, folder: Path, state: dict[str, Any] | None = None) -> None:
    """`state` stands in for the `state_dict` of a model that is in shards."""
    model = uncompiled(model)
    if hasattr(model, "save_pretrained"):
        with _whatever_its_generation_config(model, folder):
            model.save_pretrained(folder, **({"state_dict": state} if state else {}))
        if hasattr(model, "peft_config") and isinstance(
            config := getattr(model, "generation_config", None), GenerationConfig
        ):
            config.to_json_file(folder / "generation_config.json")  # PEFT leaves it out, and with it where to stop
        if beside := _beside_the_adapter(model, state or model.state_dict()):
            save_file(beside, folder / _BESIDE_THE_ADAPTER)
    else:  # copies, since safetensors refuses tied weights and views
        copies = {
            name: it.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, it in (state or model.state_dict()).items()
        }
        save_file(copies, folder / _PLAIN_FILE)


def trained_beside_the_adapter(model: Any) -> list[str]:
    """PEFT does not save these."""
    adapters = getattr(model, "peft_config", {})
    saves_biases = any(getattr(config, "bias", "none") != "none" for config in adapters.values())
    return [
        name
        for name, weight in (model.named_parameters() if adapters else ())
        if weight.requires_grad and adapters.keys().isdisjoint(name.split("."))
        if not (saves_biases and name.endswith(".bias"))
    ]


def _beside_the_adapter(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    buffers = [name for name, _ in model.named_buffers() if name in state] if hasattr(model, "peft_config") else []
    return {name: state[name].to("cpu", copy=True).contiguous() for name in trained_beside_the_adapter(model) + buffers}


@contextmanager
def _whatever_its_generation_config(model: Any, folder: Path) -> Iterator[None]:
    """`save_pretrained` writes no weights if, say, a temperature is set without `do_sample`."""
    config, fault = vars(model).get("generation_config"), None
    try:
        if isinstance(config, GenerationConfig):
            config.validate(strict=True)
    except ValueError as error:
        fault = error
    if config is None or fault is None:
        yield
        return
    log.warning(f"The generation config is saved as it is, although transformers objects: {one_line(fault)}")
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = config
    config.to_json_file(folder / "generation_config.json")


def read_weights(model: Any, folder: Path) -> None:
    """Into the model that wrote them, in place."""
    model = uncompiled(model)
    if not hasattr(model, "save_pretrained"):
        model.load_state_dict(load_file(folder / _PLAIN_FILE))
    elif hasattr(model, "peft_config"):
        from peft import load_peft_weights, set_peft_model_state_dict

        for name in model.peft_config:  # PEFT puts each adapter but `default` in a folder of its name
            if (
                ((place := folder / name) / "adapter_config.json").exists()
                or name == "default"
                or len(model.peft_config) == 1
            ):
                stored = load_peft_weights(str(place if place.is_dir() else folder), device="cpu")
                set_peft_model_state_dict(model, stored, adapter_name=name)
        if (folder / _BESIDE_THE_ADAPTER).exists():
            model.load_state_dict(load_file(folder / _BESIDE_THE_ADAPTER), strict=False)
    elif _holds_just(shards := sorted(folder.glob("model*.safetensors")), model):
        for shard in shards:  # what the files lack is tied to what they hold
            model.load_state_dict(deferred_file(shard), strict=False)
    else:  # the family stores its weights in another form than it holds them
        with deferring():
            stored = type(model).from_pretrained(folder, dtype=model.dtype)
        model.load_state_dict(stored.state_dict())


def _holds_just(shards: list[Path], model: Any) -> bool:
    """Whether the files have the model's weights under its own names, and no others."""
    names: set[str] = set()
    for shard in shards:
        with safe_open(shard, framework="pt") as file:
            names.update(file.keys())
    state = model.state_dict(keep_vars=True)
    return names <= state.keys() and {id(state[name]) for name in names} >= set(map(id, model.parameters()))
