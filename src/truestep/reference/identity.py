"""Telling a model by its content."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from truestep.models.precision import Precision
from truestep.parallel.base import local, whole

# What a config records that cannot change a score.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "dtype", "output_router_logits", "transformers_version", "use_cache"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
}
_TENSORS_AT_ONCE = 8


def fingerprint(model: Any, precision: Precision) -> str:
    """Of all that decides a model's scores, whatever its name, device or sharding."""
    adapters = {name: vars(config) for name, config in getattr(model, "peft_config", {}).items()}
    facts = {
        "config": model.config.to_dict(),
        "adapters": [adapters, getattr(model, "active_adapters", None) if adapters else None],
        "precision": [precision.autocast_dtype, torch.backends.cuda.matmul.fp32_precision == "tf32"],
    }
    hasher = hashlib.sha256(json.dumps(_essential(facts), sort_keys=True, default=str).encode())
    tensors = list({id(it): (name, it) for name, it in model.state_dict(keep_vars=True).items()}.values())
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for start in range(0, len(tensors), _TENSORS_AT_ONCE):
            some = tensors[start : start + _TENSORS_AT_ONCE]
            hasher.update(repr([(name, it.dtype, tuple(it.shape)) for name, it in some]).encode())
            contents = [_bytes_of(whole(it.data)).cpu().numpy() for _, it in some]
            hasher.update(b"".join(threads.map(lambda content: hashlib.sha256(content).digest(), contents)))
    return hasher.hexdigest()[:32]


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Of this process's parts. Far quicker than a fingerprint, and enough to tell whether they have been changed."""
    contents = (_bytes_of(local(tensor).data) for tensor in tensors)
    return [int((it if len(it) % 8 or it.storage_offset() % 8 else it.view(torch.int64)).sum()) for it in contents]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its weights, each once, and the buffers that are saved."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return {name: it for name, it in (*model.named_parameters(), *model.named_buffers()) if id(it) in saved}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8) if tensor.numel() else torch.zeros(0, dtype=torch.uint8)


def _essential(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _essential(part) for name, part in value.items() if name not in _INCIDENTAL}
    if isinstance(value, list | tuple):
        return [_essential(part) for part in value]
    return sorted(value) if isinstance(value, set) else value
