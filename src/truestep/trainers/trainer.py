"""The trainer for any model."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from transformers import (
    DataCollatorWithPadding,
    EvalPrediction,
    PreTrainedTokenizerBase,
    SequenceFeatureExtractor,
    default_data_collator,
    set_seed,
)

from truestep.compat.arguments import takes_older_arguments
from truestep.config.training import TrainingArguments
from truestep.data.sets import ExampleSet
from truestep.distributed.joining import on_all_processes
from truestep.errors import InputError
from truestep.models.adapters import with_adapter
from truestep.models.generation import adopt_generation_config
from truestep.models.precision import prepare_trained_weights
from truestep.objective import Objective
from truestep.parallel.shards import shards_of
from truestep.tasks.collated.collation import Collation, Columns
from truestep.trainers import checks, resuming
from truestep.trainers.collating import CollatingTrainer
from truestep.trainers.core import Use

log = logging.getLogger(__name__)


class Trainer(CollatingTrainer):
    """Trains any `nn.Module` on collated batches, with the same step however they are split.

    The loss is the model's own, a `compute_loss_func`, or an overridden `compute_loss`. The arguments are those of
    transformers' `Trainer`, and a `peft_config` to train an adapter.
    """

    @takes_older_arguments(TrainingArguments)
    @on_all_processes
    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        peft_config: Any = None,
    ) -> None:
        if (model is None) == (model_init is None):
            raise InputError("Pass either a model or a model_init.")
        if model_init is not None and optimizers[0] is not None:
            raise InputError("optimizers cannot hold the weights that model_init makes. Pass optimizer_cls_and_kwargs.")
        args = checks.config_or_default(args, TrainingArguments)
        super().__init__(args, train_dataset, optimizers, optimizer_cls_and_kwargs)
        self.processing_class = processing_class
        self._model_init, self._peft_config = model_init, peft_config
        can_pad = isinstance(processing_class, PreTrainedTokenizerBase | SequenceFeatureExtractor)
        if data_collator is None:
            data_collator = DataCollatorWithPadding(processing_class) if can_pad else default_data_collator
        self._take_functions(data_collator, compute_loss_func, compute_metrics, preprocess_logits_for_metrics)
        self._take_data(train_dataset, eval_dataset)
        self._take_model(self._prepared(self._new_model() if model is None else model), callbacks)
        self._generation({})
        self._name_unused_columns()

    def _examples(self, dataset: Any, name: str, use: Use) -> ExampleSet:
        return self._rows_as_they_are(dataset, name, use)

    def _training_objective(self) -> tuple[Objective, dict[str, Any]]:
        if self._model_init is not None:
            self.model = self._prepared(self._new_model())
        if not shards_of(self.model):
            prepare_trained_weights(self.model, self._precision, self.args.learning_rate)
        return super()._training_objective()

    def _fingerprint(self, examples: ExampleSet) -> dict[str, Any]:
        return resuming.fingerprint(examples, self.train_dataset)

    def _collation(self) -> Collation:
        columns = self._named_columns if self.args.remove_unused_columns else None
        return Collation(self.data_collator or default_data_collator, Columns(columns), self._label_names)

    def _new_model(self) -> Any:
        assert self._model_init is not None
        set_seed(self.args.seed)
        takes_a_trial = bool(inspect.signature(self._model_init).parameters)
        return self._model_init(None) if takes_a_trial else self._model_init()

    def _prepared(self, model: Any) -> nn.Module:
        if not isinstance(model, nn.Module):
            raise InputError(
                f"model must be a torch module, not {model!r:.80}. Load it with the AutoModel of its task."
            )
        adopt_generation_config(model, self.args.generation_config)
        model = with_adapter(model, self._peft_config)
        self._adopt(model)
        return model

    def _adopt(self, model: Any) -> None:
        if self.args._is_sharded and not shards_of(model):  # shards cannot change their type
            prepare_trained_weights(model, self._precision, self.args.learning_rate)
        super()._adopt(model)

    def _name_unused_columns(self) -> None:
        columns: Any = self._collation().rows_of
        examples = self._train_set or next(iter(self._eval_sets.values()), None)
        for row in examples.sample(1) if examples and columns.kept else ():
            if isinstance(row.fields, Mapping) and (
                unused := [name for name in row.fields if name not in columns.kept]
            ):
                log.info(f"The model's `forward` does not name {unused}, so remove_unused_columns drops them.")
