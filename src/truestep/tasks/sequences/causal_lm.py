"""Loading a causal language model with its tokenizer, its adapter and its reference."""

import copy
import logging
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, set_seed

from truestep.config.language_model import LanguageModelArguments
from truestep.distributed.joining import join
from truestep.errors import InputError
from truestep.models import classifiers
from truestep.models.adapters import check_continues, virtual_tokens, with_adapter
from truestep.models.classes import names_the_language_model_alone
from truestep.models.deferred import move_unread, read_in
from truestep.models.frozen import frozen_weights, hold_in_bf16
from truestep.models.generation import adopt_generation_config, align_special_tokens, stop_where_trained
from truestep.models.kinds import without_compiling
from truestep.models.loading import ModelSource
from truestep.models.options import loading_options
from truestep.models.parts import tokenizer_of, uncompiled
from truestep.models.precision import Precision, prepare_trained_weights
from truestep.models.templates import training_rows
from truestep.models.vision import freeze_tower
from truestep.parallel.placing import between_steps, multiplied_weights, needs_all_ranks
from truestep.scoring.reference.earlier_policy import EarlierPolicy
from truestep.scoring.reference.identity import Digests, digests_of
from truestep.scoring.reference.models import Place, ReferenceModel
from truestep.scoring.reference.other_model import OtherModel, Rounding
from truestep.scoring.scorer import Scorer
from truestep.tasks.sequences.probing import Prober
from truestep.tasks.sequences.tokenising import Tokenising
from truestep.tasks.sequences.tokenizer import adopt_tokenizer

log = logging.getLogger(__name__)

ONLY_AN_ADAPTER = "Quantised weights cannot be trained, only an adapter on them. Pass a peft_config, or --use_peft."


