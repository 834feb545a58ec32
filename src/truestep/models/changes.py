"""Decides what of a model its base's files do not hold, and so must be saved with its adapter.

A tensor of the base counts as changed if it differed from the files when a trainer took the model, if it has been
trained since, or if a sample of its values has moved. The record stays on the model, for later trainers too.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedModel

from truestep.models.base_files import config_changes, stored_config, stored_tensors, was_read
from truestep.models.deferred import Deferred, blocks_of, is_deferred, leading_values, read
from truestep.models.parts import base_model_of, ends_of, has_adapter, stored_buffers, uncompiled

log = logging.getLogger(__name__)

Local = Callable[[Tensor], Tensor]
"""Gives this rank's part of a tensor."""

_RECORD = "_truestep_changes"
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter|_orig_mod|_checkpoint_wrapped_module)(?=\.)")
_REPEATED_ON_LOADING = ("pissa", "olora", "loftq")  # PEFT rewrites the base in the same way when it loads these


@dataclass
class _Record:
    base_name: str
    config: dict[str, Any] | None
    """The base's, as its files have it."""
    changed: set[str]
    trained: set[str] = field(default_factory=set)
    samples: dict[str, tuple[torch.Size, Tensor]] = field(default_factory=dict)
    first_values: dict[str, Tensor | None] = field(default_factory=dict)
    """Of the weights that a run may have to put back to its start: None until one is about to change."""


def plain_name(name: str) -> str:
    """Take an adapter's wrappers out of the name of a base's tensor."""
    return _WRAPPER.sub("", name)


