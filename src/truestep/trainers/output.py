"""A run's folder, which rank 0 writes for all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from truestep.checkpoint.finding import Checkpoint, find
from truestep.checkpoint.lock import locked
from truestep.checkpoint.manifest import write_manifest
from truestep.checkpoint.saving import Saver, Writer, explaining_failure, staging
from truestep.checkpoint.weights import changed_in_base, model_writer
from truestep.config.training import RunArguments
from truestep.distributed.base import ALONE, Processes
from truestep.parallel.placing import needs_all_ranks, whole_state
from truestep.tracking.run_files import RunFiles


class Output:
    def __init__(self, args: RunArguments, processes: Processes) -> None:
        self.folder, self._processes = args._folder, processes
        self.saver = Saver(self.folder, may_overwrite=args.overwrite_output_dir)
        self.files = RunFiles(self.folder, writes=processes.is_main)
        self.model_files: list[str] = []
        """Those of the model and its tokenizer in the latest save, as against all else in a run's folder."""

    def check_writable(self) -> None:
        self._processes.from_main("a check of output_dir", self.saver.check_writable)

    @contextmanager
    def taken(self, resume: bool | str) -> Iterator[Checkpoint | None]:
        """Locks the folder for a run, and yields the checkpoint that it resumes."""

        def take() -> Checkpoint | None:
            self.saver.check_writable()
            stack.enter_context(locked(self.folder))
            checkpoint = find(self.folder, resume) if resume else None
            if checkpoint and self.saver.holds_run(checkpoint.manifest["run_id"]):
                self.saver.adopt(checkpoint.manifest["run_id"])
            else:
                self.saver.check_folder()
            self.saver.clear_leftovers()
            return checkpoint

        with ExitStack() as stack:
            yield self._processes.from_main("the taking of output_dir", take)

    def save_model(self, folder: Path, model: nn.Module, tokenizer: object) -> None:
        """Save the model. Unless that needs all ranks, a script may call it on rank 0 alone."""
        with self._processes.calling("`save_model`") if needs_all_ranks(model) else nullcontext():
            write = self._writer(model, tokenizer)
            if self._processes.is_main:
                self.saver.save_model(folder, write)

    def save_checkpoint(
        self,
        facts: dict[str, Any],
        model: nn.Module,
        tokenizer: object,
        write_rest: Callable[[Path, Processes], None],
        total_limit: int | None,
        best: str | None,
    ) -> None:
        """Write a checkpoint. All ranks call `write_rest`, and `facts` go into the manifest."""
        # Where the others have failed, rank 0 can still save a model that it has whole.
        processes = self._processes if self._processes.is_whole or needs_all_ranks(model) else ALONE
        if processes is ALONE and not self._processes.is_main:
            return
        with ExitStack() as stack, processes.calling("a checkpoint"), explaining_failure(self.folder):
            name = processes.from_main("a checkpoint's folder", lambda: stack.enter_context(staging(self.folder)).name)
            write_model = self._writer(model, tokenizer)
            write_rest(staged := self.folder / name, processes)
            processes.gather("the end of a checkpoint's shards")
            if processes.is_main:
                write_model(staged)
                write_manifest(staged, facts | {"serial": self.saver.next_serial})
                self.saver.commit_checkpoint(staged, facts["step"], total_limit, best)

    def _writer(self, model: nn.Module, tokenizer: object) -> Writer:
        write = model_writer(model, tokenizer, whole_state(model, changed_in_base(model, self._processes)))

        def write_and_list(folder: Path) -> None:
            others = set(folder.rglob("*"))
            write(folder)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form, which would replace a real card
            own = (path for path in folder.rglob("*") if path.is_file() and path not in others)
            self.model_files = sorted(path.relative_to(folder).as_posix() for path in own)

        return write_and_list
