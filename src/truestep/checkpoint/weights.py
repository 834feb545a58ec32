"""A model's weights to a folder and back: a transformers model, an adapter, or any other module."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_model

_PLAIN_FILE = "model.safetensors"


def write_weights(model: Any, folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        save_model(model, str(folder / _PLAIN_FILE))


def read_weights(model: Any, folder: Path) -> None:
    """Into the model that wrote them, in place."""
    if not hasattr(model, "save_pretrained"):
        load_model(model, folder / _PLAIN_FILE)
    elif (folder / "adapter_config.json").exists():
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
    elif _stored_names(shards := sorted(folder.glob("model*.safetensors"))) <= model.state_dict().keys():
        for shard in shards:  # what the files lack is tied to what they hold
            model.load_state_dict(load_file(shard), strict=False)
    else:  # the family stores its weights in another form than it holds them
        model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())


def _stored_names(shards: list[Path]) -> set[str]:
    names: set[str] = set()
    for shard in shards:
        with safe_open(shard, framework="pt") as file:
            names.update(file.keys())
    return names
