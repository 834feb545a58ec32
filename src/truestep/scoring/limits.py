"""Reads from a model's config what depends on length, which a short probe cannot see."""

from collections.abc import Collection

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


def _sliding_window(config: PreTrainedConfig) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and not any("sliding" in kind for kind in layer_types):
        return None
    return getattr(config, "sliding_window", None)
