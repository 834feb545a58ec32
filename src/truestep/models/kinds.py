"""Says what to pass in place of something that is not the kind of model that a method trains."""

import logging
import re
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from truestep.errors import InputError
from truestep.models.parts import uncompiled

log = logging.getLogger(__name__)

PASS_A_DECODER = "Pass a decoder, such as Llama or Qwen, by name or from AutoModelForCausalLM."
_WITHOUT_A_VOCABULARY_HEAD = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)$")


def described(given: object) -> str:
    """Name what was given in place of a model or a tokenizer, and the part of it that may have been meant."""
    if isinstance(given, type):
        return f"the class {given.__name__}. Pass what its `from_pretrained` returns"
    if isinstance(given, str | bytes | int | float | None):
        return f"{given!r:.80}"
    part = next((it for it in ("module", "model") if isinstance(getattr(given, it, None), PreTrainedModel)), None)
    is_a_wrapper = part and not isinstance(given, PreTrainedModel)
    return f"a {type(given).__name__}" + (f". Pass its `{part}`" if is_a_wrapper else "")


def not_causal(subject: str, kind: str, config: PreTrainedConfig) -> InputError:
    if config.is_encoder_decoder:
        other = "An encoder-decoder is trained by Seq2SeqTrainer."
    elif "ForSequenceClassification" in kind:
        other = "A classifier is trained by Trainer, or as a reward model by RewardTrainer."
    else:
        other = "Any other model is trained by Trainer."
    return InputError(f"{subject} is a {kind}, not a causal language model. {PASS_A_DECODER} {other}")


def check_head(subject: str, config: PreTrainedConfig) -> None:
    """Refuse a classifier's files as a language model, unless its embeddings can serve as the head that they lack."""
    if kind := next(filter(_WITHOUT_A_VOCABULARY_HEAD.search, config.architectures or ()), None):
        if not getattr(config, "tie_word_embeddings", False):
            raise not_causal(subject, kind, config)
        log.warning(f"{subject} is a {kind}. It is loaded as a language model, with its embeddings as the head.")


def no_model_at(path: Path) -> str:
    """Say why a path that has no `config.json` is no model."""
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        remedy = " GGUF is a format for serving: pass the hub name or the folder of the model that it was made from."
    elif path.is_file():
        remedy = " Pass the folder that holds config.json and the weights."
    elif checkpoints := sorted(path.glob("checkpoint-*/*config.json"), key=lambda it: it.stat().st_mtime):
        remedy = f" If its run has not ended, pass a checkpoint, such as {checkpoints[-1].parent}."
    else:
        remedy = " Pass a folder that `save_model` or `save_pretrained` wrote." if path.is_dir() else ""
    if path.is_dir():
        return f"the folder {path} has no config.json.{remedy}"
    return f"{path} is a file.{remedy}" if path.is_file() else f"there is no folder {path}.{remedy}"


def without_compiling(model: nn.Module, argument: str) -> PreTrainedModel:
    """Take a model out of `torch.compile`, which cannot trace the hooks that lay out a step. The weights are shared."""
    if uncompiled(model) is not model:
        log.info(f"{argument} is taken out of its torch.compile wrapper, which cannot run shared prefixes.")
    return uncompiled(model)
