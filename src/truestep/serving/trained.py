"""Finds a trained language model, and the record of the run that trained it."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import PreTrainedTokenizerBase

from truestep.checkpoint.finding import newest_first, run_of
from truestep.comparing.runs import PastRun, with_weights
from truestep.errors import InputError
from truestep.models import classes
from truestep.models.loading import ModelSource
from truestep.tracking.report import read_lines

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    record: dict[str, Any]
    """Its run's `run.json`, or nothing."""

    @property
    def base(self) -> str | None:
        """The name of an adapter's base."""
        return self.source.adapter.config.get("base_model_name_or_path") if self.source.adapter else None


def open_trained(name: str, dtype: str, trust_remote_code: bool) -> Trained:
    """Read all but the weights of a Hub model, a model's or an adapter's folder, a checkpoint or a run's folder."""
    name = with_weights(name, "--model")
    source = ModelSource(name, "--model", {"dtype": dtype}, trust_remote_code, is_for_merging=True)
    _require_text_generation(source)
    if (tokenizer := source.tokenizer()) is None:
        raise InputError(f"--model: {name} has no tokenizer. Save the one that it was trained with there.")
    if (run := PastRun.of(name)) and run.folder == Path(name).expanduser():
        _warn_if_unfinished(run)
    elif not run and Path(name).expanduser().is_dir():  # such as a merged model; one from the Hub never had a run
        log.info(f"{name} has no run.json. If it was trained with a system prompt, give that with --system.")
    return Trained(source, tokenizer, run.record if run else {})


def _warn_if_unfinished(run: PastRun) -> None:
    own = [path for path in newest_first(run.folder) if run_of(path) == run.record.get("run_id")]
    if own and not any("train_runtime" in row for row in read_lines(run.folder / "metrics.jsonl")):
        log.warning(f"The last run in {run.folder} has not finished, so the model there may be older than {own[0]}.")


def _require_text_generation(source: ModelSource) -> None:
    config, adapter = source.config, source.adapter
    stored = (adapter and adapter.trained_as) or next(iter(config.architectures or ()), "")
    task = adapter and adapter.config.get("task_type")
    if task == "SEQ_CLS" or stored.endswith("ForSequenceClassification"):
        kind = "a reward model or a classifier, which scores text and writes none"
    elif config.is_encoder_decoder:
        kind = f"an encoder-decoder ({config.model_type})"
    elif task not in (None, "CAUSAL_LM"):
        kind = f"an adapter for {task}"
    elif not (classes.is_causal(config) or source.is_for_images) or not (task or _can_generate(stored)):
        kind = f"a {stored or config.model_type}, which writes no text"
    else:
        return
    raise InputError(f"--model: {source.name} is {kind}. Pass a causal language model, such as `truestep sft` saves.")


def _can_generate(class_name: str) -> bool:
    found = getattr(transformers, class_name, None) if class_name else None
    return found is None or found.can_generate()  # a class that is not transformers' may
