"""When a trainer's card is written and its model uploaded."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from truestep.checkpoint.saving import explaining_failure
from truestep.config.training import RunArguments
from truestep.distributed.base import Processes
from truestep.errors import InputError, TruestepError, suggestion
from truestep.publishing.card import CARD, CardDetails, is_model_card, is_users_own
from truestep.publishing.hub import Repository, Saved, link_files

log = logging.getLogger(__name__)


@dataclass
class Publisher:
    """Writes the model card and uploads the model, on rank 0 only. Uploads go one at a time, beside training."""

    processes: Processes
    card_text: Callable[[CardDetails], str]
    is_card_overridden: bool
    """Whether a subclass writes the card itself."""
    repository_name: str | None
    _details: CardDetails = field(default_factory=CardDetails)
    _repository: Repository | None = None
    _worker: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "truestep-upload"))
    _dispensable: Future[CommitInfo] | None = None
    """An upload that gives way to the next one, unless it has begun."""

    def note(self, details: dict[str, Any]) -> None:
        """Keep details for this and all later cards."""
        known = vars(self._details)
        if unknown := [name for name in details if name not in known]:
            raise InputError(f"A model card has no {unknown[0]!r}.{suggestion(unknown[0], known)}")
        self._details = replace(self._details, **{key: it for key, it in details.items() if it is not None})

    def write_card(self, folder: Path) -> bool:
        """Write the card, or return False if the user's own is in the way."""
        if self.processes.is_main:
            with explaining_failure(folder):
                if is_users_own(folder / CARD):
                    return False
                folder.mkdir(parents=True, exist_ok=True)
                (folder / CARD).write_text(self.card_text(self._details), encoding="utf-8")
        return True

    def prepare(self, args: RunArguments) -> None:
        """Open the repository before step 1, so that a wrong token or name costs no run."""
        if args.push_to_hub:
            self.repository_name = self.processes.from_main("the hub repository", lambda: self._open(args).name)
            if args.hub_strategy in ("checkpoint", "all_checkpoints"):
                log.warning(
                    "Of a checkpoint only the model is uploaded, as the rest holds the log. It cannot be resumed."
                )

    def upload(
        self, args: RunArguments, saved: Saved, message: str, *, blocking: bool = True, **where: Any
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Upload a saved model, and give rank 0 the commit or a future of it. `where` is passed to `Repository`."""
        if not self.processes.is_main:
            return None
        job = self._start(args, self._open(args, **where), saved, message)
        if blocking:
            self.finish()
            return job.result()
        job.add_done_callback(_warn_of_failure)
        return job

    def upload_checkpoint(self, args: RunArguments, saved: Saved, step: int) -> None:
        """Start to upload a checkpoint's model. A failure is only a warning, since it is not worth a run."""
        if not (args.push_to_hub and self._repository) or args.hub_strategy == "end":
            return
        also_to = {"checkpoint": ["last-checkpoint/"], "all_checkpoints": [f"{saved.folder.name}/"]}
        message = f"Training in progress, step {step}"
        try:
            job = self._start(args, self._repository, saved, message, *also_to.get(args.hub_strategy, []))
            job.add_done_callback(_warn_of_failure)
            self._dispensable = None if args.hub_always_push or args.hub_strategy == "all_checkpoints" else job
        except TruestepError as error:
            log.warning(str(error))

    def finish(self) -> None:
        """Wait for all uploads."""
        if self._repository:
            self._worker.submit(lambda: None).result()  # whose turn comes after every upload's callbacks

    def _open(self, args: RunArguments, **where: Any) -> Repository:
        self._repository = Repository(args, **where)
        self.repository_name = self._repository.name
        return self._repository

    def _start(self, args: RunArguments, to: Repository, saved: Saved, message: str, *also: str) -> Future[CommitInfo]:
        """Queue an upload to the top of the repository, and to its folders in `also`."""
        written = args._folder / CARD
        is_users = written.exists() and (self.is_card_overridden or (is_users_own(written) and is_model_card(written)))
        card = written.read_bytes() if is_users else self.card_text(self._details).encode()
        if self._dispensable:
            self._dispensable.cancel()
        job = self._worker.submit(to.commit, saved, links := link_files(saved), card, message, ["", *also])
        job.add_done_callback(lambda _: shutil.rmtree(links, ignore_errors=True))
        return job


def _warn_of_failure(job: Future[CommitInfo]) -> None:
    if not job.cancelled() and (error := job.exception()):
        log.warning(str(error))
