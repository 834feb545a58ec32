"""`chat_template_path`: gives a tokenizer another's chat template, and the model rows for its tokens."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import AddedToken, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from truestep.data.encoding.chat import ChatTemplate
from truestep.errors import InputError, explaining

if TYPE_CHECKING:
    from peft import PeftConfig

_FILE_ENDINGS = (".jinja", ".jinja2", ".j2")
_MARKER = re.compile(r"<[|\uff5c][^\s<>{}'\"]+[|\uff5c]>|<(?:start|end)_of_\w+>")


def adopt_template(tokenizer: PreTrainedTokenizerBase, name: str, embedded: int, trust_remote_code: bool) -> list[int]:
    """Give the tokenizer a template, and return the ids of its special tokens, which the model has to learn.

    `embedded` is the number of tokens that the model has rows for.
    """
    if tokenizer is None:
        raise InputError("chat_template_path is set, but the model has no tokenizer. Pass one as processing_class.")
    template, tokens = _read(os.path.expanduser(name), trust_remote_code)
    tokenizer.chat_template = template
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token.content not in known])
    # A base model may have a token but never have seen it, so only its own BOS and EOS count as learnt.
    learnt = {it for it in (tokenizer.bos_token, tokenizer.eos_token) if known.get(it, embedded) < embedded}
    new = [token.content for token in tokens if token.content not in learnt]
    if (closing := ChatTemplate(tokenizer).markup.closing) in new:  # so that generation stops where a turn does
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.eos_token = closing
    return sorted(tokenizer.convert_tokens_to_ids(new))


def _read(name: str, trust_remote_code: bool) -> tuple[str, list[AddedToken]]:
    if os.path.isfile(name) or name.endswith(_FILE_ENDINGS):
        with explaining(f"chat_template_path: {name} cannot be read"):
            template = Path(name).read_text(encoding="utf-8-sig")
        if "messages" not in template:
            raise InputError(f"chat_template_path: {name} is no chat template, as it never reads `messages`.")
        markers = dict.fromkeys(_MARKER.findall(template))
        return template, [AddedToken(marker, special=True, normalized=False) for marker in markers]
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".")):
        raise InputError(f"chat_template_path: there is no file or folder {name}.")
    with explaining(f"chat_template_path: the tokenizer of {name!r} cannot be loaded"):
        donor = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if not donor.chat_template:
        raise InputError(f"chat_template_path: the tokenizer of {name!r} has no chat template either.")
    markup = ChatTemplate(donor).markup  # which also shows tokens that the template pieces together
    used = f"{donor.chat_template}{markup.openings}{markup.answer_header}"
    added = donor.added_tokens_decoder.values()
    return donor.chat_template, [token for token in added if token.content.strip() and token.content in used]


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """Add rows for new tokens. They start near the mean of the old, alike on every rank and in every copy."""
    old_size = model.get_input_embeddings().weight.shape[0]
    if size <= old_size:
        return
    if hasattr(model, "peft_config"):
        raise InputError("chat_template_path adds tokens, which the model's adapter has no rows for. Merge it first.")
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    head = model.get_output_embeddings()
    with torch.no_grad():
        for weight in dict.fromkeys(end.weight for end in (model.get_input_embeddings(), head) if end is not None):
            old = weight[:old_size].float()
            noise = torch.randn(size - old_size, weight.shape[1], generator=torch.Generator().manual_seed(0))
            weight[old_size:] = old.mean(0) + 0.1 * old.std(0) * noise.to(old.device)
        if getattr(head, "bias", None) is not None:
            head.bias[old_size:] = head.bias[:old_size].mean()


def training_rows(peft_config: "PeftConfig", model: PreTrainedModel, token_ids: Sequence[int]) -> "PeftConfig":
    """Copy the config, so that those tokens' rows of the embeddings and of the head are trained too."""
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    whole = getattr(peft_config, "modules_to_save", None) or []
    wanted = [names[end] for end in ends if not any(names[end].endswith(name) for name in whole)]
    if not token_ids or not wanted:
        return peft_config
    if not hasattr(peft_config, "trainable_token_indices"):
        raise InputError(f"chat_template_path adds tokens to train. Use LoRA, or put {wanted} in modules_to_save.")
    given = peft_config.trainable_token_indices or {}
    given = dict(given) if isinstance(given, dict) else {names[embeddings]: given}
    rows = {}
    for name in wanted:
        own = [index for short in list(given) if name.endswith(short) for index in given.pop(short)]
        rows[name] = sorted({*own, *token_ids})
    changed = copy.deepcopy(peft_config)
    changed.trainable_token_indices = given | rows
    return changed
