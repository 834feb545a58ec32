"""Merges an adapter into a plain model, and checks that this computes what the adapted one does."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.errors import InputError, explaining, one_line
from truestep.models.adapters import peft
from truestep.models.deferred import read_in
from truestep.models.loading import ModelSource
from truestep.models.parts import Signature, ends_of
from truestep.randomness import seeded

if TYPE_CHECKING:
    from peft import PeftModel

_TOLERANCE = 1e-3
_REFUSAL = "This adapter cannot be merged"


def load_merged(source: ModelSource) -> PreTrainedModel:
    lacks_tower = source.has_two_classes and not source.is_whole
    return merged(source.load(), source.load_whole_base if lacks_tower else None)


@torch.no_grad()
def merged(model: "PeftModel", whole: Callable[[], PreTrainedModel] | None = None) -> PreTrainedModel:
    """Merge the adapter in. If it is of a language model alone, `whole` loads the model to put the result into."""
    kind, base = model.active_peft_config.peft_type.value, model.eval().get_base_model()
    if model.active_peft_config.is_prompt_learning:
        raise InputError(f"{_REFUSAL}: {kind} adds virtual tokens, which a plain model has no place for.")
    if not hasattr(model.base_model, "merge_and_unload"):
        raise InputError(f"{_REFUSAL}: PEFT has no way to merge {kind}.")
    inputs = _inputs_for(base)
    expected, layers = _output(model, inputs), _layer_samples(base)
    _untie_if_adapted(base)
    with explaining(_REFUSAL):
        plain = model.merge_and_unload(safe_merge=True)
    for name, module in list(plain.named_modules()):  # which some methods leave in
        if isinstance(module, peft().utils.ModulesToSaveWrapper):
            plain.set_submodule(name, module.modules_to_save[model.active_adapter])
    for name, (given, wanted) in layers.items():
        _require_same(plain.get_submodule(name)(given), wanted, f"the output of {name}")
    plain = _put_into(whole(), plain) if whole else plain
    _require_same(_output(plain, inputs), expected, "the model's output")
    return plain


@torch.no_grad()
def write_checked(model: PreTrainedModel, dtype: torch.dtype, write: Callable[[Path], None], folder: Path) -> None:
    """Write the model in `dtype`, and check that the folder loads as the same model. That uses the model up."""
    weights, inputs = [it for it in model.parameters() if it.is_floating_point()], _inputs_for(model)
    for weight in weights:
        weight.data = weight.data.to(dtype).float()
    expected = _output(model, inputs)
    model.to(dtype)
    write(folder)
    model.to("meta")  # so that only one is in memory
    again = type(model).from_pretrained(folder, dtype=torch.float32)
    _require_same(_output(again, inputs), expected, "the output of the saved model")


def _inputs_for(model: PreTrainedModel) -> dict[str, Any]:
    """Make up one row of the model's main input: tokens, an image or a sound."""
    config, ids, name = model.config, torch.arange(1, 9)[None], model.main_input_name
    inputs: dict[str, Any] = {"decoder_input_ids": ids} if Signature(model).is_encoder_decoder else {}
    if "input_ids" in Signature(model).arguments:
        needs_image = name == "pixel_values" or hasattr(model, "get_text_features")  # as CLIP has
        return inputs | {"input_ids": ids} | ({"pixel_values": _image(config)} if needs_image else {})
    with seeded(0):
        if name == "pixel_values":
            return inputs | {name: _image(config)}
        if name == "input_features" and hasattr(config, "max_source_positions"):
            return inputs | {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
        if name == "input_values":
            return inputs | {name: torch.randn(1, 8000)}
    raise InputError(
        f"{_REFUSAL} here: no {name} can be made up, to check the result with. Use PEFT's merge_and_unload."
    )


def _image(config: Any) -> Tensor:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", 224)
    with seeded(0):
        return torch.randn(1, getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))


def _output(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """Return the logits, or else the first output."""
    try:
        with seeded(0):
            output = model(**inputs, return_dict=True)
    except Exception as error:  # a family or an adapter that needs more inputs can fail in any way
        raise InputError(
            f"{_REFUSAL} here: the result cannot be checked, as the model does not run on {' and '.join(inputs)} "
            f"alone ({one_line(error):.200})."
        ) from error
    return output["logits"] if "logits" in output else output[0]


def _layer_samples(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Run each adapted linear layer by itself, since one input does not reach all: text reaches no vision tower."""
    samples = {}
    with seeded(0), explaining(_REFUSAL):
        for name, module in model.named_modules():
            inner = module._modules.get("base_layer")
            if type(inner) is nn.Linear and ".token_adapter" not in name and ".base_layer" not in name:
                given = torch.randn(1, 2, inner.in_features)
                samples[name] = given, module(given)
    return samples


def _require_same(found: Tensor, expected: Tensor, what: str) -> None:
    is_known = expected.isfinite()  # some families mask logits out
    gap = (found - expected)[is_known].norm() / expected[is_known].norm().clamp(min=1e-30)
    if expected.isnan().any():
        raise InputError(f"{_REFUSAL}: {what} holds NaN.")
    if not gap < _TOLERANCE:
        raise InputError(f"{_REFUSAL}: {what} would be off by {gap:.1e}.")


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """Untie an adapted head from the embeddings, since merging into their shared weight would change both."""
    ends = ends_of(model)
    is_tied = any(getattr(it, "tie_word_embeddings", False) for it in (model.config, model.config.get_text_config()))
    if is_tied and len(ends) == 2 and any(list(end.children()) for end in ends):
        for layer in (module for module in ends[1].modules() if isinstance(module, nn.Linear)):
            layer.weight = nn.Parameter(layer.weight.clone(), layer.weight.requires_grad)
        _set_tied(model, is_tied=False)


def _set_tied(model: PreTrainedModel, *, is_tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _put_into(whole: PreTrainedModel, alone: PreTrainedModel) -> PreTrainedModel:
    """Put a language model in the place of a vision-language model's own."""
    if (size := alone.config.vocab_size) != whole.config.get_text_config().vocab_size:
        whole.resize_token_embeddings(size, mean_resizing=False)
    parts = [(it.get_decoder().base_model, it.get_output_embeddings()) for it in (whole, alone)]
    for target, source in zip(*parts, strict=True):
        target.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    read_in(whole)
    _set_tied(whole, is_tied=alone.config.tie_word_embeddings)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(whole.config.get_text_config(), name, getattr(alone.config, name, None))
    whole.generation_config = alone.generation_config
    return whole
