"""Small functions as fused operators: compiled into a kernel on a GPU, and run as they are written elsewhere.

A compiled kernel is not trusted. Its first result is compared with the plain function's, on the same device and the
same inputs. If the two differ, or if compiling fails, nothing is compiled from then on.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from truestep.errors import one_line
from truestep.models.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., list[Tensor]])

MOST_VARIANTS = 128  # of size, type and mode. Past its own limit of 8, torch would give up compiling
_ELEMENTS_COMPARED = 2**22
_LIBRARY = torch.library.Library("truestep", "FRAGMENT")


def compiles_on(device: torch.device) -> bool:
    """Tell whether compiling pays. On a CPU it would need a C++ compiler, and take longer than many a run."""
    return device.type == "cuda"


def fused(*, by_rows: bool) -> Callable[[Function], Function]:
    """Make a function the operator `torch.ops.truestep.<name>`, which has no derivative and changes no input.

    The first dimension of its first argument counts tokens. `by_rows` says that it does so in every input and output,
    and that the rows are independent, so that comparing some of them is enough.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, Kernel(function, by_rows), "CompositeExplicitAutograd")
        return cast(Function, getattr(torch.ops.truestep, name).default)

    return register


def relative_gap(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`, counting only where that is finite."""
    is_known = expected.isfinite()
    error, size = (it.where(is_known, 0).norm() for it in (found.float() - expected, expected.float()))
    return (error / (size + 1e-30)).nan_to_num(torch.inf).item()


class Kernel:
    """Runs a function compiled where that pays and has not failed."""

    has_failed: ClassVar[bool] = False

    def __init__(self, function: Callable[..., list[Tensor]], by_rows: bool) -> None:
        self._function, self._by_rows = function, by_rows
        self._is_checked = True

    def __call__(self, *inputs: Any) -> list[Tensor]:
        device = inputs[0].device
        if Kernel.has_failed or not compiles_on(device):
            return self._function(*inputs)
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return self._run_compiled([it.detach() if isinstance(it, Tensor) else it for it in inputs])
        except Exception as error:  # compilers and drivers fail in many ways
            if is_out_of_memory(error):
                raise
            Kernel.has_failed = True
            name = self._function.__name__
            log.warning(f"Fused layers run uncompiled, which is slower, as {name} fails here: {one_line(error):.200}")
        return self._function(*inputs)

    def _run_compiled(self, inputs: Sequence[Any]) -> list[Tensor]:
        for tensor in inputs:
            if isinstance(tensor, Tensor) and len(tensor) == len(inputs[0]):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)  # one kernel for any number of tokens
        with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS):
            outputs = self._compiled(*inputs)
        if not self._is_checked:
            self._check(inputs, outputs)
        return outputs

    @cached_property
    def _compiled(self) -> Callable[..., list[Tensor]]:
        return torch.compile(self._function, fullgraph=True, backend=self._compile)

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
        """Compile a new variant with Inductor, and mark it as still to be checked."""
        from torch import _inductor

        self._is_checked = False
        # A first call with few rows would have each row's sum split over several kernels for good.
        return _inductor.compile(graph, examples, {"split_reductions": not self._by_rows})

    def _check(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        rows = slice(-max(1, _ELEMENTS_COMPARED // inputs[0][0].numel()) if self._by_rows else None, None)
        plain = self._function(*(it[rows] if isinstance(it, Tensor) else it for it in inputs))
        for found, expected in zip(outputs, plain, strict=True):
            tolerance = 2e-2 if expected.element_size() < 4 else 1e-4
            if (gap := relative_gap(found[rows], expected)) > tolerance:
                raise ArithmeticError(f"its result is off by {gap:.1e}")
        self._is_checked = all(it.isfinite().any() for it in plain)  # after an overflow, nothing was compared
