"""The settings of distillation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truestep.config import upstream
from truestep.config.base import changed_names, declared_fields
from truestep.config.language_model import LanguageModelArguments
from truestep.config.training import RunArguments, TrainingArguments
from truestep.config.values import setting
from truestep.errors import refuse_unsupported

NOT_SAMPLED = "the rows' own answers are used, so nothing is sampled"
NO_BATCHES = "distillation makes no collated batches and no predictions"
ONE_TEACHER = "a run has one teacher, so `teacher_id` cannot choose among several"

_UPSTREAM = {
    **upstream.without_effect(
        NOT_SAMPLED,
        *("min_p", "generation_kwargs", "cache_implementation", "max_tool_calling_iterations"),
        "num_completions_to_print",
        top_p=1.0,
        top_k=0,
        repetition_penalty=1.0,
        ds3_gather_for_generation=True,
        log_completions=False,
        log_unique_prompts=False,
    ),
    **upstream.without_effect(f"{NOT_SAMPLED}; `max_length` bounds a whole row", max_completion_length=512),
    **upstream.without_effect("`layout` decides how sequences are batched", pad_to_multiple_of="auto"),
    **upstream.only(NOT_SAMPLED, use_vllm=False),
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
    **upstream.only("give the rows a column of that name", chat_template_kwargs={}),
}
# Settings for collated batches and their predictions. Ignoring these would train or report something else.
_REFUSED = (
    *("loss_averages_over", "label_smoothing_factor", "torch_compile", "torch_compile_backend", "torch_compile_mode"),
    "predict_with_generate",
)


@dataclass(kw_only=True)
class DistillationConfig(LanguageModelArguments, TrainingArguments):
    """Settings of `DistillationTrainer`, under TRL's names. Each is a field with its help; see docs/settings.md.

    Example:
        DistillationConfig("runs/distilled", beta=0, temperature=2, learning_rate=1e-4)
    """

    _upstream_settings = LanguageModelArguments._upstream_settings | _UPSTREAM

    learning_rate: float = setting(1e-6, "Peak learning rate.", least=0)
    beta: float = setting(
        1.0, "The divergence: 0 is KL(teacher‖student), 1 is KL(student‖teacher), and between them it is JSD.", least=0
    )
    temperature: float = setting(1.0, "Divides the logits of both models.", above=0)
    teacher_model_name_or_path: str | None = setting(None, "The teacher, unless the trainer is given a teacher_model.")
    teacher_model_revision: str | None = setting(None, "The teacher's branch, tag or commit on the Hub.")
    teacher_model_init_kwargs: dict[str, Any] | None = setting(
        None, "Passed to `from_pretrained`, for a teacher given by name."
    )
    disable_dropout: bool = setting(False, "Turn the student's dropout off, as the teacher's always is.")
    shuffle_dataset: bool | None = setting(True, "False stands for train_sampling_strategy='sequential'.")
    remove_unused_columns: bool = setting(False, "Has no effect: there is no collator.")
    dataset_text_field: str = setting("text", "The field that holds plain text.")
    eos_token: str | None = setting(None, "The token that ends a text, in place of the tokenizer's.")
    completion_only_loss: bool | None = setting(None, "Train only the completion. Unset: yes, where rows have one.")
    assistant_only_loss: bool | None = setting(None, "Train only the assistant's turns. Unset: yes, for `messages`.")

    def validate(self) -> None:
        if isinstance(name := self.teacher_model_name_or_path, dict) or str(name).lstrip().startswith("{"):
            refuse_unsupported(ONE_TEACHER, **{"A mapping as teacher_model_name_or_path": name})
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

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from (f"{name} is not supported: {NO_BATCHES}." for name in self._of_batches if name in _REFUSED)
        if self.beta > 1:
            yield f"beta must be at most 1, not {self.beta}."
        if self.dataset_text_field != "text" and self._names_a_role:
            yield "Give either dataset_text_field or columns, not both."
