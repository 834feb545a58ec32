"""`truestep export`: a trained model in the form that a server takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truestep.cli.chat import Prompted
from truestep.config.values import setting


@dataclass
class Export(Prompted):
    to: Literal["ollama"] = setting("", "The server to write the model for. Required.")  # type: ignore[arg-type]
    output_dir: str = setting("", "Folder for the model and its Modelfile. Required.")
    overwrite_output_dir: bool = setting(False, "Allow replacing an earlier export in `output_dir`.")

    def run(self) -> int:
        from truestep.checkpoint.saving import Saver
        from truestep.serving.ollama.export import export
        from truestep.serving.prompter import Prompter
        from truestep.serving.trained import open_trained
        from truestep.tracking.console import show_messages
        from truestep.tracking.progress import Display

        show_messages()
        trained = open_trained(self.model, "auto", self.trust_remote_code)
        prompter = Prompter(trained.tokenizer, trained.record, self.system, self.as_chat)
        saver = Saver(Path(self.output_dir).expanduser(), may_overwrite=self.overwrite_output_dir)
        with Display().tidy():
            export(trained, prompter, saver, self.trust_remote_code)
        return 0
