"""What differs between the supported versions of torch and transformers. No other module asks for a version."""

from inspect import signature
from typing import Any

from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel


def checkpointing_method(model: Any, action: str) -> Any:
    """The model's method to `enable` or `disable` activation checkpointing, which transformers has renamed."""
    return getattr(model, f"activation_checkpointing_{action}", None) or getattr(
        model, f"gradient_checkpointing_{action}"
    )


def is_checkpointing(model: Any) -> bool:
    """Whether activation checkpointing is on."""
    is_newer = hasattr(model, "is_activation_checkpointing")
    return model.is_activation_checkpointing if is_newer else model.is_gradient_checkpointing


DDP_WITHOUT_BUFFER_SYNC: dict[str, Any] = (
    {"forward_sync_buffers": False}
    if "forward_sync_buffers" in signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)

# torch 2.11 takes fewer key heads than query heads unasked, and rejects the argument.
VARLEN_WITH_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)
