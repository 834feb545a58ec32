"""The settings that the methods for language models have alike."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config import upstream
from truestep.config.roles import ABOUT_TRAINING, role_named
from truestep.config.training import RunArguments
from truestep.config.values import setting

_UPSTREAM = {
    **upstream.without_effect("rows are tokenised in this process", "dataset_num_proc"),
    **upstream.without_effect(
        "`layout` decides how sequences are batched", "pad_to_multiple_of", "pad_token", "padding_free"
    ),
    **upstream.older(max_seq_length="max_length"),
}


@dataclass(kw_only=True)
class LanguageModelArguments(RunArguments):
    """The settings of every task that trains a causal language model on token sequences."""

    _upstream_settings = upstream.RUN | _UPSTREAM
    _images = "refused"  # or "trained"; or "unused", where only a model that takes images refuses them

    bf16: bool | None = setting(None, "Compute in bfloat16. Unset: where the device is fast at it.")
    logging_steps: float = setting(10, "Steps between logs; below 1, a share of all steps.", least=0)
    model_init_kwargs: dict[str, Any] | None = setting(None, "Passed to `from_pretrained`, for a model given by name.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")
    max_length: int | None = setting(1024, "Cut sequences, or split plain text, at this many tokens.", least=2)
    truncation_mode: Literal["keep_start", "keep_end"] = setting("keep_start", "Which end of a long sequence stays.")
    columns: str | None | dict[str, str] = setting(  # noqa: RUF036, as `HfArgumentParser` fails on the usual order
        None,
        "Which column plays which role, as in prompt=Question,completion=Answer. Also train=, weight= and ignore=. "
        "Unset: told by their names.",
    )
    encoding: str | None = setting(None, "Of data files with no byte order mark. Unset: UTF-8, UTF-16 or Windows-1252.")
    as_chat: bool | None = setting(
        None, "Put text into the chat template. Unset: yes, except under TRL's own column names."
    )
    chat_template_path: str | None = setting(
        None, "A model or a .jinja file whose chat template to use. Its special tokens are added and trained."
    )
    weight_column: str | None = setting(None, "A column with a number for each row, by which its loss is multiplied.")
    freeze_vision_tower: bool = setting(False, "Leave the vision tower as it is, and train only the rest.")
    on_bad_row: Literal["error", "skip"] = setting("error", "What a row that cannot be read leads to.")
    layout: Literal["auto", "tree", "packed", "padded"] = setting(
        "auto", "How sequences are batched; never changes the step. `auto` takes the fastest that suits the model."
    )
    max_tokens_per_micro_batch: int | None = setting(
        None, "Tokens in one forward pass; never changes the step. Unset: what suits the device and fits.", least=1
    )

    @property
    def _has_user_loss(self) -> bool:
        losses = getattr(self, "loss_type", None)
        return any(map(callable, losses if isinstance(losses, list | tuple) else [losses]))

    @property
    def _columns(self) -> dict[str, str]:
        """The column for each role that `columns` names."""
        given = self.columns or {}
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        pairs = [item.partition("=")[::2] for item in given.split(",")] if isinstance(given, str) else given.items()
        chosen: dict[str, str] = {}
        for name, column in pairs:
            if not isinstance(column, str) or not column.strip():
                raise ValueError(f"{name!r} has no column. Write role=column, as in prompt=Question,completion=Answer")
            if (role := role_named(name)) not in chosen:
                chosen[role] = column.strip()
            elif role == "ignore":
                chosen[role] += f",{column.strip()}"
            else:
                raise ValueError(f"the {role} is named twice")
        return chosen

    @property
    def _names_a_role(self) -> bool:
        """Whether `columns` does more than pick rows, weight them or ignore a column."""
        try:
            return not self._columns.keys() <= set(ABOUT_TRAINING)
        except ValueError:  # reported as a conflict
            return False

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        try:
            if "weight" in self._columns and self.weight_column:
                yield "columns and weight_column both name the rows' weights. Give one of them."
        except ValueError as problem:
            yield f"columns: {problem}."
        try:
            "".encode(self.encoding or "utf-8")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            yield f"encoding={self.encoding!r} is not a known text encoding, such as utf-8, cp1252 or gbk."
        if self.neftune_noise_alpha and self.layout == "tree":
            yield "layout='tree' cannot be used with neftune_noise_alpha, under which no two prefixes are alike."
        if self.chat_template_path and self.as_chat is False:
            yield "chat_template_path has no effect with as_chat=False."
