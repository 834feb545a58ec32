"""A loss that truestep did not write: a model's own, a `compute_loss_func`, or an overridden `compute_loss`.

Such a loss never sees the split. It is given its micro-batch's own `num_items_in_batch`, so it returns the mean (or
sum) of that micro-batch whether or not it uses the number. Times the count, that is the sum that the engine wants.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from truestep.data.examples import IGNORED_LABEL
from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.losses.report import LossReport
from truestep.models.devices import sent_to
from truestep.models.modes import as_if_alone, configs_of, on_trial, without_cache
from truestep.models.parts import Signature
from truestep.models.precision import Precision
from truestep.nested import map_tensors
from truestep.objective import MicroBatch, Sums, Term, summed
from truestep.scoring.fusing import FusedLayers, using_fused_layers
from truestep.tasks.collated.collation import Collation
from truestep.tasks.router_loss import RouterLoss

Describe = Callable[[Mapping[str, Any], Any], dict[str, tuple[Tensor, float]]]
"""Computes metrics from a batch and the model's output."""
_LOGGED_ALREADY = ("loss", "grad_norm", "learning_rate", "num_tokens", "epoch", "step")


class Inputs(dict[str, Any]):
    """A batch as a user's code gets it: a dict that also reads as the tokenizer's `BatchEncoding` does."""

    def to(self, device: torch.device | str, **options: Any) -> "Inputs":
        return map_tensors(lambda it: it.to(device, **options), self)

    def __getattr__(self, name: str) -> Any:
        if name == "data" or name in self:
            return self.get(name, self)
        raise AttributeError(f"The batch has no {name!r}.")


