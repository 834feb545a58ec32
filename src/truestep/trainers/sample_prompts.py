"""The model's answers to `sample_prompts`."""

from typing import Any

import torch

from truestep.config.training import RunArguments
from truestep.data.formats.messages import turn
from truestep.errors import InputError
from truestep.models.modes import in_mode
from truestep.models.parts import Signature, tokenizer_of
from truestep.models.precision import Precision
from truestep.randomness import isolated


def check_can_answer(model: object, processing_class: object) -> None:
    if not hasattr(model, "generate") or not hasattr(tokenizer_of(processing_class), "decode"):
        raise InputError("sample_prompts needs a model that can generate, and its tokenizer as processing_class.")


def answers(model: Any, processing_class: object, args: RunArguments, precision: Precision) -> list[tuple[str, str]]:
    """Answer greedily, so that a change is the model's. Under a chat template, a prompt is a user's turn."""
    tokenizer, found = tokenizer_of(processing_class), []
    options: dict[str, Any] = {"max_new_tokens": args.sample_max_new_tokens, "max_length": None, "do_sample": False}
    options["pad_token_id"] = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if getattr(model.config, "output_router_logits", False):
        options["output_router_logits"] = False  # the model's balancing loss fails on a cached pass
    with in_mode(model, training=False), isolated(precision.device), precision.autocast():
        for prompt in args.sample_prompts or ():
            if tokenizer.chat_template:
                inputs = tokenizer.apply_chat_template([turn("user", prompt)], add_generation_prompt=True)
            else:
                inputs = tokenizer(prompt)
            ids = torch.tensor([inputs["input_ids"]], device=precision.device)
            tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
            start = 0 if Signature(model).is_encoder_decoder else ids.shape[1]
            found.append((prompt, tokenizer.decode(tokens[start:], skip_special_tokens=True)))
    return found
