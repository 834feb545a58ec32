"""Writes an adapter with all that its base lacks, and reads it back into the model that wrote it."""

import json
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, first_few
from truestep.models import changes
from truestep.models.adapters import peft, unmatched
from truestep.models.classes import has_two_classes
from truestep.models.frozen import rounded_weights, widen
from truestep.models.modes import in_mode, overriding
from truestep.models.parts import base_model_of, is_classifier, stored_buffers, tokenizer_of, uncompiled
from truestep.models.stored_adapter import BASE_CHANGES, BESIDE, PREFIX, WEIGHTS
from truestep.parallel.tensors import is_sharded, local

log = logging.getLogger(__name__)

State = dict[str, Tensor]


def write_adapters(model: PreTrainedModel, folder: Path, state: State | None) -> None:
    """Write PEFT's files, with the base's changed tensors in them, and beside them what PEFT would lose."""
    state, base = model.state_dict() if state is None else state, base_model_of(model)
    with in_mode(model, training=False), _with_whole_prompt_encoder(model, state), torch.no_grad():
        if base is model:
            _write_without_wrapper(model, folder, state)
        else:
            model.save_pretrained(folder, state_dict=state)
        own = (peft().get_peft_model_state_dict(model, state, name, False, False) for name in model.peft_config)
        written = [it for tensors in own for it in tensors.values()]
    is_written = set(map(_identity, written)).__contains__
    # A tied one goes under each of its names, since transformers' own loading of an adapter unties what it loads.
    changed = [name for name in _saved_changes(model) if name in state]  # which a script may have filtered
    of_base = {name: state[name] for name in changed if not is_written(_identity(state[name]))}
    holds_layers = any(".base_layer." in name for name in of_base)
    for name in model.peft_config:
        place = _place_of(name, model, folder)
        _add_tensors(place / WEIGHTS, {PREFIX * (base is model) + key: it for key, it in of_base.items()})
        _mend_config(place / "adapter_config.json", model, name, holds_layers=holds_layers)
        if isinstance(base, PreTrainedModel):
            _write_json({"class": type(base).__name__, "config": changes.changed_config(model)}, place / BASE_CHANGES)

    of_adapters = dict(model.named_parameters()).keys() & state.keys() - changes.tensors_of_base(model).keys()
    for_resuming = sorted(name for name in of_adapters if not is_written(_identity(state[name])))
    trained, buffers = _once(of_base).keys() & changes.trained_names(model), stored_buffers(model).keys() & state.keys()
    if beside := {name: state[name] for name in (*trained, *buffers, *for_resuming)}:
        save_copies(beside, folder / BESIDE, {"for_resuming": json.dumps(for_resuming)})


def read_adapters(model: PreTrainedModel, folder: Path) -> None:
    own, rounded = changes.tensors_of_base(model), rounded_weights(model)
    beside = load_file(folder / BESIDE) if (folder / BESIDE).exists() else {}
    widen(own[name] for name, it in beside.items() if own.get(name) in rounded and it.dtype == torch.float32)
    changes.keep_first_values(model, beside, local)
    for name, config in model.peft_config.items():
        place = _place_of(name, model, folder)
        if place != folder and not place.is_dir():  # older checkpoints hold only the one in use after `add_adapter`
            continue
        stored = peft().load_peft_weights(str(place), device="cpu")
        if base_model_of(model) is model:
            stored = {key.removeprefix(PREFIX): it for key, it in stored.items()}
        if config.is_prompt_learning:
            stored |= _prompt_embeddings(model, name, beside, folder)
        changes.keep_first_values(model, stored, local)
        _set_adapter(model, name, stored, folder)
        changes.mark(model, stored)
    model.load_state_dict(beside, strict=False)
    changes.mark(model, [name for name in beside if isinstance(own.get(name), nn.Parameter)], as_trained=True)


def explain_adapter(model: PreTrainedModel, processing_class: Any) -> None:
    """Say what a saved adapter holds besides itself, and what must be done by hand to load it with PEFT."""
    model = uncompiled(model)
    base, tensors = base_model_of(model), changes.tensors_of_base(model)
    if of_base := _once({name: tensors[name] for name in _saved_changes(model)}):
        names = first_few([changes.plain_name(name.removeprefix(PREFIX)) for name in of_base], ", ", shown=2)
        size = sum(it.numel() * it.element_size() for it in of_base.values()) / 1e6
        log.info(f"The adapter also holds what its base's files lack ({size:,.1f} MB): {names}.")
    if base is not model and "default" in model.peft_config and (in_use := model.active_adapter) != "default":
        log.warning(
            f"The adapter in use, {in_use!r}, is in the subfolder of that name. The folder itself has `default`."
        )
    config = changes.changed_config(model)
    rows = config.get("text_config", config).get("vocab_size")
    if rows and not (
        processing_class and changes.stored_vocabulary(model) < rows == len(tokenizer_of(processing_class))
    ):
        log.warning(
            f"The model has {rows:,} tokens and its base has not, so PEFT loads this adapter only after "
            f"base.resize_token_embeddings({rows}). truestep and `truestep merge` do that themselves."
        )
    if isinstance(base, PreTrainedModel) and is_classifier(base):
        pad = getattr(base.config.get_text_config(), "pad_token_id", None)
        log.info(
            f"PEFT keeps no config, so load its base with num_labels={base.config.num_labels} and set "
            f"config.get_text_config().pad_token_id = {pad}. `truestep merge` does both."
        )
    elif isinstance(base, PreTrainedModel) and has_two_classes(base.config):
        log.info(f"The adapter fits {type(base).__name__}, and not the language model that AutoModelForCausalLM loads.")


