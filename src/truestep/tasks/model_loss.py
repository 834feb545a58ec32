"""The task of `Trainer`: any model, with its own loss or the user's, on collated batches."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Protocol, cast

from torch import nn
from transformers import set_seed

from truestep.errors import InputError
from truestep.models.adapters import with_adapter
from truestep.models.generation import adopt_generation_config, align_special_tokens
from truestep.models.kinds import described
from truestep.models.precision import prepare_trained_weights
from truestep.parallel.placing import needs_all_ranks
from truestep.tasks.base import Context
from truestep.tasks.collated.task import CollatedTask

log = logging.getLogger(__name__)

Init = Callable[..., nn.Module] | None


class Initialising(Protocol):
    model_init: Init
    _trial: object

    def call_model_init(self, trial: object = None) -> nn.Module: ...


class ModelLossTask(CollatedTask):
    def __init__(self, context: Context, default_loss: object, model: object, init: Init, peft_config: object) -> None:
        super().__init__(context, default_loss)
        self._given, self._peft_config, self._trainer = model, peft_config, cast(Initialising, context.trainer)
        self._trainer.model_init = init

    def set_up(self) -> None:
        self._take_model()
        self.generation({})  # which refuses a model that cannot generate
        examples = self.context.train_set or next(iter(self.context.eval_sets.values()), None)
        kept = self.kept_columns or frozenset()
        for row in examples.sample(1) if examples and kept else ():
            if isinstance(row.fields, Mapping) and (unused := [it for it in row.fields if it not in kept]):
                log.info(f"The model's `forward` does not name {unused}, so remove_unused_columns drops them.")

    def attach_model(self, model: nn.Module) -> None:
        if self.args._is_sharded:  # once it is sharded, a weight cannot change its type
            self._prepare_weights(model)
        super().attach_model(model)

    def prepare_run(self) -> None:
        if self._trainer.model_init is not None:
            self._take_model()
            align_special_tokens(self.model, self.context.trainer.processing_class)
        self._prepare_weights(self.model)

    def _take_model(self) -> None:
        model, self._given = self._given, None  # so that one that a script replaces can be freed
        if self._trainer.model_init is not None:
            set_seed(self.args.seed)
            model = self._trainer.call_model_init(self._trainer._trial)
        if not isinstance(model, nn.Module):
            remedy = ". Load it with the AutoModel of its task" * isinstance(model, str | os.PathLike)
            raise InputError(f"model must be a torch module, not {described(model)}{remedy}.")
        adopt_generation_config(model, self.args.generation_config)
        self.attach_model(with_adapter(model, self._peft_config))

    def _prepare_weights(self, model: nn.Module) -> None:
        if not needs_all_ranks(model):
            prepare_trained_weights(model, self.precision, self.args.learning_rate)
