"""Computes a foreign loss on the side, to compare groupings of the same rows. The model is left as it was."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from truestep.distributed.joining import join
from truestep.engine.comparison import Variant, is_random, loss_and_gradients, norm, ratio
from truestep.engine.memory import OutOfMemory
from truestep.errors import InputError
from truestep.models.precision import Precision, split_tolerance
from truestep.objective import MicroBatch
from truestep.parallel.placing import needs_all_ranks
from truestep.tasks.collated.objective import ModelLoss

T = TypeVar("T")
_WEIGHTS_COMPARED = 4  # the last ones: their gradient needs few activations
_CHANNELS = 64


class Unmeasurable(Exception):
    """A trial gave no verdict. The message says why."""


class Result(NamedTuple):
    loss: float
    gradients: list[Tensor]

    @property
    def sizes(self) -> tuple[float, float]:
        return abs(self.loss), norm(self.gradients)


@dataclass(frozen=True)
class Trials:
    """Runs an objective without dropout or autocast. All ranks make the same trials, on the same rows."""

    objective: ModelLoss
    training: bool = True

    @property
    def tolerance(self) -> float:
        return split_tolerance(self.objective.model)

    def changed(self, **changes: Any) -> "Trials":
        return replace(self, objective=replace(self.objective, **changes))

    def run(self, batches: list[MicroBatch], weights: Sequence[Tensor] | None = None) -> Result:
        model = self.objective.model
        if weights is None:
            weights = [weight for weight in model.parameters() if weight.requires_grad][-_WEIGHTS_COMPARED:]
        loss, gradients = loss_and_gradients(model, self._variant(batches), weights, self.training)
        return Result(self._shared(loss), gradients)

    def gap(self, found: Result, expected: Result, floors: tuple[float, float] = (0, 0)) -> float:
        """Return the larger of the loss's and the gradient's errors, relative to their sizes or to the `floors`."""
        errors = (ours - theirs for ours, theirs in zip(found.gradients, expected.gradients, strict=True))
        pairs = zip((abs(found.loss - expected.loss), norm(errors)), map(max, expected.sizes, floors), strict=True)
        return self._shared(max(ratio(*pair) for pair in pairs))

    def without_noise(self, batch: MicroBatch) -> "Trials | None":
        """Choose train mode, or eval mode if that avoids noise such as masked inputs. None if both are random."""
        for training in (True, False):
            if not self._shared(is_random(self.objective.model, self._variant([batch]), training=training)):
                return replace(self, training=training)
        return None

    def influence(self, batch: MicroBatch) -> float:
        """Measure how far the gradient of a batch's first rows moves when its other rows change. Rounding gives 0.

        The others are changed just after the model's first layer, so labels, shapes and rounding all stay the same.
        That shows a weak coupling even in half precision, where it is lost in a comparison of splits.
        """
        model, compute_loss = self.objective.model, self.objective.compute_loss
        scales = torch.ones(_CHANNELS, device=self.objective.precision.device)

        def gradient(change: float) -> Result:
            def changed(*args: Any, **kwargs: Any) -> Any:
                with _scaling_first_layer(model, batch, scales, change):
                    return compute_loss(*args, **kwargs)

            return self.changed(compute_loss=changed).run([batch], [scales])._replace(loss=0.0)

        first = gradient(0.0)
        if (moved := self.gap(gradient(0.5), first)) <= 1e-4 or not math.isfinite(moved):
            return 0.0
        # Other rows decide how an expert's batch is made up, and which values 8 bits treat as outliers.
        is_shared = getattr(model, "is_quantized", False) or any("expert" in it for it, _ in model.named_modules())
        noise = max(10 * self.gap(gradient(0.0), first), self.tolerance if is_shared else 0.0)
        return moved if moved > noise else 0.0

    def _variant(self, batches: list[MicroBatch]) -> Variant:
        return Variant("", replace(self.objective, precision=Precision(self.objective.precision.device)), batches)

    def _shared(self, value: T) -> T:
        """Take rank 0's figure where passes are collectives, so that all ranks go on to the same next trial."""
        return (
            join().from_main("a trial of the loss", lambda: value) if needs_all_ranks(self.objective.model) else value
        )


def attempt(trial: Callable[[], T], rows: int) -> T:
    """Run the user's code on a batch size that the user did not ask for, and turn a failure into `Unmeasurable`."""
    try:
        return trial()
    except (InputError, Unmeasurable):
        raise
    except OutOfMemory:
        reason = f"{rows} rows do not fit in memory"
    except Exception as error:
        reason = f"a batch of {rows} rows or its parts raised {error!r:.200}"
    raise Unmeasurable(reason)  # out here, where the failed pass's activations are gone


@contextmanager
def _scaling_first_layer(model: nn.Module, batch: MicroBatch, scales: Tensor, change: float) -> Iterator[None]:
    """Where a layer first takes one of the batch's inputs, multiply half the rows by `scales`, and distort the rest."""
    rows, sizes = batch.size, {it.numel() for it in batch.inputs.values() if isinstance(it, Tensor)}

    def scale(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
        tensors = [it for it in (*inputs[:1], output) if isinstance(it, Tensor) and it.ndim > 1 and len(it) == rows]
        if len(tensors) < 2 or inputs[0].numel() not in sizes or not output.is_floating_point():
            return None
        hooks.close()
        channels = torch.arange(output.shape[-1], device=output.device)
        ours, theirs = output.tensor_split([rows // 2])
        factors = scales[channels % _CHANNELS], 1 + change * channels.cos()
        return torch.cat([ours * factors[0].to(output.dtype), theirs * factors[1].to(output.dtype)])

    with ExitStack() as hooks:
        for module in model.modules():
            if module._parameters and not module._modules:
                hooks.enter_context(module.register_forward_hook(scale))
        yield
