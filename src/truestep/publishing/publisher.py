"""Writes a trainer's card, and uploads its model to the Hub: the files that saving wrote, and never a whole folder."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from truestep.checkpoint.model_files import MODEL_FILE, base_of_adapter, superseded
from truestep.checkpoint.staging import STAGING, explaining_failure
from truestep.config.training import RunArguments
from truestep.distributed.base import Processes
from truestep.errors import InputError, TruestepError, first_few, one_line, suggestion
from truestep.publishing.card import CARD, CardDetails, is_model_card, is_users_own
from truestep.publishing.retrying import retried
from truestep.tracking import secrets

log = logging.getLogger(__name__)
_TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|((video_)?pre)?processor_config)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
    r"|(source|target)\.spm|bpe\.codes"
)
# What transformers uploads of a checkpoint, and would resume from together with the new weights.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|trainer_state\.json|training_args\.bin"
)
# What a run and its trackers may write to the folder while a script saves the model there.
_OF_THE_RUN = re.compile(
    r"(runs|wandb|mlruns|reference|(checkpoint|earlier|unsaved)-\d+)/.*"
    r"|README\.md|run\.json|(metrics|notes)\.jsonl|report\.html|.*\.(log|db|sqlite3?)(-\w+)?|.*\.tfevents\..*"
)
_RETRIES_TO_OPEN, _RETRIES_TO_COMMIT = 4, 6


class Saved(NamedTuple):
    folder: Path
    files: list[str]
    """The files of the model and its tokenizer, as against all else in the folder."""


class Repository:
    def __init__(
        self, args: RunArguments, token: str | None = None, revision: str | None = None, private: bool | None = None
    ) -> None:
        """Open the repository, creating it and the branch if need be. The other arguments override `args`."""
        self._api, self._revision = HfApi(token=token or args.hub_token), revision or args.hub_revision
        secrets.learn({"token": self._api.token})
        name = args.hub_model_id or args._top_folder.resolve().name
        private = args.hub_private_repo if private is None else private
        with _explaining(f"The repository {name} cannot be created or opened on the Hub"):
            self.name, is_exposed = retried(partial(self._create, name, private), _RETRIES_TO_OPEN)
        if is_exposed:
            raise InputError(
                f"A private repository is asked for, but {self.name} exists and is public. Make it private first."
            )

    def commit(self, saved: Saved, links: Path, card: bytes, message: str, places: Sequence[str]) -> CommitInfo:
        """Upload the card, and the saved files from their `links` to each of the repository's folders in `places`."""
        with _explaining(f"The model is saved in {saved.folder}, but could not be uploaded to {self.name}"):
            files = [CommitOperationAdd(place + name, links / name) for place in places for name in saved.files]
            files.append(CommitOperationAdd(CARD, card))

            def attempt() -> tuple[CommitInfo, list[str]]:
                # Listed anew each time, since a commit whose answer was lost may have deleted them.
                stale = self._stale_files(saved.files, base_of_adapter(links), places)
                operations: list[Any] = [*files, *(CommitOperationDelete(name, is_folder=False) for name in stale)]
                options: dict[str, Any] = {"commit_message": secrets.hidden(message), "revision": self._revision}
                return self._api.create_commit(self.name, operations, **options), stale

            commit, stale = retried(attempt, _RETRIES_TO_COMMIT)
        deleted = f", and deleted an earlier one's {first_few(stale, ', ')}" if stale else ""
        log.info(f"Uploaded the model to {self.name}{deleted}.")
        return commit

    def _create(self, name: str, private: bool | None) -> tuple[str, bool]:
        """Return the repository's full name, and whether it is public although it should not be."""
        name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
        is_exposed = bool(private and not self._api.model_info(name).private)
        if not is_exposed and (branch := self._revision) and branch != "main" and not branch.startswith("refs/"):
            self._api.create_branch(name, branch=branch, exist_ok=True)
        return name, is_exposed

    def _may_hold(self, base: str | None) -> bool:
        """Tell whether an adapter's base may be the model in this repository, as any local copy may."""
        return bool(base) and (str(base).lower() == self.name.lower() or Path(str(base)).is_dir())

    def _stale_files(self, new: list[str], base: str | None, places: Sequence[str]) -> list[str]:
        """List the repository's files that would be loaded together with the new ones, in each of the places."""
        if not any(MODEL_FILE.fullmatch(Path(name).name) for name in new):  # a script's own format replaces no model
            return []
        try:
            everything = self._api.list_repo_files(self.name, revision=self._revision)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:  # it has no commit yet
                return []
            raise
        stale = []
        for place in places:
            present = [name.removeprefix(place) for name in everything if name.startswith(place)]
            holds_the_base = not place and self._may_hold(base)
            names = superseded(present, new, holds_the_base=holds_the_base)
            names += filter(_TRAINING_STATE.fullmatch, present) if place else []
            stale += [place + name for name in names]
        return stale


