"""Uploading a model to the Hugging Face Hub: the files that saving it wrote, by name, and never a whole folder."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi

from truestep.checkpoint.saving import STAGING
from truestep.config.training import RunArguments
from truestep.errors import InputError, TruestepError, one_line
from truestep.publishing.card import CARD
from truestep.tracking import secrets

log = logging.getLogger(__name__)

_TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|((video_)?pre)?processor_config)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
    r"|(source|target)\.spm|bpe\.codes"
)


@dataclass(frozen=True)
class Repository:
    name: str
    token: str | None
    revision: str | None


def open_repository(
    args: RunArguments, token: str | None = None, revision: str | None = None, private: bool | None = None
) -> Repository:
    """Creates it, and the branch, if need be."""
    token, revision = token or args.hub_token, revision or args.hub_revision
    secrets.learn({"token": token})
    name = args.hub_model_id or args._folder.resolve().name
    private = args.hub_private_repo if private is None else private
    with _explaining(f"The repository {name} cannot be created or opened on the Hub"):
        name = HfApi().create_repo(name, token=token, private=private, exist_ok=True).repo_id
        is_exposed = private and not HfApi().model_info(name, token=token).private
        if not is_exposed and revision and revision != "main" and not revision.startswith("refs/"):
            HfApi().create_branch(name, branch=revision, token=token, exist_ok=True)
    if is_exposed:
        raise InputError(f"A private repository is asked for, but {name} exists and is public. Make it private first.")
    return Repository(name, token, revision)


def tokenizer_files(folder: Path) -> list[str]:
    """Those of a tokenizer or processor that was saved there."""
    names = [path.name for path in folder.iterdir() if _TOKENIZER_FILE.fullmatch(path.name)]
    return names if any(name.endswith("_config.json") for name in names) else []


class Uploads:
    """They go one at a time, in order, beside training."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "truestep-upload")
        self._dispensable: Future[Any] | None = None

    def start(
        self,
        repository: Repository,
        folder: Path,
        files: Sequence[str],
        card: bytes,
        message: str,
        *,
        places: Sequence[str] = ("",),
        is_dispensable: bool = False,
    ) -> Future[Any]:
        """`places` are folders in the repository. A dispensable upload that has not begun gives way to the next."""
        if self._dispensable:
            self._dispensable.cancel()
        with _explaining(f"The model in {folder} cannot be made ready for upload"):
            held = _held(folder, files)

        def upload() -> Any:
            with _explaining(f"The model is saved in {folder}, but could not be uploaded to {repository.name}"):
                additions = [CommitOperationAdd(place + name, held / name) for place in places for name in files]
                commit = HfApi().create_commit(
                    repository.name,
                    [*additions, CommitOperationAdd(CARD, card)],
                    commit_message=secrets.hidden(message),
                    token=repository.token,
                    revision=repository.revision,
                )
            log.info(f"Uploaded the model to {repository.name}.")
            return commit

        job = self._worker.submit(upload)
        job.add_done_callback(lambda _: shutil.rmtree(held, ignore_errors=True))
        self._dispensable = job if is_dispensable else None
        return job

    def finish(self) -> None:
        self._worker.submit(lambda: None).result()  # whose turn comes after every upload's callbacks


def warn_of_failure(job: Future[Any]) -> None:
    if not job.cancelled() and (error := job.exception()):
        log.warning(str(error))


def _held(folder: Path, files: Sequence[str]) -> Path:
    """Links to the files as they are now, since a later save may replace or prune them during the upload."""
    beside = folder.parent if folder.name.startswith("checkpoint-") else folder
    held = Path(tempfile.mkdtemp(prefix=f"{STAGING}upload-", dir=beside)).absolute()
    for name in files:
        (held / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, held / name)
        except OSError:  # a file system without links
            shutil.copy(folder / name, held / name)
    return held


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, its transport and the file system each have errors of their own
        raise TruestepError(secrets.hidden(f"{failure}: {one_line(error)}")) from None