def save_copies(tensors: State, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Save copies of the tensors, since safetensors refuses tied weights and views."""
    save_file({name: it.detach().to("cpu", copy=True).contiguous() for name, it in tensors.items()}, path, metadata)


def _saved_changes(model: PreTrainedModel) -> list[str]:
    """Leave out the layers in whose place `modules_to_save` has put a copy."""
    return [name for name in changes.changed_names(model) if ".original_module." not in name]


def _place_of(name: str, model: PreTrainedModel, folder: Path) -> Path:
    """PEFT looks for the adapter `default` in the folder itself, and transformers for the one in use."""
    return folder if name == (_active_adapter(model) if base_model_of(model) is model else "default") else folder / name


def _write_without_wrapper(model: PreTrainedModel, folder: Path, state: State) -> None:
    """Write the adapters of a model that has them in its layers, after `add_adapter` or an earlier trainer."""
    for name, config in model.peft_config.items():
        config.save_pretrained(str(place := _place_of(name, model, folder)))
        tensors = peft().get_peft_model_state_dict(model, state, name)
        save_copies({PREFIX + key: it for key, it in tensors.items()}, place / WEIGHTS, {"format": "pt"})


def _add_tensors(path: Path, tensors: State) -> None:
    """Add the base's tensors to PEFT's file. PEFT loads all that it finds there into the tensors of those names."""
    with safe_open(path, "pt") as file:
        is_lacking = not tensors.keys() <= set(file.keys())
    if is_lacking:
        save_copies(load_file(path) | tensors, longer := path.with_suffix(".new"), {"format": "pt"})
        longer.replace(path)


def _mend_config(path: Path, model: PreTrainedModel, name: str, *, holds_layers: bool) -> None:
    stored, base = json.loads(path.read_text(encoding="utf-8")), base_model_of(model)
    mended = dict(stored)
    if holds_layers and changes.rewrites_unrepeatably(model.peft_config[name]):
        mended["init_lora_weights"] = True  # the file holds the outcome, and to repeat it may need the user's data
    if isinstance(base, PreTrainedModel):
        mended["base_model_name_or_path"] = stored["base_model_name_or_path"] or base.name_or_path or None
        is_whole = stored["task_type"] == "CAUSAL_LM" and has_two_classes(base.config)
        if (is_whole and not model.peft_config[name].is_prompt_learning) or (base is model and not stored["task_type"]):
            # `AutoPeftModelForCausalLM` loads the class that is named here, but only for an adapter without a task.
            named = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            mended |= {"task_type": None, "auto_mapping": named}
    if mended != stored:
        _write_json(mended, path)


def _set_adapter(model: PreTrainedModel, name: str, stored: State, folder: Path) -> None:
    try:
        unknown = peft().set_peft_model_state_dict(model, stored, adapter_name=name).unexpected_keys
    except KeyError as error:
        raise InputError(f"{folder} does not fit the model: it lacks {error}.") from error
    if unknown := unmatched(unknown):
        raise InputError(f"{folder} does not fit the model, which lacks {first_few(unknown, ', ', shown=2)}.")


def _prompt_embeddings(model: PreTrainedModel, name: str, beside: State, folder: Path) -> State:
    """Return a prompt encoder's input, in place of the output that PEFT has saved and would load there."""
    if (embeddings := beside.get(f"prompt_encoder.{name}.embedding.weight")) is not None:
        return {"prompt_embeddings": embeddings}
    if len(list(model.prompt_encoder[name].children())) > 1:
        log.warning(f"{folder} holds the virtual tokens but not the encoder that made them, so that is not restored.")
    return {}


def _with_whole_prompt_encoder(model: PreTrainedModel, state: State) -> AbstractContextManager[None]:
    """PEFT runs a prompt encoder to save its output, which rank 0 cannot do on shards."""
    if (encoder := model._modules.get("prompt_encoder")) is None or not any(map(is_sharded, encoder.parameters())):
        return nullcontext()
    return overriding(
        (module, "_parameters", {name: state.get(f"{path}.{name}") for name in module._parameters})
        for path, module in encoder.named_modules(prefix="prompt_encoder")
    )


def _active_adapter(model: PreTrainedModel) -> str:
    in_use = (it for module in model.modules() for it in vars(module).get("_active_adapter") or ())
    return next((it for it in in_use if it in model.peft_config), next(iter(model.peft_config)))


def _identity(tensor: Tensor) -> tuple[int, torch.Size]:
    return (id(tensor) if is_sharded(tensor) else tensor.data_ptr()), tensor.shape


def _once(tensors: State) -> State:
    """Keep a tied tensor under its first name."""
    first = {_identity(it): name for name, it in reversed(tensors.items())}
    return {name: it for name, it in tensors.items() if first[_identity(it)] == name}


def _write_json(content: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True, default=str) + "\n", encoding="utf-8")
