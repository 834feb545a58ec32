"""Checks a run's tokenizer, and gives it the chat template and the special tokens that the settings name."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from truestep.config.language_model import LanguageModelArguments
from truestep.errors import InputError
from truestep.models.loading import ModelSource
from truestep.models.parts import tokenizer_of
from truestep.models.templates import adopt_template


def adopt_tokenizer(processing_class: Any, args: LanguageModelArguments, sources: Sequence[ModelSource]) -> list[int]:
    """Set it up for the policy and any reference. Return the tokens that a template adds, for which these make room."""
    policy, *references = sources
    tokenizer = tokenizer_of(processing_class)
    if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
        found = repr(processing_class) if isinstance(processing_class, str) else f"a {type(processing_class).__name__}"
        raise InputError(f"processing_class must be a tokenizer or a processor, not {found}. See AutoTokenizer.")
    for reference in references:
        _check_same_tokens(tokenizer, reference)
    added: list[int] = []
    if args.chat_template_path:
        embedded = policy.config.get_text_config().vocab_size
        added = adopt_template(tokenizer, args.chat_template_path, embedded, args.trust_remote_code)
        if processing_class is not tokenizer:
            processing_class.chat_template = tokenizer.chat_template
        for source in sources:
            source.make_room_for(max(added, default=-1) + 1)
    for name in ("eos_token", "pad_token") if policy.as_classifier else ("eos_token",):
        if (token := getattr(args, name, None)) is not None:
            if tokenizer is None or token not in tokenizer.get_vocab():
                raise InputError(f"{name}={token!r} is not one of the tokenizer's tokens.")
            setattr(tokenizer, name, token)
    return added


def _check_same_tokens(tokenizer: PreTrainedTokenizerBase | None, reference: ModelSource) -> None:
    if tokenizer is not None and not reference.is_loaded and (theirs := reference.tokenizer()) is not None:
        ours = tokenizer.get_vocab()
        if any(ours.get(token, number) != number for token, number in theirs.get_vocab().items()):
            raise InputError(f"ref_model {reference.name!r} has another tokenizer, so it cannot score these tokens.")
