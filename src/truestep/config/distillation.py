"""The settings of distillation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truestep.config import generation, upstream
from truestep.config.base import changed_names
from truestep.config.sampling import SamplingArguments
from truestep.config.values import setting
from truestep.errors import refuse_unsupported

ONE_TEACHER = "a run has one teacher, so `teacher_id` cannot choose among several"
OF_SAMPLING = (
    *("max_completion_length", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
    "log_completions",
)
OF_GIVEN_TEXT = ("truncation_mode", "completion_only_loss", "assistant_only_loss")

_UPSTREAM = upstream.only("the student is sampled by truestep's own sampler", use_vllm=False)


@dataclass(kw_only=True)
class DistillationConfig(SamplingArguments):
    """Settings of `DistillationTrainer`, under TRL's names. Each is a field with its help; see docs/settings.md.

    Example:
        DistillationConfig("runs/distilled", beta=0, temperature=2, learning_rate=1e-4)
    """

    _upstream_settings = SamplingArguments._upstream_settings | _UPSTREAM

    on_policy: bool | None = setting(
        None, "Train on answers that the student samples, and not on the rows' own. Unset: where rows have none."
    )
    max_length: int | None = setting(
        1024,
        "Cut sequences, or split plain text, at this many tokens. The default does not apply to sampled ones.",
        least=2,
    )
    beta: float = setting(
        1.0, "The divergence: 0 is KL(teacher‖student), 1 is KL(student‖teacher), and between them it is JSD.", least=0
    )
    temperature: float = setting(1.0, "Divides the logits of both models, and in sampling the student's.", above=0)
    teacher_model_name_or_path: str | None = setting(None, "The teacher, unless the trainer is given a teacher_model.")
    teacher_model_revision: str | None = setting(None, "The teacher's branch, tag or commit on the Hub.")
    teacher_model_init_kwargs: dict[str, Any] | None = setting(
        None, "Passed to `from_pretrained`, for a teacher given by name."
    )
    dataset_text_field: str = setting("text", "The field that holds plain text.")
    eos_token: str | None = setting(None, "The token that ends a text, in place of the tokenizer's.")
    completion_only_loss: bool | None = setting(None, "Train only the completion. Unset: yes, where rows have one.")
    assistant_only_loss: bool | None = setting(None, "Train only the assistant's turns. Unset: yes, for `messages`.")

    def validate(self) -> None:
        if isinstance(name := self.teacher_model_name_or_path, dict) or str(name).lstrip().startswith("{"):
            refuse_unsupported(ONE_TEACHER, **{"A mapping as teacher_model_name_or_path": name})
        super().validate()

    @property
    def _sampled_length(self) -> int | None:
        """The most tokens in a prompt with its sampled completion. The default is meant for given text."""
        return self.max_length if "max_length" in changed_names(self) else None

    def _conflicts(self) -> Iterator[str]:
        # Whether anything is sampled may depend on the rows, and the task checks these options if it is.
        deferred = () if self.on_policy else list(generation.problems_of(self.generation_kwargs or {}))
        yield from (it for it in super()._conflicts() if it not in deferred)
        if self.beta > 1:
            yield f"beta must be at most 1, not {self.beta}."
        if self.dataset_text_field != "text" and self._names_a_role:
            yield "Give either dataset_text_field or columns, not both."