class CausalLM:
    """Reads the config and the tokenizer at once, and the weights only in `load`.

    With `as_classifier`, the model has a head that gives one number for a sequence, and may be an encoder.
    """

    def __init__(
        self,
        model: object,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None,
        args: LanguageModelArguments,
        precision: Precision,
        peft_config: object = None,
        quantization_config: object = None,
        ref_model: object = None,
        may_see: bool = False,
        as_classifier: bool = False,
    ) -> None:
        self._compiled: Any = None
        """The model as it was given, if that was in `torch.compile`."""
        if isinstance(model, nn.Module) and uncompiled(model) is not model:
            self._compiled, model = model, uncompiled(model)
        given = {"model": model} | ({} if ref_model is None else {"ref_model": ref_model})
        self._args, self._precision, self._peft_config, self._may_see = args, precision, peft_config, may_see
        options = loading_options(args.model_init_kwargs, args, quantization_config, precision.device)
        self.sources = [
            ModelSource(it, name, options, args.trust_remote_code, may_see, as_classifier=as_classifier)
            for name, it in given.items()
        ]
        policy = self.sources[0]
        if policy.is_whole and not policy.adapter and names_the_language_model_alone(peft_config):
            log.info("peft_config names layers as the language model alone has them, so no vision tower is loaded.")
            policy.is_whole = False
        for reference in self.sources[1:]:  # it is never saved, and needs a vision tower only to match the policy
            if getattr(args, "sync_ref_model", False) and not reference.is_for_images:
                policy.is_whole = False  # their weights are mixed by name
            reference.is_whole &= policy.is_whole or reference.adapter is not None
        if quantization_config is not None:
            if policy.is_loaded:
                raise InputError("quantization_config is given, but the model is loaded already. Pass its name.")
            if (args.model_init_kwargs or {}).get("quantization_config") is not None:
                raise InputError("quantization_config is given twice: to the trainer, and in model_init_kwargs.")
            if peft_config is None and policy.adapter is None:
                raise InputError(ONLY_AN_ADAPTER)
        if policy.adapter is not None and peft_config is not None:
            check_continues(policy.adapter.config, peft_config, policy.name)
        has_options = any(it is not None for it in (args.model_init_kwargs or {}).values())
        if has_options and all(source.is_loaded for source in self.sources):
            raise InputError("model_init_kwargs is set, but the model is loaded already. Pass its name, or unset it.")
        self.processing_class: Any = policy.tokenizer() if processing_class is None else processing_class
        self.tokenizer = tokenizer_of(self.processing_class)
        self._template_tokens = adopt_tokenizer(self.processing_class, args, self.sources)
        if as_classifier:
            self.pad_with_eos()
        self.tokenising = Tokenising(self.tokenizer, args, self.sources, partial(self._processor, processing_class))
        self.prober = Prober(args, precision, self.tokenising)
        described = policy.adapter.config if policy.adapter else getattr(peft_config, "__dict__", {})
        self.tokenising.virtual_tokens = described.get("num_virtual_tokens") or virtual_tokens(model)

    def _processor(self, given: object) -> object:
        if given is not None:
            return given
        processor = self.sources[0].processor()
        if self._args.chat_template_path:
            processor.chat_template = self.tokenizer.chat_template
        return processor

    def pad_with_eos(self) -> None:
        """Give a tokenizer that lacks a pad token its EOS as that, as TRL does: scripts go on to pad with it."""
        if self.tokenizer is not None and self.tokenizer.pad_token is None and not getattr(self._args, "pad_token", 0):
            self.tokenizer.pad_token = self.tokenizer.eos_token

    @property
    def pad_token_id(self) -> int:
        sources = self.tokenizer, self.sources[0].config.get_text_config()
        return next((token for it in sources if (token := getattr(it, "pad_token_id", None)) is not None), 0)

    @property
    def findings(self) -> dict[str, str]:
        """What `run.json` must keep, for a resumed run to get the same tokens."""
        return {"template_date": self.tokenising.day.isoformat()} if self.tokenising.day else {}

    def load(
        self, digests: Digests | None = None, *, may_round: bool = True, may_stay_compiled: bool = False
    ) -> nn.Module:
        """Load the policy, whose weights may stay deferred. `digests` receives those of weights that are rounded."""
        source = self.sources[0]
        if source.as_classifier:
            set_seed(self._args.seed)  # so that a new head is the same as TRL's, whatever the data's code has drawn
        rounds = may_round and self._rounds(source) and (self._peft_config is not None or source.adapter is not None)
        if (given := self._compiled) is not None and not may_stay_compiled:
            given = without_compiling(given, "model")
        load = source.load_deferred if rounds or self._args._is_sharded else source.load
        model = load(lambda loaded: self._adapted(loaded if given is None else given))
        if rounds:
            _round(model, frozen_weights(model), digests)
        return model

    def turn_to_language_model(self, class_name: str | None) -> bool:
        """Have `load` leave the vision tower out, if a run was trained so. Return whether to load again."""
        policy = self.sources[0]
        if (
            not policy.is_whole
            or policy.adapter
            or self._may_see
            or (self.tokenising.images and self.tokenising.images.is_used)
            or not (class_name or "ForCausalLM").endswith("ForCausalLM")
        ):
            return False
        log.info(
            "The checkpoint is of the language model alone, so the model is loaded again without its vision tower."
        )
        for source in self.sources:
            source.is_whole &= source.adapter is not None
        set_seed(self._args.seed)  # a new adapter is part of the reference, and must be drawn as it was
        return True

    def reference(self, policy: Scorer, digests: Digests, place: Place, moves: bool) -> ReferenceModel:
        """Set up the `ref_model`, or else the policy as it was given, of which `load` has filled the `digests`.

        One that `moves` towards the policy is never rounded to bf16.
        """
        source, load = self.sources[-1], partial(self._load_reference, policy.model, rounds=False)
        if len(self.sources) == 1:
            return EarlierPolicy(policy, join(), None if source.is_loaded else load, digests, place)
        model = load(rounds=(rounds := not moves and self._rounds(source)), digests=digests)
        if not {weight for weight in policy.model.parameters() if weight.requires_grad}.isdisjoint(model.parameters()):
            raise InputError("ref_model shares trained weights with model, so it would move. Pass a copy of it.")
        source.let_go()
        load_again = None if source.is_loaded else partial(load, rounds=rounds)
        rounding = Rounding(digests, load) if rounds else None
        probed = partial(self.prober.probed, role="reference")
        return OtherModel(model, join(), self._precision, load_again, place, probed, rounding, self._args._is_sharded)

    def take_reference(self, model: Any) -> None:
        """Make a loaded model the `ref_model`."""
        self.sources[1:] = [ModelSource(model, "ref_model", None, False)]

    def _load_reference(
        self, policy: PreTrainedModel, *, rounds: bool, digests: Digests | None = None
    ) -> PreTrainedModel:
        """Load the reference's weights. Only those that will be sharded stay deferred."""
        source, is_sharded = self.sources[-1], self._args._is_sharded
        model = source.load_deferred() if rounds or is_sharded else source.load()
        # It is to compute as the policy does, so that rewards start at 0.
        if rounds:
            is_in_bf16 = next(policy.get_input_embeddings().parameters()).dtype == torch.bfloat16
            weights = frozen_weights(model) if is_in_bf16 else multiplied_weights(model, with_experts=is_sharded)
            _round(model, weights, digests)
        elif (model.dtype, policy.dtype) == (torch.float16, torch.float32):
            model.float()
        if source.has_device_map and not is_sharded:
            move_unread(model, self._precision.device)
        if not is_sharded:
            read_in(model)
        return model

    def _rounds(self, source: ModelSource) -> bool:
        """Tell whether a model's frozen weights are to be held in bf16."""
        return self._precision.autocast_dtype == torch.bfloat16 and source.may_be_rounded

    def _adapted(self, model: PreTrainedModel) -> PreTrainedModel:
        peft_config: Any = None if self.sources[0].adapter else self._peft_config
        if hasattr(peft_config, "revision") and (self.sources[0].is_whole or self.sources[0].revision):
            peft_config = copy.deepcopy(peft_config)  # PEFT writes the model's names into it
            peft_config.revision = self.sources[0].revision or peft_config.revision
        if self._template_tokens and peft_config is not None and not hasattr(model, "peft_config"):
            peft_config = training_rows(peft_config, model, self._template_tokens)
        if not self.sources[0].as_classifier:
            return with_adapter(model, peft_config)
        classifiers.train_the_head(model := with_adapter(model, classifiers.for_a_classifier(peft_config, model)))
        return model

    def make_ready(self, model: PreTrainedModel, tags: list[str], *, takes_virtual_tokens: bool = False) -> None:
        self.tokenising.virtual_tokens = virtual_tokens(model)
        if self.tokenising.virtual_tokens and not takes_virtual_tokens:
            raise InputError(
                "peft_config: this method cannot train adapters that add virtual tokens. Use LoRA or the like."
            )
        if self._args.freeze_vision_tower:
            with between_steps(model):
                freeze_tower(model)
        if hasattr(model, "add_model_tags"):
            model.add_model_tags(tags)
        if not needs_all_ranks(model):  # or else it is sharded already, and its weights cannot change their type
            prepare_trained_weights(model, self._precision, self._args.learning_rate)
        adopt_generation_config(model, getattr(self._args, "generation_config", None))
        align_special_tokens(model, self.processing_class)
        if self.sources[0].as_classifier:
            classifiers.check_loaded(model, "model")
            classifiers.check_pad_token(model, self.tokenizer)
        else:
            stop_where_trained(model, self.processing_class)


def _round(model: nn.Module, weights: list[nn.Parameter], digests: Digests | None) -> None:
    if digests is not None:  # a reference is known by its weights as they were loaded
        digests |= digests_of(model, weights, join())
    hold_in_bf16(model, weights)
