"""The commands that take a trained model, and none of a training job's flags."""

from typing import NamedTuple, Protocol

from truestep.cli.chat import Chat
from truestep.cli.eval import Eval
from truestep.cli.export import Export
from truestep.cli.merge import Merge


class Command(Protocol):
    def run(self) -> int:
        """Do the work, and return the exit status."""


class Tool(NamedTuple):
    flags: type[Command]
    """A dataclass, with a flag for each field."""
    summary: str
    required: tuple[str, ...]


TOOLS = {
    "eval": Tool(Eval, "Score a model on a file, row by row, beside a baseline.", ("model", "data")),
    "chat": Tool(Chat, "Talk to a trained model, an adapter or a checkpoint.", ("model",)),
    "merge": Tool(Merge, "Write an adapter and its base model as one plain model.", ("model", "output_dir")),
    "export": Tool(Export, "Write a model in the form that Ollama serves.", ("model", "to", "output_dir")),
}
