"""What `compute_loss` does unless it is overridden."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truestep.data.examples import IGNORED_LABEL
from truestep.errors import InputError
from truestep.models.modes import on_trial
from truestep.models.parts import Signature


@dataclass(frozen=True)
class DefaultLoss:
    signature: Signature
    loss_function: Callable[..., Any] | None
    label_smoothing: float
    shifts_labels: bool = True

    def __call__(self, model: Any, inputs: Mapping[str, Any], num_items_in_batch: Any) -> tuple[Any, Any]:
        """The loss and the model's output."""
        inputs = dict(inputs)
        labels = inputs.get("labels")
        is_own = self.loss_function is None and not self.label_smoothing
        # An encoder-decoder makes its decoder's input out of the labels.
        if not is_own and not (self.signature.is_encoder_decoder and "decoder_input_ids" not in inputs):
            inputs.pop("labels", None)
        if self.signature.takes_item_count and num_items_in_batch is not None:
            inputs["num_items_in_batch"] = num_items_in_batch
        outputs = model(**inputs)

        if self.loss_function is not None:
            return self.loss_function(outputs, labels, num_items_in_batch=num_items_in_batch), outputs
        if self.label_smoothing:
            return self._smoothed(
                outputs.get("logits") if isinstance(outputs, Mapping) else _first(outputs), labels
            ), outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else _first(outputs)
        if loss is None:
            raise InputError(
                f"The model gave no loss for a batch of {', '.join(inputs)}. It needs labels under a name that its "
                "`forward` takes; or pass a compute_loss_func."
            )
        return loss, outputs

    def _smoothed(self, logits: Any, labels: Any) -> Tensor:
        if (
            logits is None
            or not isinstance(labels, Tensor)
            or labels.is_floating_point()
            or logits.shape[:-1] != labels.shape
        ):
            raise InputError("label_smoothing_factor needs `labels` that hold one class for each row of the logits.")
        if self.signature.is_decoder_only and self.shifts_labels:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return functional.cross_entropy(
            logits.flatten(0, -2).float(),
            labels.flatten(),
            ignore_index=IGNORED_LABEL,
            label_smoothing=self.label_smoothing,
        )


def shifts_labels(model: Any, device: torch.device) -> bool:
    """Most decoders do, and so have no use for the first position's label. BART's and its like take them shifted."""
    ids = torch.tensor([[1, 2, 3]], device=device)
    with torch.no_grad(), on_trial(model):
        try:
            first, second = (
                model(input_ids=ids, labels=ids.new_tensor([[it, 2, 3]]))["loss"] for it in (IGNORED_LABEL, 0)
            )
        except Exception:  # a model that needs other inputs, or has no loss of its own
            return True
    return bool(torch.isclose(first, second, rtol=1e-6, atol=0))


def _first(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple | list) else outputs
