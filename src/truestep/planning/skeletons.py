"""Models on the meta device, built from their configs: what their weights take, and what a pass keeps."""

import copy
import logging
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.autograd.function import Function
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truestep.engine.footprint import Growth, saved_storages
from truestep.errors import explaining, one_line
from truestep.models import classes, classifiers, kinds
from truestep.models.adapters import peft, with_adapter
from truestep.models.frozen import frozen_weights
from truestep.models.loading import ModelSource
from truestep.models.modes import in_mode, overriding
from truestep.models.parts import ends_of, head_of
from truestep.models.precision import Precision
from truestep.scoring.attention import attending_over_trees
from truestep.scoring.fusing import find_fused_layers, using_fused_layers
from truestep.scoring.scorer import head_input

log = logging.getLogger(__name__)

META = torch.device("meta")
_LENGTHS = (128, 256, 512)
_SCALES_OF_4_BITS, _NESTED_SCALES = 4 / 64, 1 / 64  # bytes a weight, for blocks of 64


@dataclass(frozen=True, eq=False)
class Skeleton:
    model: PreTrainedModel
    """With the types that its weights would be held in, unless they are quantised."""
    precision: Precision
    quantised_bytes: float | None
    """What one weight of a frozen linear layer takes, if those are quantised."""

    @cached_property
    def weight_bytes(self) -> float:
        sizes = dict.fromkeys(self._frozen_matrices, self.quantised_bytes)
        return sum(it.numel() * (sizes.get(it) or it.element_size()) for it in self.model.parameters())

    @property
    def _frozen_matrices(self) -> set[Tensor]:
        ends = {it for end in (*ends_of(self.model), head_of(self.model)) if end for it in end.parameters()}
        layers = (it for it in self.model.modules() if isinstance(it, nn.Linear | Conv1D))
        return {it.weight for it in layers if not it.weight.requires_grad} - ends

    @cached_property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def item_size(self) -> int:
        """The bytes of a number in a product."""
        return (self.precision.autocast_dtype or self._embeddings.dtype).itemsize

    @property
    def state_bytes(self) -> int:
        """The bytes of a token's state between two layers, which autocast leaves in the embeddings' type."""
        return self.config.hidden_size * self._embeddings.element_size()

    @property
    def _embeddings(self) -> nn.Parameter:
        return next(self.model.get_input_embeddings().parameters())

    @cached_property
    def growth(self) -> Growth | None:
        """Measure what a GPU's pass over one sequence keeps, or give None if the family's code needs values.

        The meta device has no autocast, so a copy in bf16 runs, and its bytes are scaled to the run's types.
        """
        try:
            model = copy.deepcopy(self.model).to(torch.bfloat16)
            constant, linear, quadratic = Growth.through(_saved_bytes(model))
        except Exception as error:  # a family's own code
            log.debug(f"{type(self.model).__name__} does not run on the meta device: {one_line(error)}")
            return None
        scale, wider = self.item_size / 2, self.state_bytes - self.config.hidden_size * self.item_size
        norms = 2 * getattr(self.config, "num_hidden_layers", 1) + 1  # each keeps a state as it is
        return Growth(scale * constant, scale * linear + norms * wider, scale * quadratic)


def skeleton_of(source: ModelSource, precision: Precision, peft_config: Any = None, *, is_trained: bool) -> Skeleton:
    """Build the model that `source` would load, with its stored adapter or a new one."""
    config, options = copy.deepcopy(source.config), source.options
    is_decoder = options.get("is_decoder", getattr(config, "is_decoder", True))
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (is_decoder or source.as_classifier):
        raise kinds.not_causal(repr(source.name), config.model_type, config)  # which a run finds from the weights
    loader = classes.language_model_class(config, is_whole=source.is_whole)
    if source.as_classifier:
        loader, config.num_labels = transformers.AutoModelForSequenceClassification, 1
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0
    elif source.has_two_classes and not source.is_whole:
        config = config.get_text_config()
    dtype = (config.dtype or torch.float32) if options["dtype"] in ("auto", None) else options["dtype"]
    with explaining(f"{source.name!r} cannot be built from its config"), META:
        model = loader.from_config(config, dtype=dtype, trust_remote_code=options["trust_remote_code"])
    if source.adapter:
        peft_config = peft().get_peft_config(source.adapter.config | {"inference_mode": False})
    if peft_config := copy.deepcopy(peft_config):
        if hasattr(peft_config, "init_lora_weights"):
            peft_config.init_lora_weights = True  # other ways read the weights
        with META:
            model = with_adapter(
                model, classifiers.for_a_classifier(peft_config, model) if source.as_classifier else peft_config
            )
    if not is_trained:
        model.requires_grad_(False)
    for weight in (it for it in model.parameters() if it.requires_grad and it.dtype == torch.float16):
        weight.data = weight.data.float()  # as `prepare_trained_weights` does
    if precision.autocast_dtype == torch.bfloat16 and source.may_be_rounded and (peft_config or not is_trained):
        for weight in frozen_weights(model, among=dict(model.named_parameters(remove_duplicate=False))):
            weight.data = weight.data.bfloat16()
    quantisation = options.get("quantization_config") or getattr(config, "quantization_config", None)
    return Skeleton(model, precision, _quantised_bytes(quantisation) if quantisation else None)


def _quantised_bytes(quantisation: Any) -> float:
    given = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    if given.get("load_in_4bit"):
        return 0.5 + (_NESTED_SCALES if given.get("bnb_4bit_use_double_quant") else _SCALES_OF_4_BITS)
    return (given.get("bits") or 8) / 8


class _Attention(Function):
    """Keeps what a GPU's kernels do, of which not all run on the meta device: their inputs and their output."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query.clone(), key.clone(), value.clone(), output)
        return output


def _saved_bytes(model: PreTrainedModel) -> dict[int, int]:
    fused, head, sizes = find_fused_layers(model), head_of(model) or nn.Identity(), {}
    pattern = SimpleNamespace(attend=lambda _, query, key, value, __: _Attention.apply(query, key, value))
    # Rotary positions turn autocast off, which some versions of transformers cannot do on this device.
    files = {sys.modules.get(type(it).__module__) for it in model.modules()}
    unset = [(it, "maybe_autocast", lambda *_, **__: nullcontext()) for it in files if hasattr(it, "maybe_autocast")]
    with overriding(unset), in_mode(model, training=True), using_fused_layers(fused), attending_over_trees(model):
        for length in _LENGTHS:
            places = torch.arange(length, device=META)[None]
            with torch.enable_grad(), saved_storages(model) as saved:
                head_input(model, head, {"input_ids": places, "position_ids": places, "tree_pattern": pattern})
            sizes[length] = sum(saved.values())
    return sizes
