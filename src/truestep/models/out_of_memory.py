"""Detects that a device has run out of memory, and builds the error for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from truestep.errors import TruestepError, first_few

T = TypeVar("T")

ADVICE = (
    "Lower max_length, or max_tokens_per_micro_batch (on padded rows, the batch size); or use bf16, an adapter, fsdp "
    "or gradient_checkpointing."
)
# cuBLAS, cuDNN and their like raise a plain RuntimeError with their own status.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


class if_out_of_memory(AbstractContextManager[None]):
    """Raises another error if memory runs out. As a generator, it would keep the failed pass's tensors in a cycle."""

    def __init__(self, instead: Callable[[], TruestepError]) -> None:
        self._instead = instead

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and is_out_of_memory(error):
            raise self._instead() from error


def is_out_of_memory(error: BaseException) -> bool:
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def unless_out_of_memory(compute: Callable[[], T]) -> T | None:
    """Return the result, or None if memory ran out. By then the failed pass's tensors are free."""
    try:
        return compute()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def fatal(where: str, origins: Sequence[str], reason: str) -> TruestepError:
    examples = f" on {first_few(list(dict.fromkeys(origins)))}" if origins else ""
    return TruestepError(f"{where} ran out of memory{examples}, and {reason}. {ADVICE}")
