"""An optimizer's state on disk, by the names of the weights, so that it loads on any number of processes."""

import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.checkpoint.manifest import sync
from truestep.distributed.base import Processes
from truestep.errors import InputError, first_few
from truestep.models.parts import uncompiled, weights_of
from truestep.parallel.tensors import is_sharded, local, whole

_FOLDER = "optimizer"
_ABOUT_THE_MACHINE = ("params", "param_names", "fused", "foreach", "capturable")
Piece = tuple[int, Any]
"""The first row, and a safetensors file that has the rows from there."""


def write_optimizer(optimizer: Optimizer, model: nn.Module, folder: Path, processes: Processes) -> dict[str, Any]:
    """All processes call it. It writes the tensors, and gives the rest."""
    saved, names = optimizer.state_dict(), _names(optimizer, model)
    weights = weights_of(optimizer)
    shards, tensors, others = {}, {}, defaultdict[str, dict[str, Any]](dict)
    for number, state in saved["state"].items():
        for key, value in state.items():
            if not isinstance(value, Tensor) or value.is_sparse:
                others[names[number]][key] = value
            elif is_sharded(value) and value.shape == weights[number].shape:
                shards[f"{names[number]}:{key}"] = value
            else:
                tensors[f"{names[number]}:{key}"] = whole(value).contiguous()
    (folder := folder / _FOLDER).mkdir(exist_ok=True)
    if shards:
        _write_shards(shards, folder)
        sync(*folder.glob(f"shard-{processes.rank + 1:05}-*"))
    if processes.is_main:
        save_file(tensors, folder / "whole.safetensors")
    groups = [
        {key: value for key, value in group.items() if key not in _ABOUT_THE_MACHINE}
        | {"params": [names[number] for number in group["params"]]}
        for group in saved["param_groups"]
    ]
    return {"class": type(optimizer).__name__, "groups": groups, "state": dict(others)}


def check_optimizer(optimizer: Optimizer, model: nn.Module, rest: dict[str, Any]) -> None:
    if rest["class"] != type(optimizer).__name__:
        raise InputError(
            f"The checkpoint's optimizer is {rest['class']}, but this run's is {type(optimizer).__name__}."
        )
    stored = {name for group in rest["groups"] for name in group["params"]}
    if differing := sorted(stored ^ set(_names(optimizer, model))):
        raise InputError(f"The checkpoint trained other weights than this run does: {first_few(differing, ', ')}.")


def read_optimizer(
    optimizer: Optimizer, model: nn.Module, folder: Path, rest: dict[str, Any], *, keeps_settings: bool
) -> None:
    """With `keeps_settings`, only the learning rate is taken from the stored groups."""
    names, current = _names(optimizer, model), optimizer.state_dict()
    weights = dict(zip(names, weights_of(optimizer), strict=True))
    states = defaultdict[str, dict[str, Any]](dict, rest["state"])
    with ExitStack() as files:
        for key, pieces in _pieces(folder / _FOLDER, files).items():
            name, _, part = key.rpartition(":")
            states[name][part] = _assembled(key, pieces, weights[name])
    stored_groups = {name: group for group in rest["groups"] for name in group["params"]}
    for group in current["param_groups"]:
        stored = stored_groups[names[group["params"][0]]] if group["params"] else {}
        group |= {key: it for key, it in stored.items() if key == "lr" or not (keeps_settings or key == "params")}
    numbered = {number: states[name] for number, name in enumerate(names) if name in states}
    optimizer.load_state_dict({"state": numbered, "param_groups": current["param_groups"]})
    for name, state in states.items():  # which has cast them all to their weight's type
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and key != "step"
                and isinstance(optimizer.state[weights[name]].get(key), Tensor)
            ):
                optimizer.state[weights[name]][key] = value.to(weights[name].device)


def outside_weights(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Those that the optimizer trains although the model does not hold them."""
    weights = weights_of(optimizer)
    return {name: it for name, it in zip(_names(optimizer, model), weights, strict=True) if name.startswith("#")}


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    known = {weight: name for name, weight in uncompiled(model).named_parameters()}
    weights = weights_of(optimizer)
    return [known.get(weight, f"#{number}") for number, weight in enumerate(weights)]


def _write_shards(shards: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    try:
        # This writer keeps each piece's place in safetensors' own header. The default one would pickle it.
        checkpoint.save(shards, storage_writer=checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    except checkpoint.CheckpointException as error:  # which is no `Exception`
        raise next(iter(error.failures.values()))[0] from None


def _pieces(folder: Path, files: ExitStack) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for path in sorted(folder.glob("*.safetensors")):
        file = files.enter_context(safe_open(path, framework="pt"))
        places = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
        for key in file.keys():  # noqa: SIM118
            pieces[key].append((places[key]["saved_offsets"][0] if key in places else 0, file))
    return pieces


def _assembled(key: str, pieces: list[Piece], weight: Any) -> Tensor:
    """Whole, or for a weight in shards this process's rows."""
    pieces = sorted(pieces, key=lambda piece: piece[0])
    shapes = [file.get_slice(key).get_shape() for _, file in pieces]
    if not shapes[0]:
        return pieces[0][1].get_tensor(key).clone()
    if not is_sharded(weight) or [sum(shape[0] for shape in shapes), *shapes[0][1:]] != list(weight.shape):
        return torch.cat([file.get_tensor(key) for _, file in pieces])
    start = weight.device_mesh.get_local_rank() * -(-len(weight) // weight.device_mesh.size())
    stop = start + len(local(weight))
    shard = torch.zeros_like(weight, dtype=pieces[0][1].get_slice(key)[:0].dtype)
    for (first, file), shape in zip(pieces, shapes, strict=True):
        if (low := max(start, first)) < (high := min(stop, first + shape[0])):
            local(shard)[low - start : high - start] = file.get_slice(key)[low - first : high - first]
    return shard
