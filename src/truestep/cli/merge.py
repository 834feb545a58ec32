"""`truestep merge`: an adapter and its base as one plain model."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from truestep.config.values import setting
from truestep.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Merge:
    model: str = setting("", "Hub name or folder of the adapter. Required.")
    output_dir: str = setting("", "Folder for the plain model. Required.")
    dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "To save in. Merging is always in float32.")
    trust_remote_code: bool = setting(False, "Allow the base model's repository to run its own code.")
    overwrite_output_dir: bool = setting(False, "Allow replacing the weights that are in `output_dir`.")

    def run(self) -> int:
        import torch

        from truestep.checkpoint.saving import Saver
        from truestep.checkpoint.weights import model_writer
        from truestep.models.loading import ModelSource
        from truestep.models.merging import load_merged, write_checked
        from truestep.tracking.console import show_messages
        from truestep.tracking.progress import Display

        show_messages()
        source = ModelSource(self.model, "--model", None, self.trust_remote_code, is_for_merging=True)
        if source.adapter is None:
            raise InputError(f"--model: {self.model} holds no adapter, so there is nothing to merge.")
        saver = Saver(Path(self.output_dir).expanduser(), may_overwrite=self.overwrite_output_dir)
        saver.check_folder()
        with Display().tidy():
            model = load_merged(source)
            write = partial(write_checked, model, getattr(torch, self.dtype), model_writer(model, source.tokenizer()))
            saver.save_model(saver.folder, write)
        log.info(f"Saved the merged model to {saver.folder}.")
        return 0
