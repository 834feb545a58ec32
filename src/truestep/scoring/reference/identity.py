"""Identifies a model by its content."""

import hashlib
import json
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.distributed.base import Processes
from truestep.models.deferred import blocks_of
from truestep.models.frozen import rounded_weights
from truestep.models.generation import with_first_tokens
from truestep.models.parts import base_weights, uncompiled
from truestep.models.precision import Precision
from truestep.parallel.tensors import bytes_of, leading_bytes, local, map_once

# What a config records that cannot change a score.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "dtype", "output_router_logits", "transformers_version", "use_cache"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("init_lora_weights", "task_type"),
}
_TENSORS_IN_A_GROUP = 8  # part of the fingerprint's definition

Digests = dict[str, bytes]


def fingerprint(model: PreTrainedModel, precision: Precision | None, processes: Processes, known: Digests) -> str:
    """Hash all that decides a model's scores, whatever its name, device or placement. All ranks call it.

    A weight that truestep has rounded to bf16 counts as fp32: by its digest from before, if that is `known`.
    """
    adapters = _adapter_settings(model)
    with with_first_tokens(model):  # aligning them with the tokenizer changes no score
        config = _unusual(model.config, type(model.config).to_dict)
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    facts = {
        "config": [model.config.model_type, config],
        "adapters": [adapters, getattr(model, "active_adapters", None) if adapters else None],
        "precision": precision and [precision.autocast_dtype, uses_tf32],
    }
    hasher = hashlib.sha256(json.dumps(_essential(facts), sort_keys=True, default=str).encode())
    tensors, rounded = _deciding_tensors(model), rounded_weights(model)
    dtypes = {name: torch.float32 if it in rounded else it.dtype for name, it in tensors.items()}
    digests = known | _hash_tensors({name: it for name, it in tensors.items() if name not in known}, processes, dtypes)
    names = list(tensors)
    for start in range(0, len(names), _TENSORS_IN_A_GROUP):
        group = names[start : start + _TENSORS_IN_A_GROUP]
        hasher.update(repr([(name, dtypes[name], tuple(tensors[name].shape)) for name in group]).encode())
        hasher.update(b"".join(digests[name] for name in group))
    return processes.from_main("the reference", hasher.hexdigest)[:32]


def digests_of(model: PreTrainedModel, weights: Iterable[Tensor], processes: Processes) -> Digests:
    """Hash those weights as the fingerprint does. All ranks call it."""
    wanted = set(weights)
    return _hash_tensors({name: it for name, it in _deciding_tensors(model).items() if it in wanted}, processes, {})


def starts_of_base(model: PreTrainedModel, processes: Processes) -> dict[str, bytes]:
    """Return the start of each weight under an adapter, which tells bases apart. All ranks call it."""
    weights, rounded = base_weights(uncompiled(model)), rounded_weights(model)
    starts = dict(zip(weights, leading_bytes(list(weights.values()), processes), strict=True))
    for name, weight in weights.items():
        if (before := rounded.get(weight)) is not None:  # so that it is the same base with bf16 on or off
            now = torch.frombuffer(bytearray(starts[name]), dtype=torch.bfloat16)[: len(before)]
            starts[name] = bytes_of(before if torch.equal(before.bfloat16(), now) else now.float()).numpy().tobytes()
    return starts


def under_the_adapter(model: PreTrainedModel, starts: dict[str, bytes], held: Container[str]) -> dict[str, Any]:
    """Identify what an adapter's checkpoint depends on: its settings, and the weights other than those `held`."""
    hasher = hashlib.sha256(b"".join(start for name, start in starts.items() if name not in held))
    adapters = json.dumps(_essential(_adapter_settings(model)), sort_keys=True, default=str)
    return {"weights": hasher.hexdigest()[:32], "adapters": adapters}


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Sum the bytes of this rank's part of each tensor: far quicker than a fingerprint, and enough to show a change."""
    contents = (bytes_of(local(tensor).data) for tensor in tensors)
    return [int((it if len(it) % 8 or it.storage_offset() % 8 else it.view(torch.int64)).sum()) for it in contents]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's weights, each once, and the buffers that are saved."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return {name: it for name, it in (*model.named_parameters(), *model.named_buffers()) if id(it) in saved}


def _hash_tensors(tensors: dict[str, Tensor], processes: Processes, dtypes: dict[str, torch.dtype]) -> Digests:
    """Return the SHA-256 of each tensor's bytes, after a cast if `dtypes` names one. The ranks share the work."""

    def digest(name: str, tensor: Tensor) -> bytes:
        hasher = hashlib.sha256()
        for block in blocks_of(tensor):
            hasher.update(bytes_of(block.cpu().to(dtypes.get(name, tensor.dtype))).numpy().data)
        return hasher.digest()

    digests = processes.gather("the weights' digests", map_once(digest, tensors, processes))
    return {name: it for theirs in digests for name, it in theirs.items()}


def _deciding_tensors(model: nn.Module) -> dict[str, Tensor]:
    # Unsaved buffers count too: casting a model rounds RoPE's. Dynamic RoPE changes one, but keeps the original.
    saved, buffers = model.state_dict(keep_vars=True), dict(model.named_buffers(remove_duplicate=False))
    buffers = {name: buffers.get(name.replace("inv_freq", "original_inv_freq"), it) for name, it in buffers.items()}
    # And those are computed, so their last bits may depend on the machine.
    buffers = {name: it.half() if it.is_floating_point() and name not in saved else it for name, it in buffers.items()}
    return dict({id(it): (name, it) for name, it in saved.items() if name not in buffers}.values()) | buffers


def _adapter_settings(model: PreTrainedModel) -> dict[str, Any]:
    adapters = getattr(model, "peft_config", {})
    return {name: [type(config).__name__, _unusual(config, vars)] for name, config in adapters.items()}


def _unusual(config: object, as_dict: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Return a config's fields without the defaults, so that a field which a library adds changes nothing."""
    try:
        usual = as_dict(type(config)())
    except Exception:  # some configs need arguments
        usual = {}
    return {name: value for name, value in as_dict(config).items() if name not in usual or usual[name] != value}


def _essential(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _essential(part) for name, part in value.items() if name not in _INCIDENTAL}
    if isinstance(value, list | tuple):
        return [_essential(part) for part in value]
    return sorted(value) if isinstance(value, set) else value
