"""`save_model` and `_save`, which a script may call and override."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.checkpoint.adapter_files import explain_adapter
from truestep.checkpoint.staging import watching_files
from truestep.checkpoint.weights import saves_an_adapter, saving_on_this_rank
from truestep.checkpoint.writing import State, Writing
from truestep.compat.overrides import overridden
from truestep.compat.trainer import AsInTransformers
from truestep.models.generation import restore_cache
from truestep.models.modes import overriding
from truestep.parallel.placing import whole_values
from truestep.publishing.card import CARD, keeping_notes
from truestep.publishing.publisher import may_be_uploaded
from truestep.tracking.progress import Display

log = logging.getLogger(__name__)

Folder = str | os.PathLike[str]


class SavingMethods(AsInTransformers):
    _is_saving_internally = False
    """Whether truestep has called a script's `save_model`, which may not pass `_internal_call` on."""
    _gathered_state: State | None = None
    """A sharded model's weights while a script's `_save` runs, which may not pass `state_dict` on."""
    _open_checkpoint: Path | None = None

    if TYPE_CHECKING:
        _output: Writing
        _display: Display

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the model, its tokenizer and its card for `from_pretrained`, and upload them under `args.push_to_hub`.

        Args:
            output_dir: The folder. By default, `args.output_dir`.
            _internal_call: Upload nothing, as in transformers.

        Example:
            trainer.save_model("runs/final")
        """
        self._save_with_card(folder := self._folder_for(output_dir))
        if self.args.push_to_hub and not (_internal_call or self._is_saving_internally):
            self._upload(folder, "Save the model")

    def _save(self, output_dir: Folder | None = None, state_dict: State | None = None) -> None:
        """Write the model and its tokenizer. `state_dict` takes the place of the model's own."""
        output, model = self._output, self.model
        if state_dict is not None:
            state: State | None = whole_values(model, state_dict, receives=output.saves)
        else:
            state = self._gathered_state or output.gathered(model)
        with self._saving_files():
            output.save_model(self._folder_for(output_dir), model, self._tokenizer_to_save, state)

    def _save_to(self, folder: Path) -> None:
        """Save the model through a script's `save_model`, if it has one that takes a folder, and upload nothing."""
        if self._is_saving_internally or not overridden(self, "save_model") or not accepts(self.save_model, ""):
            self._save_with_card(folder)
            return
        flag = {"_internal_call": True} if accepts(self.save_model, "", _internal_call=True) else {}
        with overriding([(self, "_is_saving_internally", True)]), self._listing_files(folder):
            self.save_model(str(folder), **flag)

    def _save_with_card(self, folder: Path) -> None:
        output, is_final = self._output, self._open_checkpoint is None
        if is_final:
            restore_cache(self.model)
        with self._saving_files():
            state = output.gathered(self.model)
            if not overridden(self, "_save"):
                output.save_model(folder, self.model, self._tokenizer_to_save, state)
            elif output.saves:
                passed = {"state_dict": dict(state)} if state and accepts(self._save, "", state_dict=state) else {}
                with (
                    overriding([(self, "_gathered_state", state)]),
                    output.saver.written_by_script(folder) as place,
                    self._listing_files(place),
                ):
                    self._save(str(place), **passed)
        if is_final:
            self._publisher.write_card(folder)
            if saves_an_adapter(self.model):
                explain_adapter(self.model, self._tokenizer_to_save)
            log.info(f"Saved the model to {folder}.")

    @contextmanager
    def _saving_files(self) -> Iterator[None]:
        self._output.saver.may_overwrite = self.args.overwrite_output_dir
        is_another_host = self._output.saves and not self._processes.is_main
        with self._display.tidy(), saving_on_this_rank(self.model) if is_another_host else nullcontext():
            yield

    @contextmanager
    def _listing_files(self, folder: Path) -> Iterator[None]:
        """Take the files that a script's method writes for the model's, but no log that grows meanwhile."""
        notes = keeping_notes(folder / CARD) if self._output.saves else nullcontext()
        with notes, watching_files(folder, may_be_uploaded) as written:
            yield
        self._output.model_files = written

    def _folder_for(self, output_dir: Folder | None) -> Path:
        return Path(output_dir).expanduser() if output_dir else self.args._folder

    @property
    def _tokenizer_to_save(self) -> Any:
        collators_own = getattr(getattr(self, "data_collator", None), "tokenizer", None)
        return collators_own if self.processing_class is None else self.processing_class


def accepts(method: Callable[..., object], *positional: object, **named: object) -> bool:
    """Tell whether a method, which may have been written for an older transformers, can be called so."""
    try:
        inspect.signature(method).bind(*positional, **named)
    except TypeError:
        return False
    return True
