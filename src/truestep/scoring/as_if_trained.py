"""Lets a probe see what an adapter will do once it is trained, though it starts as a no-op."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from truestep.parallel.placing import between_steps
from truestep.parallel.tensors import local


class AsIfTrained:
    """Adds noise, for a while, to each trained weight that is one number throughout."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        with between_steps(model):
            weights = [it for it in model.parameters() if it.requires_grad and local(it).numel()]
            self._constant = [(it, least) for it in weights if (least := local(it).min()) == local(it).max()]

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with between_steps(self._model):
                draws = torch.Generator(next(self._model.parameters()).device).manual_seed(0)
                for weight, _ in self._constant:
                    noise = torch.empty_like(local(weight)).normal_(generator=draws)
                    local(weight).data.add_(noise, alpha=0.2 / math.sqrt(math.prod(weight.shape[1:])))
            yield
        finally:
            with between_steps(self._model):
                for weight, value in self._constant:
                    local(weight).data.fill_(value)
