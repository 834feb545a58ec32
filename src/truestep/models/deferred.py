"""Tensors whose values stay in their files until they are needed.

transformers builds a model on the meta device, and then renames, converts and casts what the files hold. Given deferred
tensors, it and PEFT do all of that as usual, but read nothing. A weight is read once its type and place are settled,
and when a rank takes only some rows of it, only those rows are.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import modeling_utils

LEADING_BYTES = 4096

_aten = torch.ops.aten
_ELEMENTS_AT_ONCE = 2**22
_ALIASES = (_aten.detach.default, _aten.alias.default)
_COPIES = (_aten._to_copy.default, _aten.clone.default)
_JOINS = (_aten.cat.default, _aten.stack.default)
_ALL = slice(None)


@dataclass
class _Values:
    read: Callable[[slice], Tensor]
    """Reads the given rows, as the files have them."""
    is_by_row: bool = True
    """Whether reading some rows spares the others."""
    viewed: "tuple[_Values, Callable[[Tensor], Tensor]] | None" = None
    """The values of which these are a view, and the function that makes the view."""
    held: Tensor | None = None
    """The values in memory, once they have been written to."""

    @property
    def root(self) -> "_Values":
        return self.viewed[0].root if self.viewed else self

    def hold(self) -> Tensor:
        if self.viewed:
            return self.viewed[1](self.viewed[0].hold())
        if self.held is None:
            self.held = self.read(_ALL).clone()
        return self.held


class Deferred(Tensor):
    """A tensor that is read on use. Views, casts and joins of it are deferred too, and a write reads it for good."""

    _source: _Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: _Values, like: Tensor, device: torch.device) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        tensor._source = values
        return tensor

    def __init__(self, values: _Values, like: Tensor, device: torch.device) -> None:
        """Take the shape, strides and dtype from `like`, as `__new__` has done."""

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            return _written(func, args, kwargs)
        if func.is_view:
            return _viewed(func, args, kwargs)
        if func in _COPIES and is_deferred(args[0]):
            return _copied(func, args[0], kwargs)
        if func in _JOINS and all(map(is_deferred, args[0])):
            return _joined(func, list(args[0]), args[1] if len(args) > 1 else 0)
        if func.__name__.startswith("new_"):  # these take only the dtype and the device
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if func.overloadpacket.__name__.endswith("_like"):
            return func(_on_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or args[0].device})
        args, kwargs = tree_map_only(Deferred, read, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, Deferred):
            new = Deferred(_Values(new.detach().__getitem__, held=new.detach()), new, new.device)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._source = new._source

    def data_ptr(self) -> int:
        """Identify the values without reading them, since libraries tell tied weights by this."""
        return id(self._source.root)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), _in_place_of(self, self.detach().clone()))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype}, {self.device})"


def is_deferred(tensor: Tensor) -> bool:
    """Tell whether a tensor's values are still only in their files."""
    return isinstance(tensor, Deferred) and tensor._source.root.held is None


def read(tensor: Tensor) -> Tensor:
    """Return the values as an ordinary tensor."""
    if not is_deferred(tensor):
        return tensor._source.hold() if isinstance(tensor, Deferred) else tensor
    result, start = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device), 0
    for block in blocks_of(tensor):
        torch.atleast_1d(result)[start : (start := start + len(block))] = block
    return result


def blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the values of any tensor, a few rows at a time, so that a cast on the way makes no whole copy."""
    if not tensor.numel():
        return
    values = tensor._source if isinstance(tensor, Deferred) and is_deferred(tensor) else None
    if not (values and values.is_by_row and tensor.ndim):
        whole = torch.atleast_1d(values.read(_ALL) if values else read(tensor).detach())
        yield from whole.split(_rows_in(_ELEMENTS_AT_ONCE, whole))
        return
    for start in range(0, len(tensor), step := _rows_in(_ELEMENTS_AT_ONCE, tensor)):
        yield values.read(slice(start, min(start + step, len(tensor))))


def leading_values(tensor: Tensor) -> Tensor:
    """Copy the first `LEADING_BYTES` of any tensor that is not sharded, flat and to the CPU."""
    count, values = LEADING_BYTES // tensor.element_size(), torch.atleast_1d(tensor.data)
    return read(values[: _rows_in(count, values)]).flatten()[:count].to("cpu", copy=True)


def read_in(model: nn.Module, is_wanted: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Put ordinary tensors in the place of a model's deferred ones. Tied weights stay tied."""
    read_once = cache(lambda tensor: _in_place_of(tensor, read(tensor)))
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table |= {name: read_once(it) for name, it in table.items() if isinstance(it, Deferred) and is_wanted(it)}