def tokenizer_files(folder: Path) -> list[str]:
    """Return the names of the files of a tokenizer or processor that was saved in a folder."""
    names = [path.name for path in folder.iterdir() if _TOKENIZER_FILE.fullmatch(path.name)]
    return names if any(name.endswith("_config.json") for name in names) else []


def may_be_uploaded(name: str) -> bool:
    """Tell whether a file that a script has saved may be the model's. Pickled settings can hold a token."""
    return not (_OF_THE_RUN.fullmatch(name) or _TRAINING_STATE.fullmatch(Path(name).name))


def link_files(saved: Saved) -> Path:
    """Hard-link the files into a new folder, since a later save may replace or prune them during the upload."""
    beside = saved.folder.parent if saved.folder.name.startswith("checkpoint-") else saved.folder
    with _explaining(f"The model in {saved.folder} cannot be made ready for upload"):
        links = Path(tempfile.mkdtemp(prefix=f"{STAGING}upload-", dir=beside)).absolute()
        for name in saved.files:
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(saved.folder / name, links / name)
            except OSError:  # a file system without links
                shutil.copy(saved.folder / name, links / name)
    return links


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, its transport and the file system each have errors of their own
        raise TruestepError(secrets.hidden(f"{failure}: {one_line(error)}")) from None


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
        job = self._start(args, self._open(args, **where), saved, message, is_awaited=blocking)
        if blocking:
            self.finish()
            return job.result()
        return job

    def upload_checkpoint(self, args: RunArguments, saved: Saved, step: int) -> None:
        """Start to upload a checkpoint's model. A failure is only a warning, since it is not worth a run."""
        if not (args.push_to_hub and self._repository) or args.hub_strategy == "end":
            return
        also_to = {"checkpoint": ["last-checkpoint/"], "all_checkpoints": [f"{saved.folder.name}/"]}
        message = f"Training in progress, step {step}"
        try:
            job = self._start(args, self._repository, saved, message, *also_to.get(args.hub_strategy, []))
            self._dispensable = None if args.hub_always_push or args.hub_strategy == "all_checkpoints" else job
        except TruestepError as error:
            log.warning(str(error))

    def finish(self) -> None:
        """Wait for all uploads."""
        if self._repository:
            with self.processes.busy():
                self._worker.submit(lambda: None).result()  # whose turn comes after every upload

    def _open(self, args: RunArguments, **where: Any) -> Repository:
        with self.processes.busy():
            self._repository = Repository(args, **where)
        self.repository_name = self._repository.name
        return self._repository

    def _start(
        self, args: RunArguments, to: Repository, saved: Saved, message: str, *also: str, is_awaited: bool = False
    ) -> Future[CommitInfo]:
        """Queue an upload to the top of the repository, and to its folders in `also`.

        A failure is logged, unless the upload `is_awaited` by a caller who raises it.
        """
        written = args._folder / CARD
        is_users = written.exists() and (self.is_card_overridden or (is_users_own(written) and is_model_card(written)))
        card = written.read_bytes() if is_users else self.card_text(self._details).encode()
        if self._dispensable:
            self._dispensable.cancel()
        links = link_files(saved)
        remove_links = partial(shutil.rmtree, links, ignore_errors=True)

        # A future wakes its waiters before it runs its callbacks, so the upload does its own tidying and warning.
        def upload() -> CommitInfo:
            try:
                return to.commit(saved, links, card, message, ["", *also])
            except TruestepError as error:
                if not is_awaited:
                    log.warning(str(error))
                raise
            finally:
                remove_links()

        job = self._worker.submit(upload)
        job.add_done_callback(lambda it: remove_links() if it.cancelled() else None)
        return job
