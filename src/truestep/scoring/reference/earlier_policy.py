"""The reference where no `ref_model` is given."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.models.frozen import rounded_weights
from truestep.parallel.placing import between_steps, casts_experts, multiplied_weights, needs_all_ranks
from truestep.parallel.tensors import local, placed_like, swap_values
from truestep.scoring.reference.identity import Digests, checksums, tensors_of
from truestep.scoring.reference.lending import Original, run_with
from truestep.scoring.reference.models import CHANGED, IN_BF16, Load, Place, ReferenceModel, Weights, read_weights
from truestep.scoring.scorer import Scorer


class EarlierPolicy(ReferenceModel):
    """The policy itself, with its first weights put back for a while. Under an adapter, only the adapter's are kept."""

    def __init__(
        self, policy: Scorer, processes: Processes, load_again: Load | None, digests: Digests, place: Place
    ) -> None:
        """Take the policy as it is now. `digests` are the hashes of its frozen weights before they were rounded."""
        self._has_adapter = hasattr(policy.model, "peft_config")
        super().__init__(processes, policy.precision, None if self._has_adapter else load_again)
        self._policy, self._digests, self._place = policy, digests, place
        self._original, self._load_source = Original(policy.model), load_again
        tensors = tensors_of(policy.model)
        is_fixed = {id(it) for it in policy.model.parameters() if self._has_adapter and not it.requires_grad}
        self._names = [name for name, tensor in tensors.items() if id(tensor) not in is_fixed]
        self._weights: Weights | None = None
        self._in_bf16: list[str] = []
        """The names of the held weights that have been rounded, and so are only good for scoring."""
        self._checksums_of_base = checksums(self._base_weights())
        self._is_as_it_was(self._policys_weights())
        if not self._load_again:
            self.hold()

    @contextmanager
    def present(self) -> Iterator[nn.Module]:
        effects = self._policy.effects
        with self._with_first_weights() as model, effects.restored(model) if effects else nullcontext():
            yield model

    def follow(self, policy: Scorer) -> bool:
        if self.has_begun:
            return False
        before, self._policy = self._policy, policy
        is_changed = bool(before.effects and policy.effects and not policy.effects.are_like(before.effects))
        return is_changed and (before.runs_users_code or policy.runs_users_code)

    @property
    def is_the_policy(self) -> bool:
        """Whether the policy's weights are still the first ones. All ranks must ask."""
        return self._is_as_it_was(self._policys_weights())

    @property
    def runs_users_code(self) -> bool:
        return self._policy.runs_users_code

    @contextmanager
    def _with_first_weights(self) -> Iterator[nn.Module]:
        model, current = self._policy.model, self._policys_weights()
        if any(getattr(module, "merged_adapters", None) for module in model.modules()):
            raise InputError(CHANGED)
        if any(weight.requires_grad for name, weight in model.named_parameters() if name not in current):
            raise InputError("Weights under the adapter were unfrozen, so the reference would move. Pass a ref_model.")
        if self._weights is None and self._is_as_it_was(current):
            yield model
            return
        first, exchanged = self._weights or self._fetched(), []
        try:
            for name, weight in current.items():
                first[name] = swap_values(weight, first[name])
                exchanged.append(name)
            self._processes.gather("the reference's turn")  # no rank may run the model until all have swapped
            yield model
        finally:
            current = self._policys_weights()
            for name in exchanged:
                first[name] = swap_values(current[name], first[name])
            self._round()

    def scorer(self) -> Scorer:
        return self._policy

    def run(self, **inputs: Any) -> Any:
        """Run the policy with its first adapter. Unlike `present`, this may be done in the middle of a step."""
        if needs_all_ranks(self._policy.model):
            raise InputError("Under fsdp, an adapter's reference scores only unchanged batches. Pass a ref_model.")
        return run_with(self._policy.model, self._held_weights(), inputs)

    def _as_module(self) -> nn.Module:
        if needs_all_ranks(self._policy.model):
            if self._load_source is None:
                raise InputError("Under fsdp, trainer.ref_model needs a ref_model, or a model that is given by name.")
            self._place(model := self._load_source())
            if self._weights and not self._in_bf16:  # they may have been synced since
                for name, weight in tensors_of(model).items():
                    local(weight).data.copy_(local(self._weights[name]).data)
            found = tensors_of(model)
        else:
            found = self._policys_weights()
            if self._weights and not self._in_bf16:
                found = self._weights
            else:
                is_untrained = checksums(found.values()) == self._checksums
                found = {name: it.detach().clone() for name, it in found.items()} if is_untrained else self._stored()
            model = self._original.copy_with(found)
        if checksums(found.values()) != self._checksums:
            raise InputError(CHANGED)
        return model.eval()

    @property
    def name_in_cache(self) -> str:
        if rounded_weights(self._policy.model):
            return self.fingerprint + IN_BF16
        is_apart = self._precision.autocast_dtype is not None and casts_experts(self._policy.model)
        return f"{self.fingerprint}-cast-experts" if is_apart else self.fingerprint

    def check(self) -> None:
        if not self._has_its_base():
            raise InputError(CHANGED)

    def hold_for_scoring(self) -> None:
        if not self._in_bf16:
            self.hold()
        if self._precision.autocast_dtype == torch.bfloat16 and not self._has_adapter:
            weights, model = self._policys_weights(), self._policy.model
            multiplied = set(multiplied_weights(model, with_experts=casts_experts(model)))
            self._in_bf16 = [name for name, weight in weights.items() if weight in multiplied]
            self._round()

    def hold(self) -> None:
        if self._weights is None or self._in_bf16:
            self._weights, self._in_bf16, current = None, [], self._policys_weights()
            if self._is_as_it_was(current):  # it is still untrained
                self._weights = {name: it.detach().clone() for name, it in current.items()}
            else:
                self._weights = self._fetched()

    def release(self) -> None:
        if (self._load_again or self._file) and not self._has_adapter:
            self._weights, self._in_bf16 = None, []

    def _held_weights(self) -> Weights:
        assert self._weights is not None
        return self._weights

    def _round(self) -> None:
        for name in self._in_bf16:
            self._held_weights()[name] = self._held_weights()[name].bfloat16()

    def _known_digests(self) -> Digests:
        return self._digests if self._digests and self._has_its_base() else {}

    def _has_its_base(self) -> bool:
        is_same = checksums(self._base_weights()) == self._checksums_of_base
        return all(self._processes.gather("a check of the reference", is_same))

    def _has_moved(self) -> None:
        super()._has_moved()
        self._is_as_it_was(self._held_weights())

    def _policys_weights(self) -> Weights:
        with between_steps(self._policy.model):
            tensors = tensors_of(self._policy.model)
        if not tensors.keys() >= set(self._names):
            raise InputError(CHANGED)
        return {name: tensors[name] for name in self._names}

    def _base_weights(self) -> list[Tensor]:
        changing = set(self._names)
        return [tensor for name, tensor in tensors_of(self._policy.model).items() if name not in changing]

    def _fetched(self) -> Weights:
        self._require_as_it_was(weights := self._stored())
        return weights

    def _stored(self) -> Weights:
        assert self._load_again or self._file
        stored = read_weights(self._file) if self._file else tensors_of(self._load_again())  # type: ignore[misc]
        return {
            name: placed_like(stored[name].detach(), like)
            for name, like in self._policys_weights().items()
            if name in stored and stored[name].shape == like.shape
        }
