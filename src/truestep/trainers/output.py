"""A run's folder, which rank 0 writes for all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from truestep.checkpoint.finding import Checkpoint, find
from truestep.checkpoint.lock import locked
from truestep.checkpoint.manifest import write_manifest
from truestep.checkpoint.saving import Saver, Writer, explaining_failure
from truestep.checkpoint.weights import model_writer
from truestep.distributed.base import ALONE, Processes
from truestep.parallel.shards import shards_of
from truestep.tracking.run_files import RunFiles


class Output:
    def __init__(self, folder: Path, processes: Processes, *, may_overwrite: bool) -> None:
        self.folder, self._processes = folder, processes
        self.saver = Saver(folder, may_overwrite=may_overwrite)
        self.files = RunFiles(folder, writes=processes.is_main)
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

    def save_model(self, folder: Path, model: Any, tokenizer: Any) -> None:
        """Only a model in shards needs the other processes, so otherwise a script may save on rank 0 alone."""
        with self._processes.calling("`save_model`") if shards_of(model) else nullcontext():
            write = self._writer(model, tokenizer)
            if self._processes.is_main:
                self.saver.save_model(folder, write)

    def save_checkpoint(
        self,
        facts: dict[str, Any],
        model: Any,
        tokenizer: Any,
        write_rest: Callable[[Path, Processes], None],
        total_limit: int | None,
        best: str | None,
    ) -> None:
        """All processes call `write_rest`. `facts` are for the manifest."""
        # Where the others have failed, rank 0 can still save a model that it has whole.
        processes = self._processes if self._processes.is_whole or shards_of(model) else ALONE
        if processes is ALONE and not self._processes.is_main:
            return
        with ExitStack() as staging, processes.calling("a checkpoint"), explaining_failure(self.folder):
            name = processes.from_main(
                "a checkpoint's folder", lambda: staging.enter_context(self.saver.staging()).name
            )
            write_model = self._writer(model, tokenizer)
            write_rest(staged := self.folder / name, processes)
            processes.gather("the end of a checkpoint's shards")
            if processes.is_main:
                write_model(staged)
                write_manifest(staged, facts | {"serial": self.saver.next_serial})
                self.saver.commit_checkpoint(staged, facts["step"], total_limit, best)

    def _writer(self, model: Any, tokenizer: Any) -> Writer:
        write = model_writer(model, tokenizer, shards.whole_state() if (shards := shards_of(model)) else None)

        def write_and_list(folder: Path) -> None:
            others = set(folder.rglob("*"))
            write(folder)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form, which would replace a real card
            own = (path for path in folder.rglob("*") if path.is_file() and path not in others)
            self.model_files = sorted(path.relative_to(folder).as_posix() for path in own)

        return write_and_list
