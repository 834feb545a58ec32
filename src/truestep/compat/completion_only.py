"""`DataCollatorForCompletionOnlyLM`, which TRL had until 0.19."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from truestep.data.encoding.response_templates import ResponseTemplates
from truestep.data.examples import IGNORED_LABEL
from truestep.errors import InputError
from truestep.tasks.supervised.padded import padded, sequences_in

log = logging.getLogger(__name__)

Template = str | Sequence[int]
_WARNINGS = 5


class DataCollatorForCompletionOnlyLM:
    """Pads tokenised rows, and trains only what follows a template.

    `SFTTrainer` applies the templates as it tokenises, so rows are not padded, and those that lack one are dropped
    and counted.

    Args:
        response_template: The text, or the token ids, before an answer. What follows the last one is trained.
        instruction_template: The same before a question. With it, every answer is trained, up to the next question.
        tokenizer: Tokenises the templates, and has the pad token.
        mlm: Must be false.
        ignore_index: The label of a token that is not trained.
        padding_free: Join a batch into one row, with `position_ids`.
        pad_to_multiple_of: Round a padded batch's length up to a multiple of this.
        return_tensors: Must be "pt".

    Example:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        collator = DataCollatorForCompletionOnlyLM(" ### Answer:", tokenizer=tokenizer)
    """

    def __init__(
        self,
        response_template: Template,
        instruction_template: Template | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        mlm: bool = False,
        ignore_index: int = IGNORED_LABEL,
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        return_tensors: str = "pt",
    ) -> None:
        if tokenizer is None:
            raise InputError("DataCollatorForCompletionOnlyLM needs a tokenizer.")
        if mlm or return_tensors != "pt":
            raise InputError("DataCollatorForCompletionOnlyLM takes only mlm=False and return_tensors='pt'.")
        self.tokenizer, self.ignore_index = tokenizer, ignore_index
        self.padding_free, self.pad_to_multiple_of = padding_free, pad_to_multiple_of
        self.response_template, self.instruction_template = response_template, instruction_template
        self.response_token_ids = self._ids(response_template)
        self.instruction_token_ids = None if instruction_template is None else self._ids(instruction_template)
        self._rows_missed = 0

    def __call__(self, examples: Sequence[Any]) -> dict[str, Tensor]:
        return self.torch_call(examples)

    def torch_call(self, examples: Sequence[Any]) -> dict[str, Tensor]:
        """Make a batch of `examples`, which are rows with `input_ids`, or lists of ids."""
        rows = (it if isinstance(it, Mapping) else {"input_ids": it} for it in examples)
        sequences = [(ids, self._labels(ids, labels)) for row in rows for ids, labels in sequences_in(row)]
        pad = next((it for it in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if it is not None), 0)
        batch = padded(sequences, pad)
        if self.padding_free:
            is_token = batch.pop("attention_mask").bool()
            batch["position_ids"] = torch.arange(is_token.shape[1]).expand_as(is_token)
            batch = {name: it[is_token][None] for name, it in batch.items()}
        elif more := -batch["input_ids"].shape[1] % (self.pad_to_multiple_of or 1):
            fills = {"input_ids": pad, "attention_mask": 0, "labels": IGNORED_LABEL}
            batch = {name: functional.pad(it, (0, more), value=fills[name]) for name, it in batch.items()}
        batch["labels"][batch["labels"] == IGNORED_LABEL] = self.ignore_index
        return batch

    @property
    def _templates(self) -> ResponseTemplates:
        return ResponseTemplates(tuple(self.response_token_ids), tuple(self.instruction_token_ids or ()))

    @property
    def _only_applies(self) -> ResponseTemplates | None:
        """The templates, if a trainer that applies those itself need not call the collator."""
        is_plain = type(self) is DataCollatorForCompletionOnlyLM and "torch_call" not in vars(self)
        return self._templates if is_plain and self.ignore_index == IGNORED_LABEL else None

    def _ids(self, template: Template) -> list[int]:
        ids = self.tokenizer.encode(template, add_special_tokens=False) if isinstance(template, str) else template
        if not len(ids):
            raise InputError(f"A template needs at least one token, but {template!r} has none.")
        return list(map(int, ids))

    def _labels(self, ids: Any, labels: Any) -> Any:
        if missing := self._templates.missing_from(ids):
            self._rows_missed += 1
            if self._rows_missed <= _WARNINGS or self._rows_missed.bit_count() == 1:
                log.warning(
                    f"A row is not trained, since its tokens lack those of the {missing} ({self._rows_missed:,} so "
                    f"far): {self.tokenizer.decode(ids)!r:.200}"
                )
        return np.where(self._templates.responses(ids), labels, IGNORED_LABEL)