def tensors_of_base(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the weights and saved buffers that are no adapter's, by their names in `model`, and tied ones by each."""
    model = uncompiled(model)
    prefix, adapters = _prefix(model), model.peft_config.keys()
    tensors = dict(model.named_parameters(remove_duplicate=False)) | stored_buffers(model)
    return {
        name: it for name, it in tensors.items() if name.startswith(prefix) and adapters.isdisjoint(name.split("."))
    }


def changed_names(model: PreTrainedModel) -> list[str]:
    """Name the tensors of the base that are not those of its files, as of the last `review`."""
    return _names_among(model, _record_of(model).changed)


def trained_names(model: PreTrainedModel) -> list[str]:
    """Name the weights of the base that are trained, or have been."""
    return _names_among(model, _record_of(model).trained)


def changed_config(model: PreTrainedModel) -> dict[str, Any]:
    """Return the values of the config that are not those of the base's files, such as labels or special tokens."""
    stored = _record_of(model).config
    found = {} if stored is None else config_changes(stored, base_model_of(uncompiled(model)).config.to_dict())
    repeated = ("num_hidden_layers", "layer_types") if _has_other_layers(model) else ()  # by PEFT, when it loads
    return {name: it for name, it in found.items() if name not in repeated}


def stored_vocabulary(model: PreTrainedModel) -> int:
    stored = _record_of(model).config or {}
    return (stored.get("text_config") or stored).get("vocab_size", 0)


def rewrites_unrepeatably(config: object) -> bool:
    """Tell whether an adapter's initialisation may rewrite the base with random draws, or by the user's data."""
    kind = getattr(config, "init_lora_weights", None)
    return isinstance(kind, str) and kind.startswith(("pissa_niter", "corda", "astra", "lora_ga"))


def mark(model: PreTrainedModel, names: Iterable[str], *, as_trained: bool = False) -> None:
    """Count those tensors as changed. Names of an adapter's own are passed over."""
    record, prefix = _record_of(model), _prefix(model)
    plain = {plain_name(name.removeprefix(prefix)) for name in tensors_of_base(model).keys() & set(names)}
    record.changed |= plain
    record.trained |= plain if as_trained else set()


def review(model: PreTrainedModel, local: Local) -> None:
    """Find what has been written to since the last review. The first one compares the model with its base's files."""
    if not has_adapter(model):
        return
    record, tensors = _record_of(model), tensors_of_base(model)
    merged = tuple(f"{name}." for name, it in uncompiled(model).named_modules() if vars(it).get("merged_adapters"))
    for plain, name in _plain_names(model).items():
        if plain in record.changed or name.startswith(merged) or not _is_comparable(own := local(tensors[name])):
            continue
        shape, sample = tensors[name].shape, _sample(own)
        shape_before, before = record.samples.setdefault(plain, (shape, sample))
        # Merging an adapter in for a while, as for generating, leaves its layers off by rounding.
        is_same = shape == shape_before and (
            _is_same(sample, before) or (".base_layer." in name and _is_near(sample, before))
        )
        if not is_same:
            record.changed.add(plain)


@contextmanager
def being_placed(model: PreTrainedModel, local: Local) -> Iterator[None]:
    """Wrap the moving or sharding of a model, after which a rank holds other values than it has sampled."""
    review(model, local)
    yield
    if record := vars(base_model_of(uncompiled(model))).get(_RECORD):
        record.samples.clear()
    review(model, local)


@contextmanager
def being_trained(model: PreTrainedModel, local: Local, changed_before: Iterable[str] | None) -> Iterator[None]:
    """Wrap a run, and note each weight that is unfrozen at an update.

    A run that may `go_back` names what was `changed_before` it, and the first values of the rest are then kept.
    """
    if not has_adapter(model):
        yield
        return
    waiting = {name: it for name, it in tensors_of_base(model).items() if isinstance(it, nn.Parameter)}

    def before_update(*_: object) -> None:
        if unfrozen := [name for name, weight in waiting.items() if weight.requires_grad]:
            keep_first_values(model, unfrozen, local)
            mark(model, unfrozen, as_trained=True)
            for name in unfrozen:
                del waiting[name]

    _warn_if_mostly_changed(model)
    _record_of(model).first_values = {} if changed_before is None else dict.fromkeys(waiting.keys() - changed_before)
    with register_optimizer_step_pre_hook(before_update):
        yield


def keep_first_values(model: PreTrainedModel, names: Iterable[str], local: Local) -> None:
    """Copy weights that are about to change for the first time, if the run may go back to an earlier step."""
    first_values, tensors = _record_of(model).first_values, tensors_of_base(model)
    for name in first_values.keys() & names:
        if first_values[name] is None:
            first_values[name] = local(tensors[name]).detach().to("cpu", copy=True)


@torch.no_grad()
def go_back(model: PreTrainedModel, changed_then: Iterable[str], local: Local) -> list[str]:
    """Undo the changes to tensors that were still the base's at an earlier step. Name those where that cannot be."""
    record, tensors, left = _record_of(model), tensors_of_base(model), []
    for name in sorted(set(changed_names(model)) - set(changed_then)):
        if (first := record.first_values.get(name)) is not None:
            local(tensors[name]).copy_(first)
        elif not tensors[name].requires_grad:
            left.append(name)
    record.first_values = {}
    return left


def _warn_if_mostly_changed(model: PreTrainedModel) -> None:
    ends = {weight for end in ends_of(model) for weight in end.parameters()}
    frozen = {name: it.numel() for name, it in tensors_of_base(model).items() if not (it.requires_grad or it in ends)}
    if (share := sum(frozen.get(name, 0) for name in changed_names(model)) / max(sum(frozen.values()), 1)) > 0.25:
        log.warning(
            f"{share:.0%} of the frozen weights are not those of the base's files, as after a merge or PiSSA's fast "
            "initialisation, so the adapter and each checkpoint hold them too. To keep those small, save the changed "
            "base first, and load the model from there."
        )


def _record_of(model: PreTrainedModel) -> _Record:
    base = base_model_of(model := uncompiled(model))
    name, record = vars(base).get("name_or_path") or "", vars(base).get(_RECORD)
    if record is None or record.base_name != name:
        revision = next(iter(model.peft_config.values())).revision
        config = stored_config(base, revision)
        record = _Record(name, config and config.to_dict(), _unlike_the_files(model, revision))
        vars(base)[_RECORD] = record
    return record


def _unlike_the_files(model: PreTrainedModel, revision: str | None) -> set[str]:
    tensors, base, names = tensors_of_base(model), base_model_of(model), _plain_names(model)
    in_memory = {plain: tensors[name] for plain, name in names.items() if _is_comparable(tensors[name])}
    if not in_memory:
        return set()
    if _has_other_layers(model) or (stored := stored_tensors(base, revision)) is None:
        weights = {name: it for name, it in in_memory.items() if isinstance(it, nn.Parameter)}
        unread = {name for name, it in weights.items() if not was_read(it)}
        is_marked = any(map(was_read, tensors.values()))  # a model that was built from a config has no files
        return unread if is_marked else set()
    rewritten = frozenset(
        f"{plain_name(path + '.')}weight"
        for path, module in base.named_modules()
        for name in getattr(module, "lora_A", None) or ()
        if getattr(model.peft_config.get(name), "init_lora_weights", None) in _REPEATED_ON_LOADING
    )
    ends = {weight for end in ends_of(base) for weight in end.parameters()}  # whose rows are often set one by one
    return {
        name
        for name, tensor in in_memory.items()
        if name not in rewritten and not (name in stored and _is_as_stored(tensor, stored[name], by_row=tensor in ends))
    }


def _has_other_layers(model: PreTrainedModel) -> bool:
    return any(getattr(config, "layer_replication", None) for config in model.peft_config.values())


def _is_as_stored(tensor: Tensor, stored: Tensor, *, by_row: bool) -> bool:
    if tensor.shape != stored.shape:
        return False
    if by_row and tensor.ndim == 2:
        pairs = zip(blocks_of(tensor), blocks_of(stored), strict=True)
        return all(_is_same(own[:, :8].cpu(), theirs[:, :8]) for own, theirs in pairs)
    own, theirs = leading_values(tensor), leading_values(stored)
    return _is_same(own[: len(theirs)], theirs[: len(own)])


def _is_same(now: Tensor, before: Tensor) -> bool:
    """Tell whether these are the earlier values, cast at most."""
    ways = (now.dtype, torch.bfloat16, torch.float16) if now.is_floating_point() else (now.dtype,)
    casts = (before.to(dtype).to(now.dtype) for dtype in ways)
    return any(torch.equal(now, it) or torch.equal(now.nan_to_num(), it.nan_to_num()) for it in casts)


def _is_near(now: Tensor, before: Tensor) -> bool:
    if not now.is_floating_point():
        return False
    rounding = max(1e-5, *(2 * torch.finfo(it.dtype).eps for it in (now, before)))
    return bool((now.float() - before.float()).norm() <= rounding * before.float().norm())


def _sample(tensor: Tensor) -> Tensor:
    """Copy the start of the first row, and the first value of every row, since rows may be changed one by one."""
    values = torch.atleast_1d(tensor.detach())
    if values.ndim > 1 and values.numel():
        values = torch.cat([values[0].flatten()[:1024], values[(slice(None), *[0] * (values.ndim - 1))]])
    return read(values).to("cpu", copy=True)


def _is_comparable(tensor: Tensor) -> bool:
    """Leave out what is still in its files, and quantised weights, which cannot be trained."""
    is_packed = isinstance(tensor, nn.Parameter) and tensor.element_size() == 1
    return type(tensor) in (Tensor, nn.Parameter, Deferred) and not (is_deferred(tensor) or is_packed or tensor.is_meta)


def _names_among(model: PreTrainedModel, plain_names: set[str]) -> list[str]:
    tensors = tensors_of_base(model)
    return [name for plain, name in _plain_names(model).items() if plain in plain_names or tensors[name].requires_grad]


def _plain_names(model: PreTrainedModel) -> dict[str, str]:
    """Map the names that the base's tensors have without an adapter to those that they have in `model`."""
    prefix = _prefix(model)
    return {plain_name(name.removeprefix(prefix)): name for name in tensors_of_base(model)}


def _prefix(model: PreTrainedModel) -> str:
    base = base_model_of(model := uncompiled(model))
    return next(f"{path}." if path else "" for path, module in model.named_modules() if module is base)
