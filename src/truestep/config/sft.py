"""The settings of supervised fine-tuning."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.config import peers
from truestep.config.language_model import LanguageModelArguments
from truestep.config.training import TrainingArguments
from truestep.config.values import setting

_PEERS = {
    **peers.only(
        "the loss is the mean negative log-likelihood of the trained tokens", loss_type=("nll", "chunked_nll")
    ),
    **peers.only("rows that have `input_ids` are used as they are", dataset_kwargs={}),
}


@dataclass(kw_only=True)
class SFTConfig(LanguageModelArguments, TrainingArguments):
    """Settings of `SFTTrainer`, under TRL's names."""

    peer_settings = peers.RUN | peers.TRAINER | LanguageModelArguments.peer_settings | _PEERS

    learning_rate: float = setting(2e-5, "Peak learning rate.", least=0)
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

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if self.dataset_text_field != "text" and self.columns:
            yield "Give either dataset_text_field or columns, not both."
        if self.packing or self.eval_packing:
            if self.max_length is None:
                yield "packing needs a max_length, which is the size of a block."
            if self.truncation_mode != "keep_start":
                yield "With packing, packing_strategy decides what becomes of long rows. Unset truncation_mode."
