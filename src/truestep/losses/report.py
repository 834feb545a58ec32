"""How a user's loss reports more than one number."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class LossReport:
    """What `compute_loss` or a `compute_loss_func` may return in place of a bare loss.

    Args:
        loss: The micro-batch's loss.
        terms: Added to the loss, and logged by name. Each is a mean over the loss's unit, without its weights, or is
            given as `(value, unit)` with one of the units of `loss_averages_over`.
        metrics: Only logged. Each is a tensor with one value an item, a `(sum, weight)`, or a scalar that is a mean
            over the loss's unit.

    Example:
        from torch.nn.functional import cross_entropy

        def with_accuracy(outputs, labels, num_items_in_batch):
            is_right = outputs.logits.argmax(-1) == labels
            return LossReport(cross_entropy(outputs.logits, labels), metrics={"accuracy": is_right})
    """

    loss: Tensor
    terms: Mapping[str, Tensor | tuple[Tensor, str]] = field(default_factory=dict)
    metrics: Mapping[str, Tensor | float | tuple[Tensor | float, Tensor | float]] = field(default_factory=dict)
