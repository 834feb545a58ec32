"""What a weighted mean may divide by: the class weights of a batch's labels, or the sum of one of its inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from truestep.data.examples import IGNORED_LABEL

CLASS_WEIGHTS, SHIFTED_CLASS_WEIGHTS = "class_weights", "shifted_class_weights"


@dataclass(frozen=True, eq=False)
class Weights:
    """Totals a batch's weights before its pass, so that the engine can divide by the step's total as by any count."""

    of_classes: Tensor | None = None
    columns: Sequence[str] = ()

    def totals(self, inputs: Mapping[str, Any], labels: Any, rows: int) -> dict[str, float]:
        # An eval set may lack a column, and then each row weighs 1.
        totals = {name: _sum(it) if isinstance(it := inputs.get(name), Tensor) else rows for name in self.columns}
        if self.of_classes is not None and isinstance(labels, Tensor):
            totals[CLASS_WEIGHTS] = _weight_of(labels, self.of_classes)
            if labels.ndim == 2:
                totals[SHIFTED_CLASS_WEIGHTS] = _weight_of(labels[:, 1:], self.of_classes)
        return totals


def weight_columns(inputs: Mapping[str, Any], label_names: Collection[str]) -> list[str]:
    """Name the inputs that may be weights: masks, those that say so, and any with one float a row."""
    return [
        name
        for name, it in inputs.items()
        if isinstance(it, Tensor) and it.ndim and name not in label_names and bool((it >= 0).all())
        if "weight" in name or "mask" in name or (it.is_floating_point() and it.numel() == len(it))
    ]


class ClassWeightWatcher(TorchFunctionMode):
    """Notes the weights of the first mean cross-entropy that has any. An ignored class weighs 0."""

    found: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}  # both functions pass on everything but the scores and the targets by name
        is_a_mean = function in (functional.cross_entropy, functional.nll_loss) and options.get("reduction") == "mean"
        if is_a_mean and self.found is None and not args[1].is_floating_point():
            given, ignored, classes = options["weight"], options["ignore_index"], args[0].shape[args[0].ndim > 1]
            if given is not None or ignored != IGNORED_LABEL:
                weights = torch.ones(classes) if given is None else given.detach().cpu()
                self.found = weights.double() * (torch.arange(classes) != ignored)
        return function(*args, **options)


def _weight_of(labels: Tensor, weights: Tensor) -> float:
    classes = labels.cpu().long()
    return _sum(weights[classes[(classes >= 0) & (classes < len(weights))]])


def _sum(weights: Tensor) -> float:
    return weights.cpu().sum(dtype=torch.float64).item()
