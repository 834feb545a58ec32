"""The model's answers to `sample_prompts`."""

from collections.abc import Sequence
from typing import Any

import torch

from truestep.errors import InputError
from truestep.models.modes import in_mode
from truestep.models.parts import Signature, tokenizer_of
from truestep.models.precision import Precision
from truestep.randomness import isolated


def check_can_answer(model: Any, processing_class: Any) -> None:
    if not hasattr(model, "generate") or not hasattr(tokenizer_of(processing_class), "decode"):
        raise InputError("sample_prompts needs a model that can generate, and its tokenizer as processing_class.")


def answers(
    model: Any, processing_class: Any, prompts: Sequence[str], max_new_tokens: int, precision: Precision
) -> list[tuple[str, str]]:
    """Greedy, so that a change is the model's. A prompt is a user's turn if the tokenizer has a chat template."""
    tokenizer, found = tokenizer_of(processing_class), []
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "max_length": None, "do_sample": False}
    options["pad_token_id"] = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if getattr(model.config, "output_router_logits", False):
        options["output_router_logits"] = False  # the model's balancing loss fails on a cached pass
    with in_mode(model, training=False), isolated(precision.device), precision.autocast():
        for prompt in prompts:
            if tokenizer.chat_template:
                inputs = tokenizer.apply_chat_template(
                    [{"role": "user", "content": prompt}], add_generation_prompt=True
                )
            else:
                inputs = tokenizer(prompt)
            ids = torch.tensor([inputs["input_ids"]], device=precision.device)
            tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
            start = 0 if Signature(model).is_encoder_decoder else ids.shape[1]
            found.append((prompt, tokenizer.decode(tokens[start:], skip_special_tokens=True)))
    return found
