"""The settings of supervised fine-tuning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config import upstream
from truestep.config.language_model import LanguageModelArguments
from truestep.config.losses import wrong_signature
from truestep.config.training import TrainingArguments
from truestep.config.values import setting

_UPSTREAM = upstream.only("it is DPO's; `max_length` bounds the whole sequence", max_prompt_length=())
ABOUT_SPECIAL_TOKENS = ("add_special_tokens", "append_concat_token")  # of older versions of TRL
_OLDER_STRATEGIES = {"ffd": "bfd", "bfd-requeue": "bfd_split"}  # TRL renamed them, and kept what they do
_OF_PREPARATION = ("packing", "eval_packing", "shuffle_dataset", "assistant_only_loss", "columns", "as_chat")


@dataclass(kw_only=True)
class SFTConfig(LanguageModelArguments, TrainingArguments):
    """Settings of `SFTTrainer`, under TRL's names. Each argument is a field with its help; see docs/settings.md.

    Example:
        SFTConfig("runs/sft", learning_rate=1e-4, global_batch_size=32, loss_type="dft")
    """

    _upstream_settings = LanguageModelArguments._upstream_settings | _UPSTREAM
    _images = "trained"

    learning_rate: float = setting(2e-5, "Peak learning rate.", least=0)
    loss_type: Literal["nll", "chunked_nll", "dft"] | Callable[..., Any] | None = setting(
        None, "The loss of a token, by name or as a function. Unset: `nll`, which is always computed in chunks."
    )
    dataset_text_field: str = setting("text", "The field that holds plain text.")
    eos_token: str | None = setting(None, "The token that ends a text, in place of the tokenizer's.")
    completion_only_loss: bool | None = setting(None, "Train only the completion. Unset: yes, where rows have one.")
    assistant_only_loss: bool | None = setting(None, "Train only the assistant's turns. Unset: yes, for `messages`.")
    shuffle_dataset: bool = setting(False, "Shuffle the rows once, before packing.")
    packing: bool = setting(False, "Make the batch size count blocks of `max_length` tokens, not rows.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = setting(
        "bfd", "Fill blocks with whole rows, cutting (`bfd`) or splitting (`bfd_split`) long ones, or join all rows."
    )
    eval_packing: bool | None = setting(None, "Pack the eval set. Unset: as `packing`.")
    dataset_kwargs: dict[str, Any] | None = setting(
        None, "With `skip_prepare_dataset` in it, rows reach your collator as they are, and are never cut."
    )

    def validate(self) -> None:
        vars(self)["packing_strategy"] = _OLDER_STRATEGIES.get(str(self.packing_strategy), self.packing_strategy)
        if self.loss_type == "chunked_nll":  # which `nll` always is
            self.loss_type = "nll"
        super().validate()

    @property
    def _skips_preparation(self) -> bool:
        return bool((self.dataset_kwargs or {}).get("skip_prepare_dataset"))

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if not (self.packing or self.eval_packing):
            yield from self._unused_with("packing", "packing_strategy")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if callable(self.loss_type):
            yield from wrong_signature(self.loss_type, "tokens", "args")
        if self.dataset_text_field != "text" and self._names_a_role:
            yield "Give either dataset_text_field or columns, not both."
        if others := sorted(set(self.dataset_kwargs or ()) - {"skip_prepare_dataset", *ABOUT_SPECIAL_TOKENS}):
            yield f"dataset_kwargs takes skip_prepare_dataset, not {', '.join(others)}."
        for name in _OF_PREPARATION if self._skips_preparation else ():
            if getattr(self, name):
                yield f"{name} has no effect with skip_prepare_dataset, under which rows are used as they are."
        if self.packing or self.eval_packing:
            if self.max_length is None:
                yield "packing needs a max_length, which is the size of a block."
            if self.truncation_mode != "keep_start":
                yield "With packing, packing_strategy decides what becomes of long rows. Unset truncation_mode."
            if self.weight_column and self.packing_strategy == "wrapped":
                yield "weight_column cannot be used with packing_strategy='wrapped', which joins rows into one text."
