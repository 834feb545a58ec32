"""Reads from a model's config what depends on length or on certain tokens, which a short probe cannot see."""

from collections.abc import Collection, Sequence

from transformers import PreTrainedConfig

from truestep.scoring.layouts import Layout


def row_limit(config: PreTrainedConfig, layout: Layout, windows_handled: Collection[int | None]) -> int | None:
    """Return how many tokens may share a row of a tree or a packed batch before the model computes something else.

    `windows_handled` are those that the layers gave the tree's attention, and none where the model's own runs.
    """
    limits = [getattr(config, name, None) for name in ("attention_chunk_size", "index_topk", "keep_window_size")]
    if getattr(config, "attn_temperature_tuning", False):  # scales queries by their index in the row
        limits.append(config.floor_scale - 1)
    if not windows_handled:  # some families keep a causal mask of this size
        limits.append(getattr(config, "max_position_embeddings", None))
    elif (window := _sliding_window(config)) not in windows_handled:
        limits.append(window)
    return min(filter(None, limits), default=None) if layout in ("tree", "packed") else None


def rope_limit(config: PreTrainedConfig) -> int | None:
    """Return the length from which rotary frequencies follow the longest sequence in the batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if "dynamic" in (kind := rope.get("rope_type", "")):
            limits.append(config.max_position_embeddings)
        elif kind == "longrope":
            limits.append(rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return min(limits, default=None)


def within_all(config: PreTrainedConfig, most: int) -> int:
    """Return a number of tokens that may share a row in any layout."""
    rope = rope_limit(config)
    return min(filter(None, [most, row_limit(config, "tree", ()), _sliding_window(config), rope and rope - 1]))


def failure_of_alora(invocations: Collection[Sequence[int]], layout: Layout) -> str | None:
    """Say why a layout does not suit aLoRA adapters, each of which applies from its last invocation in a row."""
    if invocations and layout != "padded":
        return "aLoRA looks for its invocation tokens once in a row"
    return "aLoRA would take padding for its invocation tokens" if any(it[-1] == 0 for it in invocations) else None


def _sliding_window(config: PreTrainedConfig) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and not any("sliding" in kind for kind in layer_types):
        return None
    return getattr(config, "sliding_window", None)
