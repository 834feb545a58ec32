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

    columns: Sequence[str] = ()
    of_classes: Tensor | None = None
    ignored: int = IGNORED_LABEL
    """A label that weighs 0, as the negative ones do."""

    def totals(self, inputs: Mapping[str, Any], labels: Any, rows: int) -> dict[str, float]:
        # An eval set may lack a column, and then each row weighs 1.
        totals = {name: _sum(it) if isinstance(it := inputs.get(name), Tensor) else rows for name in self.columns}
        if (self.of_classes is not None or self.ignored != IGNORED_LABEL) and isinstance(labels, Tensor):
            totals[CLASS_WEIGHTS] = self._weight_of(labels)
            if labels.ndim == 2:
                totals[SHIFTED_CLASS_WEIGHTS] = self._weight_of(labels[:, 1:])
        return totals

    def _weight_of(self, labels: Tensor) -> float:
        classes, weights = labels.cpu().long(), torch.ones(0) if self.of_classes is None else self.of_classes
        classes = classes[(classes >= 0) & (classes != self.ignored)]
        listed = classes[classes < len(weights)]
        return _sum(weights[listed]) + len(classes) - len(listed)


def weight_columns(inputs: Mapping[str, Any], label_names: Collection[str]) -> list[str]:
    """Name the inputs that may be weights: masks, those that say so, and any with one float a row."""
    return [
        name
        for name, it in inputs.items()
        if isinstance(it, Tensor) and it.ndim and it.layout == torch.strided and name not in label_names
        if "weight" in name or "mask" in name or (it.is_floating_point() and it.numel() == len(it))
        if (it >= 0).all()
    ]


class ClassWeightWatcher(TorchFunctionMode):
    """Notes the class weights and the ignore index of the first mean cross-entropy that has either of its own."""

    found: Weights | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}  # both functions pass on everything but the scores and the targets by name
        is_a_mean = function in (functional.cross_entropy, functional.nll_loss) and options.get("reduction") == "mean"
        if is_a_mean and self.found is None and not args[1].is_floating_point():
            given, ignored = options["weight"], options["ignore_index"]
            if given is not None or ignored != IGNORED_LABEL:
                self.found = Weights((), None if given is None else given.detach().to("cpu", copy=True), ignored)
        return function(*args, **options)


def _sum(weights: Tensor) -> float:
    return weights.cpu().sum(dtype=torch.float64).item()
