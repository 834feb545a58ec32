"""The flags that say how the model is loaded, and with which adapter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.compat.datasets import OF_BUFFERS
from truestep.compat.model_config import ModelSettings
from truestep.config.values import setting
from truestep.errors import InputError


@dataclass(kw_only=True)
class ModelFlags(ModelSettings):
    _upstream_settings = {**ModelSettings._upstream_settings, **OF_BUFFERS}  # noqa: RUF012

    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting(
        None,
        "To load the weights in. Unset: float32, but under bf16 the frozen ones in bfloat16. "
        "`ModelConfig` defaults to float32.",
    )
    device_map: dict[str, Any] | str | None = setting(None, "Load straight onto one device; `auto` is this process's.")

    def added_to(self, model_init_kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return `model_init_kwargs` with the flags that `from_pretrained` takes."""
        flags = {name: getattr(self, name) for name in ("dtype", "attn_implementation", "device_map")}
        own = {key: it for key, it in ({"revision": self.model_revision} | flags).items() if it is not None}
        given = model_init_kwargs or {}
        if twice := [key for key, value in own.items() if given.get(key, value) != value]:
            raise InputError(f"model_init_kwargs has another {' and '.join(twice)} than the setting for it. Give one.")
        return given | own if own else model_init_kwargs

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from self._idle_without("use_peft")
        yield from self._idle_without("load_in_4bit")
