"""The head of distillation: the divergence from a teacher at each trained token, on a part of the logits at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.data.examples import TokenSequence
from truestep.models.casts import compute_dtype
from truestep.models.devices import is_a_gpu, sent_to
from truestep.scoring.head import VocabularyHead
from truestep.scoring.in_place import can_add_in_place, is_plain
from truestep.scoring.linear_divergence import Job, LinearDivergence
from truestep.scoring.scores import LogitTransform
from truestep.scoring.teacher import TeacherStates, places_before_targets

# One model's logits in a chunk. Those of both, the gradient and any temporaries fit in `head.workspace_bytes`.
_BYTES_ON_A_CPU, _BYTES_ON_A_GPU = 2**26, 2**28
_BYTES_UNDER_AUTOGRAD = 16  # for each logit: it keeps several tensors in fp32


class Divergences(NamedTuple):
    totals: Tensor
    """For each pass, the sum of the trained tokens' divergences under their weights. Only this has a gradient."""
    entropies: Tensor
    """The student's, for each trained token."""


@dataclass(frozen=True)
class DivergenceHead:
    """Compares the student's next-token distribution with the teacher's.

    Where one model's head has more rows than the other's, as padding, both distributions are over the common ones.
    """

    reads_every_token = False

    student: VocabularyHead
    taught: TeacherStates | None
    """None until the teacher has read the micro-batch."""
    beta: float
    temperature: float
    divergence: Callable[[Tensor, Tensor, float], Tensor]
    """The loss as a function of both logits and `beta`, for a head that is called as a module."""
    weights: Mapping[TokenSequence, float] = field(default_factory=dict)
    """Multiply the weights that a sequence has for its tokens."""

    def __call__(
        self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[NDArray[np.int64]]
    ) -> Divergences:
        assert self.taught
        taught, device, module = self.taught, states.device, self.student.module
        # The divergence does not depend on the token that follows, so a row is computed once for all that share it.
        ours, theirs = places_before_targets(sequences, places), np.concatenate([taught.rows[it] for it in sequences])
        _, firsts, rows = np.unique(ours * len(taught.states) + theirs, return_index=True, return_inverse=True)
        weights = np.concatenate([it.weights_or_ones[it.targets] * self.weights.get(it, 1) for it in sequences])
        factors = sent_to(device, np.bincount(rows, weights), torch.float32)
        states, teachers_rows = states.index_select(0, sent_to(device, ours[firsts])), sent_to(device, theirs[firsts])

        teacher, dtype = taught.teacher.head, compute_dtype(states)
        # In fp16 a gradient needs the loss scale to stay in range, and only the backward pass has that.
        is_linear = is_plain(module, nn.Linear) and not (dtype == torch.float16 and torch.is_grad_enabled())
        width = min(self.student.vocabulary_size, teacher.vocabulary_size)
        teachers_head = taught.head(width, dtype)
        job = Job(
            chunks=_chunks(len(states), width * (dtype.itemsize if is_linear else _BYTES_UNDER_AUTOGRAD), device),
            teachers_raw=lambda chunk: teachers_head(teachers_rows[chunk]),
            transforms=(self._with_temperature(self.student.transform), self._with_temperature(teacher.transform)),
            beta=self.beta,
            width=width,
            differentiates=torch.is_grad_enabled(),
            adds_in_place=is_linear and self.student.adds_in_place and can_add_in_place(cast(Tensor, module.weight)),
        )
        if is_linear:
            total, entropies = LinearDivergence.apply(states, module.weight, module.bias, factors, job)
        else:
            total, entropies = self._through_the_module(states, factors, job)
        return Divergences(total[None], entropies[sent_to(device, rows)])

    def _with_temperature(self, transform: LogitTransform) -> LogitTransform:
        return LogitTransform(transform.scale / self.temperature, transform.cap and transform.cap / self.temperature)

    def _through_the_module(self, states: Tensor, factors: Tensor, job: Job) -> tuple[Tensor, Tensor]:
        """Call the head as a module, so that its adapter or its hooks apply. The backward pass calls it again."""

        def of_a_chunk(some: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
            logits = job.transforms[0](self.student.module(some[None])[0, :, : job.width])
            divergences = self.divergence(logits, job.transforms[1](job.teachers_raw(chunk)), job.beta)
            return divergences, torch.special.entr(logits.detach().softmax(dim=-1)).sum(dim=-1)

        parts = zip(states.split(job.chunks[0].stop), job.chunks, strict=True)
        found: list[Any] = [checkpoint(of_a_chunk, *part, use_reentrant=False) for part in parts]
        divergences, entropies = map(torch.cat, zip(*found, strict=True))
        return (divergences * factors).sum(), entropies


def _chunks(count: int, bytes_a_row: int, device: torch.device) -> list[slice]:
    """Cut the rows into as few chunks as fit, of about one size."""
    most = max(1, (_BYTES_ON_A_GPU if is_a_gpu(device) else _BYTES_ON_A_CPU) // bytes_a_row)
    size = -(-count // -(-count // most))
    return [slice(start, start + size) for start in range(0, count, size)]
