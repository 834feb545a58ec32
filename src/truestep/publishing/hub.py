"""Uploading a model to the Hugging Face Hub: the files that saving it wrote, by name, and never a whole folder."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi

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
        name = args.hub_model_id or args._folder.resolve().name
        private = args.hub_private_repo if private is None else private
        with _explaining(f"The repository {name} cannot be created or opened on the Hub"):
            self.name = name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            is_exposed = private and not self._api.model_info(name).private
            if not is_exposed and (branch := self._revision) and branch != "main" and not branch.startswith("refs/"):
                self._api.create_branch(name, branch=branch, exist_ok=True)
        if is_exposed:
            raise InputError(
                f"A private repository is asked for, but {name} exists and is public. Make it private first."
            )

    def commit(self, saved: Saved, links: Path, card: bytes, message: str, places: Sequence[str]) -> CommitInfo:
        """Upload the card, and the saved files from their `links` to each of the repository's folders in `places`."""
        with _explaining(f"The model is saved in {saved.folder}, but could not be uploaded to {self.name}"):
            files = [CommitOperationAdd(place + name, links / name) for place in places for name in saved.files]
            files.append(CommitOperationAdd(CARD, card))
            message = secrets.hidden(message)
            commit = self._api.create_commit(self.name, files, commit_message=message, revision=self._revision)
        log.info(f"Uploaded the model to {self.name}.")
        return commit


def tokenizer_files(folder: Path) -> list[str]:
    """Return the names of the files of a tokenizer or processor that was saved in a folder."""
    names = [path.name for path in folder.iterdir() if _TOKENIZER_FILE.fullmatch(path.name)]
    return names if any(name.endswith("_config.json") for name in names) else []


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
