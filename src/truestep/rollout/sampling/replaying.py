"""Replays a pass of decoding as a CUDA graph. Launching its kernels one by one takes longer than they run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from truestep.errors import one_line
from truestep.models.out_of_memory import is_out_of_memory

_stream_to_capture = cache(torch.cuda.Stream)  # only one for a device, as cuBLAS keeps a workspace for each


class Replayer:
    """Calls a function once for each set of shapes, captures its second call, and replays that from then on.

    Besides its argument, the function may read only tensors that stay where they are until `forget` is called. A result
    is overwritten by the next.
    """

    def __init__(self, failure: str | None = None) -> None:
        self.failure = failure
        """Why nothing is captured. The function is then called every time."""
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: torch.cuda.MemPool | None = None
        self.forget()

    def forget(self) -> None:
        """Capture anew, since shapes have changed or tensors have moved."""
        self._calls = 0
        self._given_and_result: tuple[Tensor, Tensor] | None = None

    def __call__(self, function: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        self._calls += 1
        if self._calls == 2 and not self.failure:  # the first has compiled and checked what these shapes need
            try:
                self._given_and_result = self._capture(function, given.clone())
            except Exception as error:  # a model's layers can do many things that a graph cannot hold
                # A graph cannot use what training has left in the allocator's cache, so the plain call may still fit.
                if not is_out_of_memory(error):
                    self.failure = "its layers wait for the GPU" if "synchroniz" in str(error) else one_line(error)
        if self._given_and_result is None:
            return function(given)
        self._given_and_result[0].copy_(given)
        self._graphs[-1].replay()
        return self._given_and_result[1]

    def close(self) -> None:
        """Give the graphs' memory back. Their pool must outlive them."""
        self.forget()
        while self._graphs:
            self._graphs.pop().reset()
        self._pool = None

    def _capture(self, function: Callable[[Tensor], Tensor], given: Tensor) -> tuple[Tensor, Tensor]:
        # Not by `torch.cuda.graph`, which empties the allocator's cache, so that each step would have to fill it again.
        self._pool = self._pool or torch.cuda.MemPool()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.stream(_stream_to_capture(given.device)):
            graph.capture_begin(cast(Any, self._pool.id), capture_error_mode="thread_local")  # NCCL's thread polls
            try:
                with _refusing_to_wait():
                    return given, function(given)
            finally:
                graph.capture_end()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Have torch raise before it waits for the GPU. In a capture the driver would, and leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
