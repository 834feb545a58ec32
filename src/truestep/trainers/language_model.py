"""What the SFT and DPO trainers share: a causal language model, its tokenizer and its scorer."""

import logging
from typing import Any, TypeVar

from truestep.config.training import LanguageModelArguments
from truestep.errors import InputError
from truestep.models.loading import ModelSource, with_adapter
from truestep.models.precision import place, prepare_trained_weights
from truestep.packing.probe import probe
from truestep.packing.scorer import Scorer
from truestep.trainers.base import BaseTrainer

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=LanguageModelArguments)

_NO_LOGITS = "it needs logits for whole padded rows, which this trainer never makes"
_UNSUPPORTED = {
    "compute_loss_func": _NO_LOGITS,
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
    "data_collator": "this trainer lays out its own batches; to choose the trained tokens, give rows with `labels`",
    "quantization_config": "this trainer does not train on quantised weights",
}


class LanguageModelTrainer(BaseTrainer):
    args: LanguageModelArguments

    def _open_model(self, model: Any, processing_class: Any) -> None:
        """Reads the config and the tokenizer, and no weights."""
        self._source = ModelSource(model, "model", self.args.model_init_kwargs, self.args.trust_remote_code)
        self.processing_class = self._source.tokenizer() if processing_class is None else processing_class
        self._tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if self._tokenizer is not None and not hasattr(self._tokenizer, "apply_chat_template"):
            raise InputError(f"processing_class must be a tokenizer or a processor, not {processing_class!r:.80}.")

    def _refuse_unused_loading_options(self, *sources: ModelSource) -> None:
        if self.args.model_init_kwargs and all(source.is_loaded for source in sources):
            raise InputError("model_init_kwargs is set, but the model is loaded already. Pass its name, or unset it.")

    def _load_model(self, peft_config: Any) -> Scorer:
        with self._display.tidy():
            model = with_adapter(self._source.load(), peft_config)
        place(model, self._precision)
        prepare_trained_weights(model, self._precision, self.args.learning_rate)
        if getattr(model.config.get_text_config(), "router_aux_loss_coef", 0):
            log.warning("The model's expert-balancing loss is not applied, as it would depend on the micro-batches.")
        return probe(model, self._precision, self.args.layout)


def config_or_default(args: Any, config_class: type[Config]) -> Config:
    if args is None:
        return config_class()
    if not isinstance(args, config_class):
        kind = type(args)
        raise InputError(f"args must be a truestep.{config_class.__name__}, not a {kind.__module__}.{kind.__name__}.")
    return args


def refuse_unsupported(**arguments: Any) -> None:
    refusals = [f"{name} is not supported: {_UNSUPPORTED[name]}." for name, it in arguments.items() if it is not None]
    if refusals:
        raise InputError("\n".join(refusals))
