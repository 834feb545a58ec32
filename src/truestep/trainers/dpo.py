"""Direct preference optimisation."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from truestep.config.dpo import DPOConfig
from truestep.data.encoding import Encoder
from truestep.data.examples import Example
from truestep.data.formats import pair_formats
from truestep.data.preparation import Truncation, prepare
from truestep.data.rows import read_table
from truestep.errors import InputError
from truestep.models.loading import ModelSource
from truestep.models.modes import DropoutSwitch
from truestep.models.precision import place
from truestep.objectives.dpo import DPOObjective
from truestep.objectives.reference import Reference
from truestep.packing.probe import probe
from truestep.packing.scorer import Scorer
from truestep.trainers.language_model import LanguageModelTrainer, config_or_default, refuse_unsupported


class DPOTrainer(LanguageModelTrainer):
    """Trains a causal language model to prefer each pair's chosen answer to its rejected one.

    The reference is `ref_model`, or else a frozen copy of `model` as it is now. Models and datasets are given as to
    `SFTTrainer`. The arguments are those of TRL's `DPOTrainer`.
    """

    args: DPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        refuse_unsupported(
            data_collator=data_collator, compute_metrics=compute_metrics, quantization_config=quantization_config
        )
        args = config_or_default(args, DPOConfig)
        super().__init__(args, train_dataset, optimizers, None)
        self._open_model(model, processing_class)
        self._sources = [self._source]
        if ref_model is not None:
            self._sources.append(ModelSource(ref_model, "ref_model", args.model_init_kwargs, args.trust_remote_code))
        self._refuse_unused_loading_options(*self._sources)
        self._take_data(train_dataset, eval_dataset)

        policy = self._load_model(peft_config)
        reference = Reference(_frozen_copy(policy) if ref_model is None else self._load_reference(policy))
        dropout = DropoutSwitch(policy.model) if args.disable_dropout else None
        objective = DPOObjective(policy, reference, args.beta, args.max_tokens_per_micro_batch, dropout)
        self._take_model(policy.model, objective, callbacks)

    def _examples(self, dataset: Any, name: str, *, training: bool) -> Sequence[Example]:
        truncation = Truncation(self.args.max_length, keep_end=self.args.truncation_mode == "keep_end")
        examples = prepare(read_table(dataset, name), pair_formats(), Encoder(self._tokenizer), truncation, pairs=True)
        for source in self._sources:
            source.check_fits(examples)
        return examples

    def _load_reference(self, policy: Scorer) -> Scorer:
        with self._display.tidy():
            model = self._sources[1].load()
        trained = {weight for weight in policy.parameters() if weight.requires_grad}
        if not trained.isdisjoint(model.parameters()):
            raise InputError("ref_model shares trained weights with model, so it would move. Leave it None for a copy.")
        place(model, self._precision)
        return probe(model, self._precision, self.args.layout, role="reference")


def _frozen_copy(policy: Scorer) -> Scorer:
    # An adapter's base never changes, so the copy shares it. Other frozen weights might be unfrozen later.
    has_adapter = hasattr(policy.model, "peft_config")
    shared = {id(weight): weight for weight in policy.parameters() if has_adapter and not weight.requires_grad}
    return copy.deepcopy(policy, memo=shared).requires_grad_(False)
