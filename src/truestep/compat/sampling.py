"""The attributes that TRL gives each of its trainers that sample."""

from typing import Any

from truestep.compat.dpo import of_settings
from truestep.compat.trl_trainer import AsInTrl


class SamplingAttributes(AsInTrl):
    temperature, top_p, top_k, min_p = of_settings(), of_settings(), of_settings(), of_settings()
    repetition_penalty, max_completion_length = of_settings(), of_settings()
    log_completions, log_unique_prompts, num_completions_to_print = of_settings(), of_settings(), of_settings()

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """What the chat template is given with each prompt."""
        return self.args.chat_template_kwargs or {}
