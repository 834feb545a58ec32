"""What a user has done to a model, found without running it: hooks, layers of their own, and unusual adapters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, cast

from torch import nn
from transformers import PreTrainedModel

from truestep.scoring.hooks import KINDS, is_library, is_users, table_of, users_hooks

_REPLACEABLE = ("forward", "_loss_function")  # on an instance


class Alterations:
    """A model's alterations at one moment."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.hooks = users_hooks(model)
        self.layers = {it: name or type(it).__name__ for name, it in model.named_modules() if _is_users_layer(it)}
        """The modules that run code of the user's, with their names."""
        self._modules, self._weights = list(model.modules()), list(model.parameters())
        self._config = model.config.get_text_config()
        self._attributes: list[dict[str, Any]] = [vars(it) for it in self._modules]
        self._tables = [table_of(it, kind) for it in (None, *self._modules) for kind in (*KINDS, "_modules")]
        self._state = self._current_state()

        adapters = getattr(model, "peft_config", {}).values()
        self.invocations = [it for config in adapters if (it := getattr(config, "alora_invocation_tokens", None))]
        """The tokens after which each aLoRA adapter applies."""
        variants = (type(it).__name__ for module in self._attributes for it in module.get("lora_variant", {}).values())
        is_lora = all(it.peft_type == "LORA" for it in adapters) and all(it.startswith("Dora") for it in variants)
        self.has_unknown_layers = bool(self.layers) or not is_lora
        """Whether it has layers that are not known to treat every token alike."""
        trained = [it.requires_grad for it in self._weights] if self.has_unknown_layers else None
        self._patches = {it: self._patches_of(it) for it in self.layers}
        self.structure = self._modules, self._classes(), self._patches, self._settings(), trained
        """All but the hooks that a probe's verdict depends on."""

    def are_current(self) -> bool:
        """Tell whether the model is as it was. This runs at every step, so its loops are the interpreter's own."""
        return self._current_state() == self._state

    def are_like(self, other: "Alterations") -> bool:
        return (self.hooks, self.structure) == (other.hooks, other.structure)

    @contextmanager
    def with_its_forwards(self) -> Iterator[None]:
        """Give each module, for a while, the `forward` of the user's that was set on it then, or none."""
        with ExitStack() as stack:
            for module, attributes in zip(self._modules, self._attributes, strict=True):
                then, now = self._patches.get(module, {}).get("forward"), self._patches_of(module).get("forward")
                if then is not now:
                    stack.callback(_set_forward, attributes, attributes.get("forward"))
                    _set_forward(attributes, then)
            yield

    def _current_state(self) -> list[Any]:
        return [
            list(chain.from_iterable(map(dict.values, filter(None, self._tables)))),
            *(list(map(dict.get, self._attributes, repeat(name))) for name in _REPLACEABLE),
            [it.requires_grad for it in self._weights],
            self._classes(),
            self._settings(),
        ]

    def _classes(self) -> tuple[list[Any], list[Any]]:
        classes: list[Any] = list(map(type, self._modules))
        return classes, [it.forward for it in dict.fromkeys(classes)]

    def _settings(self) -> dict[str, Any]:
        """Return the config's scale and cap of the logits, which the head holds as they were measured."""
        return {name: it for name, it in vars(self._config).items() if "logit" in name and not isinstance(it, bool)}

    @staticmethod
    def _patches_of(module: nn.Module) -> dict[str, Any]:
        return {name: it for name in _REPLACEABLE if (it := vars(module).get(name)) is not None and is_users(it)}


def _is_users_layer(module: nn.Module) -> bool:
    return _is_users_class(cast(Any, type(module)), type(module).forward) or bool(Alterations._patches_of(module))


@lru_cache(maxsize=256)
def _is_users_class(kind: type, forward: object) -> bool:
    return is_users(forward) or not all(is_library(it.__module__) for it in kind.__mro__)


def _set_forward(attributes: dict[str, Any], forward: object) -> None:
    attributes.pop("forward", None)
    if forward is not None:
        attributes["forward"] = forward
