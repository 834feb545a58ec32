"""Keeps the files that say how images are prepared, so that a model trained on text can still see once it is saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from truestep.models.base_files import file_of
from truestep.models.parts import base_model_of

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_OF_THE_PROCESSOR = "_truestep_processor_files"


def keep_processor_files(
    model: PreTrainedModel, places: Sequence[tuple[str, dict[str, Any]]], *, only_cached: bool
) -> None:
    """Take them from the first place that has any. Each is a folder or a repository, with its options for the hub."""
    for name, given in places:
        options = {key: it for key, it in given.items() if key != "trust_remote_code"}
        options |= {"local_files_only": True} if only_cached else {}
        if paths := [Path(path) for it in _PROCESSOR_FILES if (path := file_of(name, it, **options))]:
            vars(base_model_of(model))[_OF_THE_PROCESSOR] = {path.name: path.read_bytes() for path in paths}
            return


def processor_files(model: PreTrainedModel) -> dict[str, bytes]:
    """Return the files of the processor that a vision-language model came with, if it was loaded without it."""
    return vars(base_model_of(model)).get(_OF_THE_PROCESSOR, {})
