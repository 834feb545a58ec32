"""States that a model is put in for a while, and taken out of again."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from truestep.errors import InputError
from truestep.randomness import isolated
from truestep.versions import checkpointing_method, is_checkpointing

_NOISE_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|jitter")
_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def configs_of(model: nn.Module) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


@contextmanager
def attending_by(model: nn.Module, choose: Callable[[str], str]) -> Iterator[None]:
    """`choose` is given each part's `attn_implementation`, and returns the one to use."""
    before = [(config, config._attn_implementation) for config in configs_of(model)]
    try:
        for config, implementation in before:  # the key "" means this config, and not those nested in it
            config._attn_implementation = {"": choose(implementation)}
        yield
    finally:
        for config, implementation in before:
            config._attn_implementation = {"": implementation}


def is_flash(implementation: str | None) -> bool:
    return "flash" in (implementation or "")


@contextmanager
def without_cache(configs: list[Any]) -> Iterator[None]:
    """With a cache, transformers lets the sequences of a packed row see each other."""
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Where accelerate has been set up, transformers' detection losses reduce across processes in every pass."""
    state: Any = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state is None or (shared := state._shared_state).get("num_processes", 1) == 1:
        yield
        return
    state._shared_state = {}
    try:
        yield
    finally:
        state._shared_state = shared


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Put the model's stored buffers back afterwards."""
    state = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if id(buffer) in state
    ]
    try:
        yield
    finally:
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer.copy_(before))


@contextmanager
def on_trial(model: nn.Module, *, training: bool = False) -> Iterator[None]:
    """For passes that must leave no trace in buffers or random state. Dropout is off; BatchNorm is as in training."""
    with (
        keeping_buffers(model),
        in_mode(model, training=True),
        DropoutSwitch(model).off(),
        isolated(next(model.parameters()).device),
        # Trials run in fp32, which FlashAttention cannot, and on shapes that are not worth compiling.
        attending_by(model, lambda own: "eager" if is_flash(own) or own == "flex_attention" else own),
    ):
        for module in model.modules():
            module.training &= training or isinstance(module, nn.modules.batchnorm._BatchNorm)
        yield


class DropoutSwitch:
    """Turns dropout off without eval mode, which would turn activation checkpointing off too."""

    def __init__(self, model: nn.Module) -> None:
        # Attention's dropout is a bare number, on the module or on the config.
        self._rates: list[tuple[Any, str, float]] = [
            (owner, name, rate)
            for owner in [*model.modules(), *configs_of(model)]
            for name, rate in vars(owner).items()
            if isinstance(rate, float) and rate > 0
            if _NOISE_RATE.search(name) or (name == "p" and isinstance(owner, _DROPOUT_MODULES))
        ]

    def of_attention(self) -> list[str]:
        """The config's settings that turn dropout of attention weights on."""
        return [
            f"{name}={rate}"
            for owner, name, rate in self._rates
            if isinstance(owner, PreTrainedConfig) and name.startswith(("attention", "attn"))
        ]

    @contextmanager
    def off(self) -> Iterator[None]:
        try:
            for owner, name, _ in self._rates:
                setattr(owner, name, 0.0)
            yield
        finally:
            for owner, name, rate in self._rates:
                setattr(owner, name, rate)


@contextmanager
def checkpointing_activations(model: Any, options: dict[str, Any] | None) -> Iterator[None]:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"gradient_checkpointing is set, but {type(model).__name__} does not support it.")
    was_on = is_checkpointing(model)
    options = {"use_reentrant": False, **(options or {})}
    model_options = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
    checkpointing_method(model, "enable")(options, **model_options)
    try:
        yield
    finally:
        if not was_on:
            checkpointing_method(model, "disable")()
            model.disable_input_require_grads()