def move_unread(model: nn.Module, device: torch.device) -> None:
    """Have the model's deferred weights go straight to a device when they are read."""
    for weight in filter(is_deferred, model.parameters()):
        weight.data = weight.data.to(device)


def deferred_file(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, deferred."""
    with safe_open(path, "pt") as file:
        return {name: _stored(path, name, file.get_slice(name)) for name in list(file.keys())}


@contextmanager
def deferring() -> Iterator[None]:
    """Have `from_pretrained`, on this thread, defer what it finds in safetensors files."""
    thread = threading.get_ident()

    def opened(path: str, *args: Any, **options: Any) -> Any:
        file = safe_open(path, *args, **options)
        return _File(file, Path(path)) if threading.get_ident() == thread else file

    # `from_pretrained` takes tensors only in place of a name, and then finds neither its files nor its code.
    with (
        patch.object(modeling_utils, "safe_open", opened, create=True),
        patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"),  # or else only rank 0 would open the files
    ):
        yield


class _Proxy:
    def __init__(self, real: Any, path: Path, name: str = "") -> None:
        self._real, self._path, self._name = real, path, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _File(_Proxy):
    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._real.__exit__(*error)

    def get_slice(self, name: str) -> "_Entry":
        return _Entry(self._real.get_slice(name), self._path, name)


class _Entry(_Proxy):
    def __getitem__(self, index: Any) -> Tensor:
        return _stored(self._path, self._name, self._real)[index]


def _stored(path: Path, name: str, entry: Any) -> Tensor:
    path = path.absolute()

    def rows_of_file(rows: slice) -> Tensor:
        with safe_open(path, "pt") as file:  # mapped anew each time, so that pages that were read do not add up
            return _rows(file.get_tensor(name), rows)

    mapped = entry[...]  # which touches no page
    return Deferred(_Values(rows_of_file), mapped, torch.device("cpu"))


def _rows_in(elements: int, tensor: Tensor) -> int:
    return math.ceil(elements / max(1, math.prod(tensor.shape[1:])))


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows == _ALL else tensor[rows]


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _written(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} changes the shape of a deferred tensor")
    given = dict(zip((it.name for it in func._schema.arguments), args, strict=False)) | kwargs
    targets = [given.get(it.name) for it in func._schema.arguments if it.alias_info and it.alias_info.is_write]
    for target in tree_leaves(targets):
        if isinstance(target, Deferred):
            target._source.hold()
    args, kwargs = tree_map_only(Deferred, read, (args, kwargs))
    result = func(*args, **kwargs)
    return targets[0] if isinstance(result, Tensor) else result


def _viewed(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, source = args[0], args[0]._source
    if func in _ALIASES:
        return Deferred(source, tensor, tensor.device)
    form = _on_meta(tensor)

    def deferred(like: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        is_a_cut = func in (_aten.slice.Tensor, _aten.split.Tensor) and like.stride() == form.stride()
        if not (is_a_cut and like.shape[1:] == form.shape[1:] and form.is_contiguous() and like.numel()):
            values = _Values(lambda rows: _rows(view(source.read(_ALL)), rows), False, (source, view))
            return Deferred(values, like, tensor.device)
        own = range(first := int(like.storage_offset()) // math.prod(form.shape[1:]), first + len(like))
        values = _Values(lambda rows: source.read(slice(own[rows].start, own[rows].stop)), source.is_by_row)
        values.viewed = source, view
        return Deferred(values, like, tensor.device)

    def apply(whole: Tensor) -> Any:
        return func(whole, *args[1:], **kwargs)

    if isinstance(views := apply(form), Tensor):
        return deferred(views, apply)
    return [deferred(like, lambda whole, at=at: apply(whole)[at]) for at, like in enumerate(views)]  # type: ignore[misc]


def _copied(func: OpOverload, tensor: Deferred, options: dict[str, Any]) -> Tensor:
    source, device = tensor._source, torch.device(options.get("device") or tensor.device)
    like = func(_on_meta(tensor), **{name: it for name, it in options.items() if name != "device"})
    return Deferred(_Values(lambda rows: func(source.read(rows), **options), source.is_by_row), like, device)


def _joined(func: OpOverload, parts: list[Deferred], dim: int) -> Tensor:
    like, sources = func(list(map(_on_meta, parts)), dim), [part._source for part in parts]
    is_along_rows, is_a_stack = dim % like.ndim == 0, func is _aten.stack.default

    def joined(rows: slice) -> Tensor:
        if not is_along_rows:
            return func([source.read(rows) for source in sources], dim)
        if is_a_stack:
            return func([source.read(_ALL) for source in sources[rows]])
        return _rows(func([source.read(_ALL) for source in sources]), rows)

    is_by_row = is_a_stack if is_along_rows else all(source.is_by_row for source in sources)
    return Deferred(_Values(joined, is_by_row), like, parts[0].device)
