"""What differs between the supported versions of torch and transformers. No other module asks for a version."""

from inspect import signature
from typing import Any

from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel


def checkpointing_method(model: PreTrainedModel, action: str) -> Any:
    """Return the model's method to `enable` or `disable` activation checkpointing, which transformers has renamed."""
    newer = getattr(model, f"activation_checkpointing_{action}", None)
    return newer or getattr(model, f"gradient_checkpointing_{action}")


def is_checkpointing(model: PreTrainedModel) -> bool:
    """Tell whether activation checkpointing is on."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        return False
    is_newer = hasattr(model, "is_activation_checkpointing")
    return model.is_activation_checkpointing if is_newer else model.is_gradient_checkpointing


_HAS_NEWER_DDP = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
DDP_WITHOUT_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEWER_DDP else "broadcast_buffers": False}

# torch 2.11 takes fewer key heads than query heads unasked, and rejects the argument.
_TAKES_GQA = "enable_gqa" in signature(varlen_attn).parameters
VARLEN_WITH_GROUPED_QUERIES: dict[str, Any] = {"enable_gqa": True} if _TAKES_GQA else {}


def fsdp_groups(unit: Any) -> list[Any]:
    """Return the groups of parameters that FSDP2 gathers for a module, without those of the units inside it."""
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def reset_fsdp(root: Any) -> None:
    """Reshard every unit, and have FSDP2 forget a pass that raised or that had no backward pass."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    shared, streams, idle = state._state_ctx, state._comm_ctx, type(state._training_state).IDLE
    for pending in (streams.all_gather_state, streams.reduce_scatter_state):
        if pending is not None and pending.event is not None:  # its buffer is freed below
            state._device_handle.current_stream().wait_event(pending.event)
    streams.all_gather_state = streams.reduce_scatter_state = shared.iter_forward_root = None
    streams.post_forward_order.clear()
    shared.post_backward_final_callback_queued = False
    for unit in shared.all_states:
        unit._training_state = idle
        if group := unit._fsdp_param_group:
            group._training_state = idle
            group.finalize_backward()  # waits for what it has in flight
            group.reshard()
