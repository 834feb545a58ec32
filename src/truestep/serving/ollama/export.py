"""Writes a trained model to a folder that `ollama create` takes."""

import logging
import shlex
from pathlib import Path

import torch

from truestep.checkpoint.finding import checkpoints_in
from truestep.checkpoint.saving import Saver
from truestep.checkpoint.weights import model_writer
from truestep.errors import InputError
from truestep.models.generation import stop_where_trained
from truestep.models.loading import ModelSource
from truestep.models.merging import load_merged, write_checked
from truestep.serving.ollama import files
from truestep.serving.ollama.modelfile import modelfile
from truestep.serving.ollama.template import GoTemplate
from truestep.serving.prompter import Prompter
from truestep.serving.trained import Trained

log = logging.getLogger(__name__)

_MODELFILE = "Modelfile"


def export(trained: Trained, prompter: Prompter, saver: Saver, trust_remote_code: bool) -> None:
    source, tokenizer, record = trained
    _check_folder(saver, source)
    template = GoTemplate(prompter)
    differences = list(template.differences())
    if source.adapter:  # which is merged in float32, whatever its base is stored in
        model = load_merged(ModelSource(source.name, "--model", None, trust_remote_code, is_for_merging=True))
    else:
        model = source.load()
    stop_where_trained(model, tokenizer)
    text = modelfile(model, tokenizer, template, record)
    tokenizer.chat_template = prompter.plain_template or tokenizer.chat_template  # so that other servers agree

    def write(folder: Path) -> None:
        model_writer(model, tokenizer)(folder)
        files.complete(folder, adds_bos=template.leaves_out_bos)
        (folder / _MODELFILE).write_text(text, encoding="utf-8", newline="\n")

    saver.save_model(
        saver.folder, (lambda it: write_checked(model, torch.float32, write, it)) if source.adapter else write
    )
    for sentence in differences:
        log.warning(sentence)
    path = shlex.quote(str(saver.folder / _MODELFILE))
    log.info(f"Saved the model and its Modelfile to {saver.folder}. Next: ollama create NAME -f {path}")


def _check_folder(saver: Saver, source: ModelSource) -> None:
    folder = saver.folder
    base = source.adapter and source.adapter.config.get("base_model_name_or_path")
    is_the_source = folder.resolve() in (Path(it).resolve() for it in (source.name, base) if it)
    if is_the_source or checkpoints_in(folder) or (folder / "run.json").exists():
        raise InputError(f"--output_dir {folder} holds a run or the model itself. Choose a folder of its own.")
    saver.check_writable()
    if folder.is_dir() and any(folder.iterdir()) and not saver.may_overwrite:
        raise InputError(f"--output_dir {folder} is not empty. Choose another, or pass --overwrite_output_dir.")
