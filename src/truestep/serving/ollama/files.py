"""Completes a saved model's files with what Ollama's importer reads and transformers 5 no longer writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def complete(folder: Path, *, adds_bos: bool) -> None:
    with edited(folder / "config.json") as config:
        for part in filter(None, (config, config.get("text_config"))):
            part |= _older_rope_keys(part.get("rope_parameters") or {})
    with edited(folder / "tokenizer_config.json") as config:
        config |= {"add_bos_token": adds_bos, "add_eos_token": False}


def _older_rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    """Name the rotary positions as transformers 4 did. Without that Ollama takes a default, and says nothing."""
    if "full_attention" in rope:
        local = rope.get("sliding_attention", {}).get("rope_theta")
        return _older_rope_keys(rope["full_attention"]) | ({"rope_local_base_freq": local} if local else {})
    keys: dict[str, Any] = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if (kind := rope.get("rope_type", "default")) != "default":
        keys["rope_scaling"] = {name: it for name, it in rope.items() if name not in keys} | {"type": kind}
    return keys


@contextmanager
def edited(path: Path) -> Iterator[dict[str, Any]]:
    yield (content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
