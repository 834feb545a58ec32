"""Writes a trained model to a folder that `ollama create` takes."""

import logging
import shlex
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from truestep.checkpoint.finding import checkpoints_in
from truestep.checkpoint.saving import Saver
from truestep.checkpoint.weights import model_writer
from truestep.errors import InputError
from truestep.models.generation import stop_where_trained
from truestep.models.loading import ModelSource
from truestep.models.merging import load_merged, write_checked
from truestep.serving.ollama import architectures, files
from truestep.serving.ollama.modelfile import modelfile
from truestep.serving.ollama.template import GoTemplate
from truestep.serving.ollama.vocabulary import Vocabulary
from truestep.serving.prompter import Prompter
from truestep.serving.trained import Trained

log = logging.getLogger(__name__)

_MODELFILE = "Modelfile"
_THROUGH_GGUF = "convert the folder with llama.cpp's convert_hf_to_gguf.py, and name that file in the FROM line"


def export(trained: Trained, prompter: Prompter, saver: Saver, trust_remote_code: bool) -> None:
    source, tokenizer, record = trained
    _check_folder(saver, trained)
    template = GoTemplate(prompter)
    differences = list(template.differences())
    vocabulary = Vocabulary(tokenizer, filter(None, [source.name, trained.base, record.get("model", {}).get("name")]))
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
        vocabulary.complete(folder)
        (folder / _MODELFILE).write_text(text, encoding="utf-8", newline="\n")

    saver.save_model(saver.folder, partial(write_checked, model, torch.float32, write) if source.adapter else write)
    vocabulary.remove_stale(saver.folder)
    log.info(f"Saved the model and its Modelfile to {saver.folder}.")
    for sentence in differences:
        log.warning(sentence)
    _tell_next_step(model, vocabulary, saver.folder)


def _check_folder(saver: Saver, trained: Trained) -> None:
    folder = saver.folder
    is_the_source = folder.resolve() in (Path(it).resolve() for it in (trained.source.name, trained.base) if it)
    if is_the_source or checkpoints_in(folder) or (folder / "run.json").exists():
        raise InputError(f"--output_dir {folder} holds a run or the model itself. Choose a folder of its own.")
    saver.check_writable()
    if folder.is_dir() and any(folder.iterdir()) and not saver.may_overwrite:  # Ollama would read its files too
        raise InputError(f"--output_dir {folder} is not empty. Choose another, or pass --overwrite_output_dir.")


def _tell_next_step(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path) -> None:
    name, ollama = type(model).__name__, f"Ollama {architectures.VERSION}"
    obstacle = f"it is a {name}" if name in architectures.FAILING else vocabulary.obstacle
    if getattr(model.config, "quantization_config", None):
        log.warning(f"{ollama} imports no quantised weights. Export a model or a base that is not quantised.")
        return
    if obstacle:
        log.warning(f"{ollama} cannot import this model as it is, since {obstacle}. First {_THROUGH_GGUF}.")
    elif doubt := architectures.doubt(name, model.config):
        log.warning(
            f"{ollama} has not been seen to import {doubt} correctly. If it refuses, or answers otherwise than "
            f"`truestep chat`, {_THROUGH_GGUF}."
        )
    elif difference := vocabulary.difference(name):
        log.warning(difference)
    log.info(f"{'Then' if obstacle else 'Next'}: ollama create NAME -f {shlex.quote(str(folder / _MODELFILE))}")
