"""What makes a model a reward model: one label, a pad token, and a head that is trained under any adapter."""

import copy
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from truestep.errors import InputError, first_few
from truestep.models.generation import first_tokens
from truestep.models.modes import on_trial
from truestep.models.parts import base_model_of, has_adapter, is_classifier, uncompiled
from truestep.models.precision import split_tolerance
from truestep.models.stored_adapter import StoredAdapter

log = logging.getLogger(__name__)

_CLASS = "ForSequenceClassification"
_LOAD_IT = "Pass its name, or load it with AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)."


def check_loaded(model: PreTrainedModel, argument: str) -> None:
    base, config = base_model_of(uncompiled(model)), model.config
    is_a_backbone = type(base) is MODEL_MAPPING.get(type(config), None)
    if not is_classifier(base) or is_a_backbone or "ForTokenClassification" in type(base).__name__:
        raise InputError(f"{argument} is a {type(base).__name__}, not a sequence classifier. {_LOAD_IT}")
    if config.num_labels != 1:
        raise InputError(f"{argument} has num_labels={config.num_labels}, but a reward is one number. {_LOAD_IT}")
    _refuse_encoder_decoder(config, argument)


def check_stored(
    config: PreTrainedConfig,
    adapter: StoredAdapter | None,
    options: dict[str, Any],
    subject: str,
    *,
    may_get_a_head: bool,
) -> None:
    """Check that a checkpoint can be loaded as a classifier with one label. `options` are for `from_pretrained`."""
    _refuse_encoder_decoder(config, subject)
    has_own_code = f"AutoModel{_CLASS}" in getattr(config, "auto_map", {})
    if not (has_own_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        raise InputError(
            f"{subject} is a {config.model_type}, for which transformers has no sequence classifier. "
            "Pass a model of another family, such as Llama, Qwen or BERT."
        )
    if options.get("num_labels", 1) != 1:
        raise InputError(f"model_init_kwargs has num_labels={options['num_labels']}, but a reward is one number.")
    labels = config.num_labels if any(_CLASS in it for it in config.architectures or ()) else 1
    if adapter:
        if not adapter.is_of_a_classifier:
            raise InputError(f"{subject} is no classifier's adapter. First make a plain model with `truestep merge`.")
        stored = adapter.base_options
        if (labels := len(stored.get("id2label", ())) or stored.get("num_labels", 1)) != 1:
            raise InputError(f"{subject} is an adapter for {labels} labels, but a reward is one number.")
    if labels != 1 and not options.get("ignore_mismatched_sizes"):
        remedy = (
            "model_init_kwargs={'ignore_mismatched_sizes': True} gives it a new head."
            if may_get_a_head
            else "Call it in a reward function that picks a label."
        )
        raise InputError(f"{subject} is a classifier with num_labels={labels}, but a reward is one number. {remedy}")


def _refuse_encoder_decoder(config: PreTrainedConfig, subject: str) -> None:
    if config.is_encoder_decoder:
        raise InputError(f"{subject} is an encoder-decoder. A reward model must be a decoder or an encoder.")


def from_pretrained(
    loader: Any, name: str, options: dict[str, Any], to_come: Collection[str], *, may_get_a_head: bool
) -> PreTrainedModel:
    """Load a classifier. Where only its head is new, one line takes the place of transformers' table of faults.

    `to_come` are the weights that an adapter will fill in.
    """
    theirs, reports = logging.getLogger("transformers.modeling_utils"), list[logging.LogRecord]()

    def is_shown(record: logging.LogRecord) -> bool:
        if is_a_report := "LOAD REPORT" in str(record.msg):
            reports.append(record)
        return not is_a_report

    theirs.addFilter(is_shown)
    try:
        model, found = loader.from_pretrained(name, **options | {"output_loading_info": True})
        new, unused = {*found["missing_keys"], *(it[0] for it in found["mismatched_keys"])}, found["unexpected_keys"]
        drawn = sorted(new.difference(to_come))
        left_out = f" It does not use {first_few(sorted(unused), ', ')}." if unused else ""
        if drawn and not may_get_a_head:
            reports.clear()
            raise InputError(f"its files lack {first_few(drawn, ', ')}, so its rewards would be random.{left_out}")
        if new and not any(it.startswith(f"{model.base_model_prefix}.") for it in (*new, *unused)):
            reports.clear()
            if drawn:
                log.info(f"{name} gets a new head: {', '.join(drawn)}.{left_out}")
        return model
    finally:
        theirs.removeFilter(is_shown)
        for record in reports:
            theirs.handle(record)


def for_a_classifier(peft_config: Any, model: PreTrainedModel) -> Any:
    """Copy an adapter's config, so that the head is trained whole and saved, whichever task the config names."""
    if not hasattr(peft_config, "task_type") or hasattr(model, "peft_config"):
        return peft_config  # which `with_adapter` refuses
    changed = copy.deepcopy(peft_config)
    if changed.task_type not in (None, "SEQ_CLS"):
        log.info("peft_config is given task_type='SEQ_CLS', as the model is a sequence classifier.")
    changed.task_type = "SEQ_CLS"
    if hasattr(changed, "modules_to_save"):
        changed.modules_to_save = list(dict.fromkeys([*(changed.modules_to_save or ()), *_heads(model)]))
    return changed


def train_the_head(model: PreTrainedModel) -> None:
    """Unfreeze a head that an adapter has left out. It is then saved with the adapter, like any changed weight."""
    base = base_model_of(uncompiled(model))
    if hasattr(model, "peft_config") and any(it.requires_grad for it in model.parameters()):
        for name, head in _heads(base).items():
            if not any(it.requires_grad for it in head.parameters()):
                head.requires_grad_()
                log.info(f"The adapter leaves the head {name!r} frozen, so that is trained and saved too.")


def _heads(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Find the parts outside the backbone that end in the reward."""
    outer = {name: it for name, it in model.named_children() if it is not model.base_model}
    return {name: it for name, it in outer.items() if any(getattr(p, "out_features", 0) == 1 for p in it.modules())}


def check_pad_token(model: PreTrainedModel, tokenizer: Any) -> None:
    """Require that the model knows the token that rows are padded with, by which a decoder finds their ends."""
    config, wanted = model.config.get_text_config(), getattr(tokenizer, "pad_token_id", None)
    if wanted is None and getattr(config, "pad_token_id", None) is None:
        raise InputError("A reward model needs a pad token. Set pad_token, or the model's config.pad_token_id.")
    if wanted not in (None, getattr(config, "pad_token_id", None)):
        raise InputError(
            f"The pad token {tokenizer.pad_token!r} is outside the {config.vocab_size:,} tokens of the model. "
            "Resize its embeddings, or set pad_token."
        )
    if has_adapter(model) and hasattr(base_model_of(model), "score") and "pad_token_id" in first_tokens(model):
        log.warning(
            f"The adapter's base has another pad token, or none, and would score another token. Load the adapter with "
            f"num_labels=1 and pad_token_id={config.pad_token_id}, or make a plain model with `truestep merge`."
        )


def are_alike(model: PreTrainedModel, plain: Callable[[], Tensor], other: Callable[[], Tensor]) -> bool:
    """Tell whether two ways of running the model give the same rewards.

    Its own last layer may be all zeros, or give rewards so near 0 that rounding is most of them. So for this a known
    direction takes its place, and a gap is measured against the size of the states.
    """
    sizes: list[Tensor] = []

    def project(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        states = inputs[0].float()
        direction = torch.randn(states.shape[-1], generator=torch.Generator().manual_seed(0)).to(states.device)
        sizes.append(states.square().mean().sqrt())
        return (states * direction / direction.norm()).sum(dim=-1, keepdim=True)

    layers = (it for head in _heads(base_model_of(model)).values() for it in head.modules())
    with torch.no_grad(), on_trial(model), ExitStack() as hooks:
        for layer in (it for it in layers if isinstance(it, nn.Linear) and it.out_features == 1):
            hooks.enter_context(layer.register_forward_hook(project))
        expected = plain()
        size = max([*sizes, expected.abs().max()])
        try:
            return bool((other() - expected).abs().max() <= split_tolerance(model) * size)
        except Exception:  # a model that does not expect these inputs can fail in any way
            return False


def pad_where_it_is_harmless(model: PreTrainedModel, tokenizer: Any, device: torch.device) -> None:
    """Have the tokenizer pad on the right if padding on the left changes a reward, as with learnt positions."""
    if getattr(tokenizer, "padding_side", None) != "left":
        return
    config = model.config.get_text_config()
    ids = torch.linspace(config.vocab_size // 8, config.vocab_size // 2, 24, device=device).long().view(4, 6)

    def rewards(left: int, right: int) -> Tensor:
        mask = nn.functional.pad(torch.ones_like(ids), (left, right))
        padded = nn.functional.pad(ids, (left, right), value=config.pad_token_id)
        return model(input_ids=padded, attention_mask=mask, use_cache=False, return_dict=True).logits.float()

    alone, left, right = (partial(rewards, *it) for it in ((0, 0), (5, 0), (0, 5)))
    if not are_alike(model, alone, left) and are_alike(model, alone, right):
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        log.info("The tokenizer now pads on the right, since padding on the left would change this model's rewards.")
