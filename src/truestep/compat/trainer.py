"""What scripts call on a transformers trainer, besides training, evaluating and saving."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import TrainerCallback, TrainerControl

from truestep.compat.accelerator import Accelerator
from truestep.compat.attributes import Attributes
from truestep.compat.evaluating import EvaluationMethods
from truestep.compat.flow import FlowMethods
from truestep.compat.stepping import StepMethods
from truestep.config.training import RunArguments
from truestep.engine.callbacks import Callback
from truestep.errors import TruestepError
from truestep.publishing.card import CARD, Names
from truestep.publishing.publisher import Publisher
from truestep.tracking.console import printable
from truestep.tracking.run_files import as_json, plain

log = logging.getLogger(__name__)


class AsInTransformers(Attributes, EvaluationMethods, StepMethods, FlowMethods):
    if TYPE_CHECKING:
        args: RunArguments
        close: Callable[..., None]
        _publisher: Publisher
        _save_to: Callable[[Path], None]
        _upload: Callable[..., Any]

    @cached_property
    def accelerator(self) -> Accelerator:
        return Accelerator(self.args, self._context, in_shards=self.is_fsdp_enabled)

    @property
    def tokenizer(self) -> Any:
        """The older name of `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer

    @property
    def hub_model_id(self) -> str | None:
        """The repository's full name, once it has been opened."""
        return self._publisher.repository_name

    @hub_model_id.setter
    def hub_model_id(self, name: str | None) -> None:
        self._publisher.repository_name = self.args.hub_model_id = name

    @property
    def control(self) -> TrainerControl:
        return self._callbacks.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self._callbacks.control = control

    @property
    def model_wrapped(self) -> nn.Module:
        """truestep never wraps a model."""
        return self.model

    @model_wrapped.setter
    def model_wrapped(self, model: nn.Module) -> None:
        self.model = model

    def get_num_trainable_parameters(self) -> int:
        """Count the model's parameters that require a gradient."""
        return sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)

    @cached_property
    def is_fsdp_enabled(self) -> bool:
        return self.args._is_sharded

    def is_world_process_zero(self) -> bool:
        """Tell whether this is rank 0, the first process of all hosts."""
        return self._processes.is_main

    def is_local_process_zero(self) -> bool:
        """Tell whether this is the first process on its host."""
        return self._processes.local_rank == 0

    def add_callback(self, callback: Callback) -> None:
        """Add `callback`, which is a `TrainerCallback` or its class.

        Example:
            from transformers import EarlyStoppingCallback

            trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=3))
        """
        self._callbacks.add(callback)

    def pop_callback(self, callback: Callback) -> TrainerCallback | None:
        """Remove and return `callback`, or the first of that class. Return None if there is none."""
        return self._callbacks.pop(callback)

    def remove_callback(self, callback: Callback) -> None:
        """Remove `callback`, or the first of that class."""
        self._callbacks.pop(callback)

    def metrics_format(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Return `metrics` as `log_metrics` prints them."""
        return {str(name): f"{it:.6g}" if isinstance(it, float) else it for name, it in plain(metrics).items()}

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print `metrics` to standard output on rank 0, under the heading `split`."""
        if self._processes.is_main:
            rows = self.metrics_format(metrics)
            width = max(map(len, rows), default=0)
            print(printable("\n".join([f"{split} metrics", *(f"  {n:<{width}}  {rows[n]}" for n in sorted(rows))])))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `metrics` to `{split}_results.json` in `output_dir`, and with `combined` to `all_results.json` too."""
        self._write_json(f"{split}_results.json", metrics)
        if combined:
            earlier = {}
            with suppress(OSError, ValueError, TypeError):
                earlier = dict(json.loads((self.args._folder / "all_results.json").read_bytes()))
            self._write_json("all_results.json", earlier | dict(metrics))

    def save_state(self) -> None:
        """Write `trainer_state.json` in `output_dir`."""
        state = self._callbacks.state
        self._write_json("trainer_state.json", {field.name: getattr(state, field.name) for field in fields(state)})

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Names = None, tags: Names = None, **details: Any
    ) -> None:
        """Write `README.md` in `output_dir`, with the settings and the results so far. Later cards keep the details.

        A `README.md` that truestep did not write is never replaced.

        Args:
            model_name, dataset_name, tags: The card's title, the names of its datasets, and tags for the Hub.
            details: `finetuned_from`, `dataset`, `dataset_tags`, `dataset_args`, `tasks`, `language` or `license`.
        """
        self._publisher.note(details | {"model_name": model_name, "dataset_name": dataset_name, "tags": tags})
        if not self._publisher.write_card(self.args._folder):
            log.warning(f"{self.args._folder / CARD} is not a card that truestep wrote, so it is left as it is.")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **details: Any,
    ) -> Any:
        """Save the model in `output_dir`, and upload it with its tokenizer and card, but nothing else from there.

        Args:
            commit_message: The commit's title.
            blocking: Wait for the upload. Rank 0 gets the commit, or without this a future of it.
            token, revision, private: In place of `hub_token`, `hub_revision` and `hub_private_repo`.
            details: As for `create_model_card`.

        Example:
            trainer.args.hub_model_id = "support-bot"
            trainer.push_to_hub("Train on March's tickets", private=True)
        """
        self._save_to(self.args._folder)
        self.create_model_card(**details)
        where = {"token": token, "revision": revision, "private": private}
        return self._upload(self.args._folder, commit_message or "End of training", blocking=blocking, **where)

    def end(self) -> None:
        """Call `close`, by transformers' name for it."""
        self.close()

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        if self._processes.is_main:
            try:
                self.args._folder.mkdir(parents=True, exist_ok=True)
                (self.args._folder / name).write_text(json.dumps(as_json(content), indent=2) + "\n", encoding="utf-8")
            except OSError as error:
                raise TruestepError(f"{self.args._folder / name} cannot be written: {error.strerror}.") from None