@dataclass(frozen=True)
class ModelLoss:
    model: nn.Module
    splitter: Collation
    compute_loss: Callable[..., Any]
    """With the signature of `Trainer.compute_loss`."""
    precision: Precision
    unit: str
    """What the loss averages over: a key of a micro-batch's counts, or `nothing`."""
    items: str
    """The count that `num_items_in_batch` is."""
    weights: str | None = None
    """The key of those counts that the main loss is divided by, if it is a weighted mean."""
    needs_labels: bool = False
    """Whether a batch without labels has no loss, as opposed to one that needs none."""
    router_loss: RouterLoss | None = None
    describe: Describe | None = None
    predict: Callable[[Mapping[str, Any], Any, Tensor | None, int], Any] | None = None
    """What to keep of a batch, given the model's output, the loss and the number of rows."""
    generates: bool = False
    """Whether `predict` generates, and so has no use for the model's output."""
    fused: FusedLayers = field(default_factory=FusedLayers)
    """They add gradients in place, so they suit only a loss that is known not to call `torch.autograd.grad`."""
    is_users_own: bool = False
    """Such a loss may change a weight between two passes, which autocast's cache of casts would hide."""

    def prepare(self, batches: list[MicroBatch], processes: Processes) -> list[MicroBatch]:
        return batches

    @contextmanager
    def forward(self, batch: MicroBatch) -> Iterator[Sums]:
        with using_fused_layers(self.fused):  # also in the backward pass, where checkpointed layers run again
            yield self._sums(batch)

    def _sums(self, batch: MicroBatch) -> Sums:
        inputs = map_tensors(partial(sent_to, self.precision.device), batch.inputs)
        sums = Sums({}, {})
        with self.precision.autocast(caches=not self.is_users_own):
            with without_cache(self._configs), as_if_alone(), self.watching(sums) as model_outputs:
                report, outputs = self._run(inputs, batch)
            if report is not None:
                self._add_report(sums, report, batch)
            if self.describe and model_outputs:
                sums.metrics.update(self.describe(inputs, model_outputs[0]))
            loss = report.loss if report else None
            predictions = self.predict and self.predict(inputs, outputs, loss, batch.size)
        return Sums(sums.losses, sums.metrics, predictions)

    @cached_property
    def _configs(self) -> list[PreTrainedConfig]:
        return configs_of(self.model)

    def _run(self, inputs: dict[str, Any], batch: MicroBatch) -> tuple[LossReport | None, Any]:
        if self.needs_labels and self.splitter.labels_of(inputs) is None:
            return None, None if self.generates else self.model(**inputs)
        count = batch.counts.get(self.items, batch.counts.get("label_tokens"))
        result = self.compute_loss(
            self.model,
            Inputs(inputs),  # a copy, since it is usual to pop the labels
            return_outputs=self.predict is not None,
            num_items_in_batch=None if count is None else sent_to(self.precision.device, count),
        )
        if self.predict is not None and not isinstance(result, tuple):
            raise InputError("compute_loss must return (loss, outputs) when it is called with return_outputs=True.")
        loss, outputs = result if isinstance(result, tuple) else (result, None)
        return loss if isinstance(loss, LossReport) else LossReport(loss), outputs

    @contextmanager
    def watching(self, sums: Sums) -> Iterator[list[Any]]:
        """Collect each output of the model, and swap its router loss, before the user's code sees it."""
        outputs: list[Any] = []
        if not (self.router_loss or self.describe):
            yield outputs
            return

        def see(_: nn.Module, positional: Any, inputs: dict[str, Any], output: Any) -> None:
            outputs.append(output)
            if self.router_loss:
                named = dict(zip(Signature(self.model).arguments, positional, strict=False))
                self.router_loss.replace_own_term(sums, named | inputs, output)

        def ask_for_routing(_: nn.Module, positional: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return positional, inputs | ({"output_router_logits": True} if self.router_loss else {})

        with (
            self.model.register_forward_pre_hook(ask_for_routing, with_kwargs=True),
            self.model.register_forward_hook(see, with_kwargs=True),
        ):
            yield outputs

    def _add_report(self, sums: Sums, report: LossReport, batch: MicroBatch) -> None:
        if taken := [name for name in (*report.terms, *report.metrics) if name in _LOGGED_ALREADY]:
            raise InputError(f"A LossReport cannot name a term or a metric {taken[0]!r}: the trainer logs that.")
        for name, term in {"loss": report.loss, **report.terms}.items():
            usual = self.weights if self.weights and name == "loss" else self.unit
            value, unit = term if isinstance(term, tuple) else (term, usual)
            if not isinstance(value, Tensor) or value.numel() != 1:
                shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
                raise InputError(f"The {name} must be a tensor with one value, not {shown}.")
            # A mean over nothing is NaN, and so is its gradient even at weight 0, so it is left out altogether.
            if count := _count(batch, unit):
                total = value.float().reshape(()) * count
                sums.losses[name] = Term(total, None if unit == "nothing" else unit)
                if name != "loss":
                    sums.metrics[name] = total, batch.counts["examples"] if unit == "nothing" else count
        for name, metric in report.metrics.items():
            if isinstance(metric, tuple):
                sums.metrics[name] = torch.as_tensor(metric[0]), float(metric[1])
            elif (values := torch.as_tensor(metric)).ndim:
                sums.metrics[name] = summed(values)
            elif count := _count(batch, "examples" if self.unit == "nothing" else self.unit):
                sums.metrics[name] = values * count, count


def _count(batch: MicroBatch, unit: str) -> float:
    if unit != "nothing" and unit not in batch.counts:
        raise InputError(
            f"A loss is said to average over {unit!r}, but this batch has only {', '.join(batch.counts)} and nothing. "
            "Check loss_averages_over and label_names."
        )
    return batch.counts.get(unit, 1)


@dataclass(frozen=True)
class DefaultLoss:
    signature: Signature
    loss_function: Callable[..., Any] | None
    label_smoothing: float
    shifts_labels: bool = True

    def __call__(self, model: nn.Module, inputs: Mapping[str, Any], num_items_in_batch: object) -> tuple[Any, Any]:
        """Run the model, and return the loss and the model's output."""
        inputs = dict(inputs)
        labels = inputs.get("labels")
        is_own = self.loss_function is None and not self.label_smoothing
        # An encoder-decoder makes its decoder's input out of the labels.
        if not is_own and not (self.signature.is_encoder_decoder and "decoder_input_ids" not in inputs):
            inputs.pop("labels", None)
        if self.signature.takes_item_count and num_items_in_batch is not None:
            inputs["num_items_in_batch"] = num_items_in_batch
        try:
            outputs = model(**inputs)
        except (AttributeError, TypeError) as error:
            if mismatch := self.signature.mismatch(inputs):
                raise InputError(
                    f"{mismatch} A batch has {', '.join(inputs)}. Pass the model that these rows are for, a "
                    "data_collator that makes its inputs, or a compute_loss_func if it takes no labels."
                ) from error
            raise

        if self.loss_function is not None:
            return self.loss_function(outputs, labels, num_items_in_batch=num_items_in_batch), outputs
        if self.label_smoothing:
            return self._smoothed(_part(outputs, "logits"), labels), outputs
        loss = _part(outputs, "loss")
        if loss is None:
            raise InputError(
                f"The model gave no loss for a batch of {', '.join(inputs)}. It needs labels under a name that its "
                "`forward` takes; or pass a compute_loss_func."
            )
        return loss, outputs

    def _smoothed(self, logits: Tensor | None, labels: Any) -> Tensor:
        are_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        if logits is None or not are_classes or logits.shape[:-1] != labels.shape:
            raise InputError("label_smoothing_factor needs `labels` that hold one class for each row of the logits.")
        if self.signature.is_decoder_only and self.shifts_labels:
            logits, labels = logits[:, :-1], labels[:, 1:]
        rows, classes = logits.flatten(0, -2).float(), labels.flatten()
        return functional.cross_entropy(rows, classes, ignore_index=IGNORED_LABEL, label_smoothing=self.label_smoothing)


def shifts_labels(model: nn.Module, device: torch.device) -> bool:
    """Measure whether a decoder shifts the labels itself, and so ignores the first. BART's takes them shifted."""
    ids = torch.tensor([[1, 2, 3]], device=device)
    # It may need other inputs, or have no loss of its own.
    with torch.no_grad(), on_trial(model), suppress(Exception):
        losses = [model(input_ids=ids, labels=ids.new_tensor([[it, 2, 3]]))["loss"] for it in (IGNORED_LABEL, 0)]
        return bool(torch.isclose(losses[0], losses[1], rtol=1e-6, atol=0))
    return True


def _part(outputs: Any, name: str) -> Any:
    """Take a part of a model's output by its name, or the first if the parts have no names."""
    if isinstance(outputs, Mapping):
        return outputs.get(name)
    return outputs[0] if isinstance(outputs, tuple | list) else outputs
