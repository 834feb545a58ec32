"""The settings of the methods that sample from the model that they train."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truestep.config import generation, upstream
from truestep.config.base import changed_names, declared_fields
from truestep.config.language_model import LanguageModelArguments
from truestep.config.training import RunArguments, TrainingArguments
from truestep.config.values import setting

NO_BATCHES = "this method makes no collated batches and no predictions"

_UPSTREAM = {
    **upstream.without_effect(
        "the sampler keeps its own cache, and gathers sharded weights itself",
        "cache_implementation",
        ds3_gather_for_generation=True,
    ),
    **upstream.without_effect("no tools are called", "max_tool_calling_iterations"),
    **upstream.without_effect("`layout` decides how sequences are batched", pad_to_multiple_of="auto"),
    **upstream.without_effect(
        "vLLM is not used",
        *("vllm_structured_outputs_regex", "vllm_server_base_url", "vllm_max_model_length"),
        vllm_mode="colocate",
        vllm_model_impl="vllm",
        vllm_enable_sleep_mode=False,
        vllm_server_host="0.0.0.0",
        vllm_server_port=8000,
        vllm_server_timeout=240.0,
        vllm_group_port=51216,
        vllm_gpu_memory_utilization=0.3,
        vllm_tensor_parallel_size=1,
    ),
}
# Settings for collated batches and their predictions. Ignoring these would train or report something else.
_REFUSED = (
    *("loss_averages_over", "label_smoothing_factor", "torch_compile", "torch_compile_backend", "torch_compile_mode"),
    "predict_with_generate",
)


@dataclass(kw_only=True)
class SamplingArguments(LanguageModelArguments, TrainingArguments):
    _upstream_settings = LanguageModelArguments._upstream_settings | _UPSTREAM

    learning_rate: float = setting(1e-6, "Peak learning rate.", least=0)
    max_completion_length: int | None = setting(
        512, "The most tokens in a sampled completion. None: as many as the model has positions for.", least=1
    )
    temperature: float = setting(1.0, "Divides the logits, in sampling and in the loss.", above=0)
    top_p: float | None = setting(1.0, "Sample among the likeliest tokens whose probabilities add up to this.", above=0)
    top_k: int | None = setting(0, "Sample among this many of the likeliest tokens. 0 or -1: among all.", least=-1)
    min_p: float | None = setting(None, "Sample no token less likely than this times the likeliest.", least=0)
    repetition_penalty: float | None = setting(
        1.0, "Above 1, makes the tokens that a sequence has less likely.", above=0
    )
    generation_kwargs: dict[str, Any] | None = setting(None, "Further options of sampling, as `generate` names them.")
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Passed to the chat template with each prompt.")
    log_completions: bool = setting(
        False, "At each log, print the latest completions, store them and send them to W&B."
    )
    num_completions_to_print: int | None = setting(None, "How many of those are printed. Unset: all.", least=0)
    log_unique_prompts: bool = setting(False, "Send W&B only one completion of each prompt.")
    shuffle_dataset: bool | None = setting(True, "False stands for train_sampling_strategy='sequential'.")
    disable_dropout: bool = setting(False, "Turn dropout off in training, as it always is in sampling.")
    remove_unused_columns: bool = setting(False, "Has no effect: there is no collator.")

    def validate(self) -> None:
        super().validate()
        if not self.shuffle_dataset:
            self.train_sampling_strategy = "sequential"

    @property
    def _of_batches(self) -> list[str]:
        """The given settings that only `Trainer` and its collated batches read."""
        own = declared_fields(TrainingArguments).keys() - declared_fields(RunArguments).keys()
        return [name for name in changed_names(self) if name in own - {"generation_config"}]

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        yield from (f"{name} has no effect: {NO_BATCHES}." for name in self._of_batches)
        yield from generation.without_effect(self.generation_kwargs or {})
        if not self.log_completions:
            yield from self._unused_with("log_completions", "num_completions_to_print", "log_unique_prompts")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from (f"{name} is not supported: {NO_BATCHES}." for name in self._of_batches if name in _REFUSED)
        yield from generation.problems_of(self.generation_kwargs or {})
        for name in ("top_p", "min_p"):
            if (getattr(self, name) or 0) > 1:
                yield f"{name} must be at most 1, not {getattr(self, name)}."
