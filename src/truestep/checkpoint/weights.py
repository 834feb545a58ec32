"""Writes a model's weights to a folder and reads them back: a transformers model, an adapter, or any module."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from truestep.checkpoint import for_resuming
from truestep.checkpoint.adapter_files import read_adapters, save_copies, write_adapters
from truestep.checkpoint.manifest import read_manifest
from truestep.distributed.base import Processes
from truestep.errors import one_line
from truestep.models import changes
from truestep.models.deferred import deferred_file, deferring
from truestep.models.modes import overriding
from truestep.models.parts import base_model_of, has_adapter, stored_buffers, uncompiled
from truestep.models.processor_files import processor_files
from truestep.parallel.placing import between_steps, needs_all_ranks
from truestep.parallel.tensors import local

log = logging.getLogger(__name__)

_PLAIN_FILE = "model.safetensors"


def saves_an_adapter(model: PreTrainedModel) -> bool:
    """Tell whether only an adapter is saved. A plain module that has one inside is saved whole."""
    return has_adapter(model) and hasattr(uncompiled(model), "save_pretrained")


def changed_in_base(model: PreTrainedModel, processes: Processes) -> list[str]:
    """Name the tensors under an adapter that its base's files do not hold. For a sharded model, all ranks call it."""
    if not has_adapter(model):
        return []
    with between_steps(model):
        changes.review(model, local)
        if needs_all_ranks(model):  # each has seen only its own rows
            found = processes.gather("the changes to the base", changes.changed_names(model))
            changes.mark(model, [name for names in found for name in names])
        return changes.changed_names(model)


def model_writer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, state: dict[str, Tensor] | None = None
) -> Callable[[Path], None]:
    """Return a function that saves the model and its tokenizer to a folder. `state` replaces its `state_dict`."""
    model = uncompiled(model)
    model = model if has_adapter(model) else base_model_of(model)

    def write(folder: Path) -> None:
        if saves_an_adapter(model):
            write_adapters(model, folder, state)
            if isinstance(config := getattr(model, "generation_config", None), GenerationConfig):
                config.to_json_file(folder / "generation_config.json")  # which PEFT leaves out
        elif hasattr(model, "save_pretrained"):
            _save_pretrained(model, folder, state)
        else:
            save_copies(model.state_dict() if state is None else state, folder / _PLAIN_FILE)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        if not hasattr(tokenizer, "tokenizer"):  # which a processor has
            for name, content in processor_files(model).items():
                (folder / name).write_bytes(content)

    return write


def _save_pretrained(model: PreTrainedModel, folder: Path, state: dict[str, Tensor] | None) -> None:
    """Save a model with its generation config, for which transformers may refuse it all."""
    config, stand_in = getattr(model, "generation_config", None), []
    try:
        if isinstance(config, GenerationConfig) and "generation_config" in vars(model):
            config.validate(strict=True)
    except ValueError as fault:  # say, a temperature without `do_sample`
        log.warning(f"The generation config is saved as it is, although transformers objects: {one_line(fault)}")
        stand_in = [(model, "generation_config", GenerationConfig())]
    with overriding(stand_in):
        model.save_pretrained(folder, **({} if state is None else {"state_dict": dict(state)}))
    if isinstance(config, GenerationConfig) and stand_in:
        config.to_json_file(folder / "generation_config.json")


@contextmanager
def saving_on_this_rank(model: PreTrainedModel) -> Iterator[None]:
    """Let `save_pretrained` write here. transformers has it write nothing, silently, on any rank but 0."""
    with ExitStack() as stack:
        for part in model.modules():
            if hasattr(type(part), "should_save_on_this_rank"):
                stack.enter_context(patch.object(part, "should_save_on_this_rank", bool))
        yield


def write_for_resuming(
    model: PreTrainedModel, folder: Path, state: dict[str, Tensor] | None, frozen: dict[str, str]
) -> None:
    """Add to a checkpoint what `read_weights` needs, whatever a script has saved there."""
    if saves_an_adapter(model):
        (folder / for_resuming.FOLDER).mkdir(exist_ok=True)
        write_adapters(uncompiled(model), folder / for_resuming.FOLDER, state)
    else:
        for_resuming.write_missing(folder, state or uncompiled(model).state_dict(), frozen)


def read_weights(model: PreTrainedModel, folder: Path, *, may_be_partial: bool = False) -> list[str]:
    """Read weights back into the model that wrote them, in place. Name those that the folder cannot give back."""
    model = uncompiled(model)
    if for_resuming.has_index(folder):
        return for_resuming.read_indexed(model, folder)
    if not hasattr(model, "save_pretrained"):
        return list(model.load_state_dict(load_file(folder / _PLAIN_FILE), strict=not may_be_partial).missing_keys)
    if has_adapter(model):
        is_apart = any((folder / for_resuming.FOLDER).rglob("adapter_config.json"))
        read_adapters(model, folder / for_resuming.FOLDER if is_apart else folder)
        return []
    files = [deferred_file(path) for path in sorted(folder.glob("model*.safetensors"))]
    names, state = {name for tensors in files for name in tensors}, model.state_dict(keep_vars=True)
    if names and names <= state.keys():
        held = {id(state[name]) for name in names}  # and so what is tied to them
        lacking = [name for name, weight in model.named_parameters() if id(weight) not in held]
        if may_be_partial or not lacking:
            for tensors in files:
                model.load_state_dict(tensors, strict=False)
            return lacking
    with deferring():  # the family stores its weights in another form than it holds them
        converted = type(model).from_pretrained(folder, dtype=model.dtype)
    model.load_state_dict(converted.state_dict(keep_vars=True))
    return []


def go_back_to(model: PreTrainedModel, checkpoint: Path, processes: Processes) -> list[str]:
    """Give the model the weights of an earlier step of its run. Name those that cannot be had back."""
    changed = changed_in_base(model, processes)
    left = read_weights(model, checkpoint)
    if not (changed and saves_an_adapter(model)):
        return left
    then = read_manifest(checkpoint).get("model", {}).get("changed", changed)
    return [name for name in changes.go_back(model, then, local) if name not in stored_buffers(uncompiled(model))]
