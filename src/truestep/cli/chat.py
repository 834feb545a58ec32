"""`truestep chat`: a conversation with a trained model."""

from dataclasses import dataclass
from typing import Literal

from truestep.config.values import setting
from truestep.errors import explaining


@dataclass
class Prompted:
    """The flags of a command that prompts a model as it was trained."""

    model: str = setting("", "Hub name, or folder of a run, a checkpoint, a model or an adapter. Required.")
    system: str | None = setting(None, "System prompt. Unset: the one that all training rows had, if any.")
    as_chat: bool | None = setting(None, "Whether to prompt in the chat template. Unset: as in training.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")


@dataclass
class Chat(Prompted):
    temperature: float | None = setting(None, "0 is greedy. Unset: as the model's generation config says.", least=0)
    max_new_tokens: int = setting(1024, "The most tokens in an answer.", least=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "To run in. auto: as it is stored.")
    use_cpu: bool = setting(False, "Run on the CPU even if there is a GPU.")

    def run(self) -> int:
        from truestep.distributed.launch import choose_device
        from truestep.models.generation import stop_where_trained
        from truestep.serving.conversation import Conversation
        from truestep.serving.prompter import Prompter
        from truestep.serving.terminal import converse
        from truestep.serving.trained import open_trained
        from truestep.tracking.console import show_messages
        from truestep.tracking.progress import Display

        show_messages()
        source, tokenizer, record = open_trained(self.model, self.dtype, self.trust_remote_code)
        prompter = Prompter(tokenizer, record, self.system, self.as_chat)
        with Display().tidy():
            model, device = source.load().eval(), choose_device(use_cpu=self.use_cpu)
        with explaining(f"The model cannot be moved to {device}. Pass a smaller --dtype, or --use_cpu"):
            model.to(device)
        stop_where_trained(model, tokenizer)
        converse(Conversation(model, prompter, self.temperature, self.max_new_tokens))
        return 0
