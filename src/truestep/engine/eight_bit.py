"""bitsandbytes' AdamW, paged or with its state in 8 bits."""

from collections.abc import Collection
from typing import Any

from bitsandbytes.optim import AdamW
from torch import Tensor


class AdamW32bit(AdamW):
    """Checkpoints tell optimizers apart by the name of their class."""


class AdamW8bit(AdamW):
    """The state of embeddings stays in 32 bits, as rare tokens make its range too wide for 8."""

    def __init__(self, groups: Any, embeddings: Collection[Tensor], **options: Any) -> None:
        super().__init__(groups, optim_bits=8, **options)
        self._embeddings = embeddings

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        is_embedding = group["params"][pindex] in self._embeddings
        return super().get_config(gindex, pindex, group) | ({"optim_bits": 32} if is_embedding else {})
