"""bitsandbytes' AdamW, paged or with its state in 8 bits."""

from collections.abc import Collection
from typing import Any

from bitsandbytes.optim import AdamW
from torch import Tensor


class AdamW32bit(AdamW):
    """AdamW under a name of its own, since checkpoints tell optimizers apart by their class."""


class AdamW8bit(AdamW):
    """AdamW in 8 bits. The state of embeddings stays in 32, as rare tokens make its range too wide for 8."""

    def __init__(self, groups: list[dict[str, Any]], embeddings: Collection[Tensor], **options: Any) -> None:
        super().__init__(groups, optim_bits=8, **options)
        self._embeddings = embeddings

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        is_embedding = group["params"][pindex] in self._embeddings
        return super().get_config(gindex, pindex, group) | ({"optim_bits": 32} if is_embedding else {})
