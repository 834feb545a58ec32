"""The reference model. Its weights can be freed once it has scored, and loaded again when new examples come."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel

from truestep.checkpoint.staging import write_tensors
from truestep.distributed.base import Processes
from truestep.errors import InputError, explaining
from truestep.models.deferred import deferred_file
from truestep.models.precision import Precision
from truestep.parallel.placing import between_steps
from truestep.parallel.tensors import local, placed_like, whole
from truestep.randomness import isolated
from truestep.scoring.reference.identity import Digests, checksums, fingerprint, tensors_of
from truestep.scoring.scorer import Scorer

Weights = dict[str, Tensor]
Load = Callable[[], PreTrainedModel]
Place = Callable[[PreTrainedModel], None]
IN_BF16 = "-in-bf16"  # ends the name of scores from bf16 activations, which round otherwise
CHANGED = (
    "The reference's weights are no longer those that this trainer began with, so it cannot score new pairs. "
    "Build a new trainer, with the true reference as ref_model."
)


class ReferenceModel(ABC):
    """Holds, stores and frees the reference's weights. All ranks must call every method."""

    def __init__(self, processes: Processes, precision: Precision, load_again: Load | None) -> None:
        self._processes, self._precision, self._load_again = processes, precision, load_again
        self._file: Path | None = None
        self._fingerprint: str | None = None
        self._checksums: list[int] | None = None
        self.has_begun = False
        self._lent: nn.Module | None = None
        self._lent_checksums: list[int] = []
        self.is_rounded = False
        """Whether it computes in bf16 even where the policy is made to compute in fp32."""

    @abstractmethod
    def present(self) -> AbstractContextManager[nn.Module]:
        """Give the model with the reference's weights, for the length of a `with` block."""

    @abstractmethod
    def scorer(self) -> Scorer:
        """Return the scorer, for use while the model is `present`."""

    @abstractmethod
    def follow(self, policy: Scorer) -> bool:
        """Take in changes to the model's hooks and layers. Returns whether earlier scores may no longer hold."""

    def begin(self) -> None:
        """Note that training begins, so that later changes to the policy are not the reference's."""
        self.has_begun = True

    @property
    @abstractmethod
    def runs_users_code(self) -> bool:
        """Whether its scores are known to depend on code that no fingerprint covers."""

    @abstractmethod
    def hold(self) -> None:
        """Keep the weights in memory."""

    @abstractmethod
    def release(self) -> None:
        """Free the weights, if they can be loaded again."""

    @abstractmethod
    def _held_weights(self) -> Weights:
        """Return the weights that set the reference apart from the policy."""

    @abstractmethod
    def _known_digests(self) -> Digests:
        """Return the hashes of the weights that have been rounded since they were hashed."""

    def lend(self) -> nn.Module:
        """Give a script the reference as a module that stays in memory. One rank may ask alone, unless sharded."""
        if self._lent is None:
            with isolated(self._precision.device):
                self._lent = self._as_module()
            self._lent_checksums = checksums(tensors_of(self._lent).values())
        return self._lent

    def is_of(self, model: nn.Module) -> bool:
        return model is self._lent

    def changed_on_loan(self) -> nn.Module | None:
        """Return the module that was lent, if the script has changed its weights."""
        if self._lent is None:
            return None
        with between_steps(self._lent):
            return self._lent if checksums(tensors_of(self._lent).values()) != self._lent_checksums else None

    @abstractmethod
    def _as_module(self) -> nn.Module: ...

    def hold_for_scoring(self) -> None:
        """Keep in memory what scoring needs, once `store` has made sure that the weights can be had again."""
        self.hold()

    @abstractmethod
    def check(self) -> None:
        """Raise if the user has changed the weights, whose scores would then be cached under the wrong name."""

    @property
    def fingerprint(self) -> str:
        if self._fingerprint is None:
            with self.present() as model:
                self._fingerprint = fingerprint(model, self._precision, self._processes, self._known_digests())
        return self._fingerprint

    @property
    @abstractmethod
    def name_in_cache(self) -> str:
        """The fingerprint, and how scores are rounded: rounded unlike the policy's, they would give it rewards."""

    def store(self, path: Path, *, even_if_loadable: bool = False) -> None:
        """Write the weights, unless they can be loaded again or are there already."""
        if self._load_again and not even_if_loadable:
            return
        is_lacking = self._processes.keeper == self._processes.rank and not path.exists()  # every rank reads it back
        if any(self._processes.gather("the reference's file", is_lacking)):
            self.write(path, is_writer=is_lacking)
        self._file, self._load_again = path.absolute(), None

    def write(self, path: Path, *, is_writer: bool) -> None:
        self.hold()
        gathered = ((name, whole(weight.detach())) for name, weight in self._held_weights().items())
        weights = {name: weight.cpu() for name, weight in gathered if is_writer}
        if is_writer:
            write_tensors(weights, path)
        self._processes.gather("the reference's file")

    def take_weights(self, path: Path) -> None:
        """Load the weights of the reference that a run has stored."""
        self.hold()
        stored, own = read_weights(path), self._held_weights()
        if {name: it.shape for name, it in stored.items()} != {name: it.shape for name, it in own.items()}:
            raise InputError(f"The run's reference, in {path}, has other weights than the reference given now.")
        for name, weight in own.items():
            local(weight).data.copy_(local(placed_like(stored[name], weight)))
        self._has_moved()

    def move_towards(self, policy: nn.Module, share: float) -> None:
        self.hold()
        with between_steps(policy):
            own, targets = self._held_weights(), dict(policy.named_parameters())
        if any(name not in own or own[name].shape != target.shape for name, target in targets.items()):
            raise InputError("sync_ref_model needs a reference with the same layers as the model.")
        if share:
            for name, target in targets.items():
                local(own[name]).data.lerp_(local(target).data.to(own[name].dtype), share)
            self._has_moved()

    def _has_moved(self) -> None:
        self._file = self._load_again = self._fingerprint = self._checksums = None
        if self._lent is not None:
            lent = tensors_of(self._lent)
            for name, weight in self._held_weights().items():
                local(lent[name]).data.copy_(local(weight).data)
            self._lent_checksums = checksums(lent.values())

    def _is_as_it_was(self, weights: Weights) -> bool:
        found = checksums(weights.values())
        self._checksums = self._checksums or found
        return all(self._processes.gather("a check of the reference", found == self._checksums))

    def _require_as_it_was(self, weights: Weights) -> None:
        if not self._is_as_it_was(weights):
            raise InputError(CHANGED)


def read_weights(path: Path) -> Weights:
    with explaining(f"The reference cannot be read back from {path}"):
        return deferred_file(path)
