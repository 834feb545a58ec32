"""Chooses the method whose reader suits the rows, and its settings: the flags', and else those of the model's run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from truestep.config.base import declared_fields
from truestep.config.dpo import DPOConfig
from truestep.config.grpo import GRPOConfig
from truestep.config.kto import KTOConfig
from truestep.config.language_model import LanguageModelArguments
from truestep.config.reward import RewardConfig
from truestep.config.roles import normal
from truestep.config.sft import SFTConfig
from truestep.data.formats.catalog import labelled_formats, sft_formats
from truestep.data.formats.columns import head_of, holds_pairs
from truestep.data.formats.recognition import Recognition
from truestep.data.formats.unanswered import holds_prompts
from truestep.data.reading.tables import Table
from truestep.errors import InputError
from truestep.tasks import kto, reward
from truestep.tasks.pairs.task import tokenised_pairs
from truestep.tasks.sequences.prompts import tokenised_prompts
from truestep.tasks.supervised.texts import tokenised_texts

log = logging.getLogger(__name__)


class Reader(NamedTuple):
    config: type[LanguageModelArguments]
    tokenised: Callable[..., Any]


READERS = {
    "sft": Reader(SFTConfig, tokenised_texts),
    "dpo": Reader(DPOConfig, tokenised_pairs),
    "kto": Reader(KTOConfig, kto.tokenised),
    "reward": Reader(RewardConfig, reward.tokenised),
    "grpo": Reader(GRPOConfig, tokenised_prompts),
}
OF_TOKENS = (
    *("columns", "encoding", "as_chat", "on_bad_row", "max_length", "max_prompt_length", "truncation_mode"),
    *("dataset_text_field", "completion_only_loss", "assistant_only_loss", "chat_template_kwargs"),
)
"""The settings that decide a row's tokens. A run's template and special tokens are saved with its tokenizer."""


def columns_in(table: Table) -> list[str]:
    return list(dict.fromkeys(name for record in head_of(table.parts[0].records()) for name in record.fields))


def roles_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """Give the column of each role. This also checks what is needed to open a file."""
    return LanguageModelArguments(columns=settings.get("columns"), encoding=settings.get("encoding"))._columns


def fitting(recorded: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """Select a run's settings for reading a table, without the names of columns that this one lacks."""
    present = set(map(normal, columns_in(table)))

    def is_there(column: str) -> bool:
        return not present.isdisjoint(map(normal, (column, *column.split(","), column.partition(".")[0])))

    settings = {name: it for name, it in recorded.items() if name in OF_TOKENS and name != "columns"}
    if not is_there(settings.get("dataset_text_field", "")):
        settings.pop("dataset_text_field", None)
    columns = {role: it for role, it in roles_of(recorded).items() if is_there(it)}
    return settings | ({"columns": columns} if columns else {})


def method_for(table: Table, settings: Mapping[str, Any], trained_by: str | None) -> str:
    """Go by the rows, and where two methods could read them, by the one that trained the model."""
    roles, part = roles_of(settings), table.parts[0]
    head = [it for it in head_of(part.records()) if not it.problem]
    if "dataset_text_field" in settings or not head:
        return "sft"
    recognition = Recognition(part, head, roles)
    is_answered = recognition.has_format(sft_formats())
    if "label" in roles:
        return "kto"
    is_as_trained = trained_by == "sft" and is_answered and not holds_prompts(table, roles)
    if not is_as_trained and holds_pairs(table, roles):  # a file may have a dialogue and a pair in each row
        return "dpo"
    if trained_by != "sft":  # which takes a label as saying whether to train the row
        with suppress(InputError):
            recognition.column_map(labelled_formats())
            return "kto"
    is_for_sft = is_answered and not {"completion", "messages", "text"}.isdisjoint(columns_in(table))
    return "grpo" if holds_prompts(table, roles) or (trained_by == "grpo" and not is_for_sft) else "sft"


def known_to(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in settings.items() if name in declared_fields(READERS[method].config)}
