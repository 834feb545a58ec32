"""The settings that the preference methods have alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from truestep.config.language_model import LanguageModelArguments
from truestep.config.training import TrainingArguments
from truestep.config.values import setting

OF_BATCHES = ("dataloader_num_workers", "remove_unused_columns", "loss_averages_over")
"""Settings that training reads only on padded batches."""
_ONCE_NONE = (
    *("dataloader_num_workers", "remove_unused_columns", "batch_eval_metrics", "eval_do_concat_batches"),
    *("eval_use_gather_object", "prediction_loss_only", "torch_compile", "label_smoothing_factor"),
)


@dataclass(kw_only=True)
class PairArguments(LanguageModelArguments, TrainingArguments):
    learning_rate: float = setting(1e-6, "Peak learning rate.", least=0)
    max_prompt_length: int | None = setting(None, "Keep only this many of a prompt's last tokens.", least=1)
    disable_dropout: bool = setting(True, "Turn the policy's dropout off, as the reference's always is.")

    def validate(self) -> None:
        for name in _ONCE_NONE:  # as earlier releases wrote them in `to_dict`
            if getattr(self, name) is None:
                setattr(self, name, getattr(TrainingArguments, name))
        super().validate()

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if self.label_names:
            yield "label_names has no effect: the labels of an answer are its tokens."
        if not self.dataloader_num_workers:
            options = "dataloader_prefetch_factor", "dataloader_multiprocessing_context"
            yield from self._unused_with("dataloader_num_workers", *options)

    def _conflicts(self) -> Iterator[str]:
        yield from (it for it in super()._conflicts() if "needs dataloader_num_workers" not in it)
        if self.label_smoothing_factor:
            yield "label_smoothing_factor is not supported: set `label_smoothing`, with a loss that reads it."
        if self.predict_with_generate:
            yield "predict_with_generate is not supported: the predictions are logits. See sample_prompts."
