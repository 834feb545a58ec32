"""A trainer's model card and its uploads."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.checkpoint.saving import explaining_failure
from truestep.compat.card import CARD, CardDetails, Names, card_text, is_model_card, is_users_own
from truestep.compat.hub import Repository, Uploads, open_repository, tokenizer_files, warn_of_failure
from truestep.config.training import RunArguments
from truestep.errors import InputError, TruestepError, suggestion
from truestep.processes.alone import Processes

log = logging.getLogger(__name__)


class Publishing:
    """Only process 0 writes or sends anything."""

    hub_model_id: str | None = None
    """The repository's full name, once it has been opened."""
    _method = ""
    _card_details = CardDetails()
    _repository: Repository | None = None

    if TYPE_CHECKING:
        args: RunArguments
        model: Any
        _processes: Processes
        _callbacks: Any
        _output: Any
        _save_to: Callable[..., None]

        @property
        def _folder(self) -> Path: ...

        @property
        def _tokenizer_to_save(self) -> Any: ...

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Names = None, tags: Names = None, **details: Any
    ) -> None:
        """Write `README.md` in `output_dir`, with the settings and the results so far. Later cards keep the details.

        Further ones are `finetuned_from`, `dataset`, `dataset_tags`, `dataset_args`, `tasks`, `language` and
        `license`. A `README.md` that truestep did not write is never replaced.
        """
        details |= {"model_name": model_name, "dataset_name": dataset_name, "tags": tags}
        known = [field.name for field in fields(CardDetails)]
        if unknown := [name for name in details if name not in known]:
            raise InputError(f"A model card has no {unknown[0]!r}.{suggestion(unknown[0], known)}")
        self._card_details = replace(self._card_details, **{key: it for key, it in details.items() if it is not None})
        if not self._write_card(self._folder):
            log.warning(f"{self._folder / CARD} is not a card that truestep wrote, so it is left as it is.")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **details: Any,
    ) -> Any:
        """Save the model in `output_dir`, and upload it with its tokenizer and card, but nothing else from there.

        Process 0 gets the commit, or without `blocking` a future of it. `details` go to `create_model_card`.
        """
        self._save_to(self._folder)
        self.create_model_card(**details)
        self._callbacks.emit("on_push_begin")
        if not self._processes.is_main:
            return None
        job = self._upload(self._opened(token, revision, private), self._folder, commit_message or "End of training")
        if blocking:
            self._finish_uploads()
            return job.result()
        job.add_done_callback(warn_of_failure)
        return job

    @cached_property
    def _uploads(self) -> Uploads:
        return Uploads()

    def _card(self) -> str:
        return card_text(self._card_details, self._method, self.model, self.args, self._callbacks.state)

    def _write_card(self, folder: Path) -> bool:
        """False if the user's own is in the way."""
        if self._processes.is_main:
            with explaining_failure(folder):
                if is_users_own(folder / CARD):
                    return False
                folder.mkdir(parents=True, exist_ok=True)
                (folder / CARD).write_text(self._card(), encoding="utf-8")
        return True

    def _opened(self, token: str | None = None, revision: str | None = None, private: bool | None = None) -> Repository:
        self._repository = open_repository(self.args, token, revision, private)
        self.hub_model_id = self._repository.name
        return self._repository

    def _prepare_uploads(self) -> None:
        """Before step 1, so that a wrong token or name costs no run."""
        if self.args.push_to_hub:
            self.hub_model_id = self._processes.from_main("the hub repository", lambda: self._opened().name)
            if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
                log.warning(
                    "Of a checkpoint only the model is uploaded, as the rest holds the log. It cannot be resumed."
                )

    def _upload_saved_model(self, folder: Path) -> None:
        self._callbacks.emit("on_push_begin")
        if self._processes.is_main:
            job = self._upload(self._opened(), folder, "Save the model")
            self._finish_uploads()
            job.result()

    def _upload_checkpoint(self, checkpoint: Path) -> None:
        """A failure is a warning, since it is not worth a run."""
        args = self.args
        if not (args.push_to_hub and self._repository and self._processes.is_main) or args.hub_strategy == "end":
            return
        further = {"checkpoint": ["last-checkpoint/"], "all_checkpoints": [f"{checkpoint.name}/"]}
        try:
            self._upload(
                self._repository,
                checkpoint,
                f"Training in progress, step {self._callbacks.state.global_step}",
                places=["", *further.get(args.hub_strategy, [])],
                is_dispensable=not args.hub_always_push and args.hub_strategy != "all_checkpoints",
            ).add_done_callback(warn_of_failure)
        except TruestepError as error:
            log.warning(str(error))

    def _upload(self, repository: Repository, folder: Path, message: str, **options: Any) -> Future[Any]:
        files = self._output.model_files
        if self._tokenizer_to_save is None:  # the script may have saved one itself
            files = sorted({*files, *tokenizer_files(folder)})
        return self._uploads.start(repository, folder, files, self._card_to_upload(), message, **options)

    def _card_to_upload(self) -> bytes:
        is_overridden = type(self).create_model_card is not Publishing.create_model_card
        written = self._folder / CARD
        if written.exists() and (is_overridden or (is_users_own(written) and is_model_card(written))):
            return written.read_bytes()
        return self._card().encode()

    def _finish_uploads(self) -> None:
        if self._repository:
            self._uploads.finish()
