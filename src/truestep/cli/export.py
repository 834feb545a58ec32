"""`truestep export`."""

from dataclasses import dataclass

from truestep.config.values import setting


@dataclass
class Export:
    model: str = setting("", "Hub name or folder of the model. Required.")

    def run(self) -> int:
        raise NotImplementedError
