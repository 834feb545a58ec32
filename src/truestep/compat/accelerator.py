"""The parts of accelerate's `PartialState` and `Accelerator` that scripts use, over truestep's own processes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from truestep.errors import InputError
from truestep.processes.joining import join
from truestep.processes.launch import current_launch, launch_refusals

if TYPE_CHECKING:
    import torch


class ProcessState:
    def __init__(self, args: Any) -> None:
        self._args, launch = args, current_launch()
        self.num_processes, self.process_index, self.local_process_index = launch.size, launch.rank, launch.local_rank
        self.is_main_process, self.is_local_main_process = launch.rank == 0, launch.local_rank == 0

    @property
    def device(self) -> "torch.device":
        from truestep.models.precision import choose_device  # late, since it imports torch

        return choose_device(self._args)

    def print(self, *values: Any, **options: Any) -> None:
        """On process 0."""
        if self.is_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        join(self._args.ddp_timeout).gather("`wait_for_everyone`")

    def main_process_first(self) -> AbstractContextManager[None]:
        return self.first(False, "work")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self.first(True, "work")

    @contextmanager
    def first(self, on_each_host: bool, work: str) -> Iterator[None]:
        """A failure of the first process is raised on those that wait."""
        processes, name = join(self._args.ddp_timeout), f"`main_process_first` ({work})"
        is_first = self.is_local_main_process if on_each_host else self.is_main_process
        with processes.calling(name):
            if not is_first:
                processes.gather(f"the turn in {name}")
            yield
            if is_first:
                processes.gather(f"the turn in {name}")


class Accelerator(ProcessState):
    def __init__(self, args: Any, *, in_shards: bool) -> None:
        super().__init__(args)
        self.state = SimpleNamespace(fsdp_plugin=_FsdpPlugin() if in_shards else None, deepspeed_plugin=None)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """truestep never wraps a model, so only `torch.compile`'s wrapper can be there."""
        return model if keep_torch_compile else getattr(model, "_orig_mod", model)

    def __getattr__(self, name: str) -> Any:
        hint = ""
        if name.startswith(("gather", "reduce", "pad_across")):
            hint = " Processes take unequal numbers of micro-batches, so return metrics in a LossReport instead."
        raise AttributeError(f"truestep does not run on accelerate, and its `accelerator` has no {name!r}.{hint}")


class _FsdpPlugin:
    def set_state_dict_type(self, state_dict_type: Any = "FULL_STATE_DICT") -> None:
        """Scripts ask for the whole model before they save it, which is what is saved anyway."""
        if "FULL_STATE_DICT" not in str(state_dict_type):
            raise InputError(f"{state_dict_type} is not supported: `save_model` always writes the whole model.")


def enable_accelerates_logger(args: Any) -> None:
    """It raises unless accelerate has been set up, as transformers' settings do when they are made."""
    if any(launch_refusals()):  # which a trainer raises, in clearer words than accelerate's
        return
    if find_spec("accelerate") and not (state := import_module("accelerate").PartialState)._shared_state:
        join(args.ddp_timeout)  # first, so that accelerate finds truestep's process group and starts none
        state(cpu=args.device.type == "cpu")
