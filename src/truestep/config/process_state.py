"""What scripts ask about their process, under the names of accelerate's `PartialState`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from truestep.distributed.device import choose_device
from truestep.distributed.joining import join
from truestep.distributed.launch import current_launch

if TYPE_CHECKING:
    import torch

    from truestep.config.derived import DerivedProperties


class ProcessState:
    def __init__(self, args: "DerivedProperties") -> None:
        self._args, launch = args, current_launch()
        self.num_processes, self.process_index, self.local_process_index = launch.size, launch.rank, launch.local_rank
        self.is_main_process, self.is_local_main_process = launch.rank == 0, launch.local_rank == 0

    @property
    def device(self) -> "torch.device":
        return choose_device(use_cpu=self._args.use_cpu)

    def print(self, *values: object, **options: Any) -> None:
        """Print on rank 0 only."""
        if self.is_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        join(self._args.ddp_timeout).gather("`wait_for_everyone`")

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._first(False, "work")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._first(True, "work")

    @contextmanager
    def _first(self, on_each_host: bool, work: str) -> Iterator[None]:
        """Let the first process run the block before the others. Its failure is raised on those that wait."""
        processes, name = join(self._args.ddp_timeout), f"`main_process_first` ({work})"
        is_first = self.is_local_main_process if on_each_host else self.is_main_process
        with processes.calling(name):
            if not is_first:
                processes.gather(f"the turn in {name}")
            yield
            if is_first:
                processes.gather(f"the turn in {name}")
