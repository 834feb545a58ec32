"""A run's folder, which process 0 writes for all."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState

from truestep.checkpoint.saving import Saver, Writer
from truestep.checkpoint.weights import model_writer
from truestep.parallel.shards import shards_of
from truestep.processes.alone import Processes
from truestep.tracking.run_files import RunFiles, as_json


class Output:
    def __init__(self, folder: Path, processes: Processes, *, may_overwrite: bool) -> None:
        self.folder, self._processes = folder, processes
        self.saver = Saver(folder, may_overwrite=may_overwrite)
        self.files = RunFiles(folder, writes=processes.is_main)

    def check(self) -> None:
        self._processes.from_main("a check of output_dir", self.saver.check_folder)

    def save_model(self, folder: Path, model: Any, tokenizer: Any) -> None:
        """Only a model in shards needs the other processes, so otherwise a script may save on process 0 alone."""
        if shards_of(model):
            self._together("`save_model`", model, tokenizer, lambda write: self.saver.save_model(folder, write))
        elif self._processes.is_main:
            self.saver.save_model(folder, model_writer(model, tokenizer))

    def save_checkpoint(self, state: TrainerState, total_limit: int | None, model: Any, tokenizer: Any) -> None:
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self.saver.checkpoint_at(state.global_step))

        def save(write_model: Writer) -> None:
            def write(folder: Path) -> None:
                write_model(folder)
                replace(state, log_history=as_json(state.log_history)).save_to_json(str(folder / "trainer_state.json"))

            self.saver.save_checkpoint(state.global_step, write, total_limit, state.best_model_checkpoint)

        self._together("a checkpoint", model, tokenizer, save)

    def _together(self, name: str, model: Any, tokenizer: Any, save: Callable[[Writer], None]) -> None:
        is_alone = not (self._processes.is_whole or shards_of(model))  # the others have failed, and are not needed
        with nullcontext() if is_alone else self._processes.calling(name):
            weights = shards.whole_state() if (shards := shards_of(model)) else None
            if self._processes.is_main:
                save(model_writer(model, tokenizer, weights))
