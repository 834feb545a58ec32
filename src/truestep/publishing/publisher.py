"""When a trainer's card is written and its model uploaded."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from truestep.checkpoint.saving import explaining_failure
from truestep.config.training import RunArguments
from truestep.distributed.base import Processes
from truestep.errors import InputError, TruestepError, suggestion
from truestep.publishing.card import CARD, CardDetails, is_model_card, is_users_own
from truestep.publishing.hub import Repository, Uploads, open_repository, warn_of_failure

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    folder: Path
    files: list[str]
    """Those of the model and its tokenizer, as against all else in the folder."""


@dataclass
class Publisher:
    """Only rank 0 writes or sends anything."""

    processes: Processes
    card_text: Callable[[CardDetails], str]
    is_card_overridden: bool
    """Whether a subclass writes the card itself."""
    repository_name: str | None
    _details: CardDetails = field(default_factory=CardDetails)
    _repository: Repository | None = None
    _uploads: Uploads = field(default_factory=Uploads)

    def note(self, details: dict[str, Any]) -> None:
        """For this and all later cards."""
        known = [field.name for field in fields(CardDetails)]
        if unknown := [name for name in details if name not in known]:
            raise InputError(f"A model card has no {unknown[0]!r}.{suggestion(unknown[0], known)}")
        self._details = replace(self._details, **{key: it for key, it in details.items() if it is not None})

    def write_card(self, folder: Path) -> bool:
        """False if the user's own is in the way."""
        if self.processes.is_main:
            with explaining_failure(folder):
                if is_users_own(folder / CARD):
                    return False
                folder.mkdir(parents=True, exist_ok=True)
                (folder / CARD).write_text(self.card_text(self._details), encoding="utf-8")
        return True

    def prepare(self, args: RunArguments) -> None:
        """Before step 1, so that a wrong token or name costs no run."""
        if args.push_to_hub:
            self.repository_name = self.processes.from_main("the hub repository", lambda: self._open(args).name)
            if args.hub_strategy in ("checkpoint", "all_checkpoints"):
                log.warning(
                    "Of a checkpoint only the model is uploaded, as the rest holds the log. It cannot be resumed."
                )

    def upload(self, args: RunArguments, saved: Saved, message: str, *, blocking: bool = True, **where: Any) -> Any:
        """Gives rank 0 the commit, or a future of it. `where` is for `open_repository`."""
        if not self.processes.is_main:
            return None
        job = self._start(args, self._open(args, **where), saved, message)
        if blocking:
            self.finish()
            return job.result()
        job.add_done_callback(warn_of_failure)
        return job

    def upload_checkpoint(self, args: RunArguments, saved: Saved, step: int) -> None:
        """A failure is a warning, since it is not worth a run."""
        if not (args.push_to_hub and self._repository) or args.hub_strategy == "end":
            return
        further = {"checkpoint": ["last-checkpoint/"], "all_checkpoints": [f"{saved.folder.name}/"]}
        try:
            self._start(
                args,
                self._repository,
                saved,
                f"Training in progress, step {step}",
                places=["", *further.get(args.hub_strategy, [])],
                is_dispensable=not args.hub_always_push and args.hub_strategy != "all_checkpoints",
            ).add_done_callback(warn_of_failure)
        except TruestepError as error:
            log.warning(str(error))

    def finish(self) -> None:
        if self._repository:
            self._uploads.finish()

    def _open(self, args: RunArguments, **where: Any) -> Repository:
        self._repository = open_repository(args, **where)
        self.repository_name = self._repository.name
        return self._repository

    def _start(self, args: RunArguments, to: Repository, saved: Saved, message: str, **options: Any) -> Future[Any]:
        written = args._folder / CARD
        is_users = written.exists() and (self.is_card_overridden or (is_users_own(written) and is_model_card(written)))
        card = written.read_bytes() if is_users else self.card_text(self._details).encode()
        return self._uploads.start(to, saved.folder, saved.files, card, message, **options)
