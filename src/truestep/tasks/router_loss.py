"""The balancing loss of a mixture of experts, taken for each sequence.

A model's own term multiplies two means over its batch, so no weighting makes it independent of the split. The same
formula (Fedus et al. 2021, "Switch Transformers", equation 4) for one sequence at a time is a sum over sequences.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from truestep.errors import InputError
from truestep.models.devices import sent_to
from truestep.models.modes import on_trial
from truestep.objective import Sums, Term, summed
from truestep.scoring.scorer import Routing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    own_coefficient: float
    experts_per_token: int

    def add_to(self, sums: Sums, routings: Sequence[Routing], unit: str) -> None:
        if not self.coefficient:
            return
        imbalances = torch.cat([self.imbalances(routing) for routing in routings])
        earlier = sums.losses["aux_loss"].total if "aux_loss" in sums.losses else 0
        sums.losses["aux_loss"] = Term(earlier + self.coefficient * imbalances.sum(), unit)
        sums.metrics["aux_loss"] = summed(imbalances)

    def imbalances(self, routing: Routing) -> Tensor:
        """Compute `experts * sum(share of choices * mean probability)` over each sequence's tokens and layers."""
        probabilities = torch.stack([logits.flatten(0, -2).float() for logits in routing.logits]).softmax(dim=-1)
        top = probabilities.topk(self.experts_per_token, dim=-1).indices
        choices = torch.zeros_like(probabilities).scatter_(-1, top, 1.0)
        per_token = torch.stack([probabilities.mean(dim=0), choices.mean(dim=0)], dim=1)
        places = sent_to(per_token.device, np.concatenate(routing.places))
        means = torch.stack([it.mean(dim=0) for it in per_token[places].split(list(map(len, routing.places)))])
        return probabilities.shape[-1] * (means[:, 0] * means[:, 1]).sum(dim=-1)

    def replace_own_term(self, sums: Sums, inputs: Mapping[str, Any], output: ModelOutput) -> None:
        """Take the model's term out of its output, and put this one into `sums`."""
        if output.get("loss") is not None:
            output["loss"] = output["loss"] - self.own_coefficient * output["aux_loss"]
        output["aux_loss"] = torch.zeros_like(output["aux_loss"])
        self.add_to(sums, [Routing(output["router_logits"], _places(inputs, output))], "examples")


def router_loss_of(
    model: PreTrainedModel, coefficient: float | None, device: torch.device, *, by_default: bool
) -> RouterLoss | None:
    """Build the model's router loss, if there is one to add or to take out. `coefficient` replaces the config's.

    Without `by_default` it must be asked for, by a coefficient or by the config's `output_router_logits`.
    """
    if not asks_for_router_loss(model, coefficient, by_default=by_default):
        return None
    config, own = _config_and_coefficient(model)
    weight = own if coefficient is None else coefficient
    router_loss = RouterLoss(weight, own, getattr(config, "num_experts_per_tok", 0))
    if hasattr(config, "output_router_logits") and _matches_on_one_sequence(router_loss, model, device):
        return router_loss
    if coefficient:
        raise InputError(f"router_aux_loss_coef is set, but {type(model).__name__} has no balancing loss to weight.")
    log.warning(f"{type(model).__name__} has no balancing loss of the usual form, so truestep adds none.")
    return None


def asks_for_router_loss(model: PreTrainedModel, coefficient: float | None, *, by_default: bool) -> bool:
    config, own = _config_and_coefficient(model)
    adds_its_own = own and getattr(config, "output_router_logits", False)
    return bool(adds_its_own or coefficient or (by_default and own and coefficient is None))


def _config_and_coefficient(model: PreTrainedModel) -> tuple[Any, float]:
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    own = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None)) or 0.0
    # Granite's dense hybrids keep a coefficient.
    return config, 0.0 if getattr(config, "num_local_experts", None) == 0 else own


def _matches_on_one_sequence(router_loss: RouterLoss, model: PreTrainedModel, device: torch.device) -> bool:
    if model.config.is_encoder_decoder or not router_loss.experts_per_token:
        return False
    ids = torch.arange(1, 6, device=device)[None]
    try:
        with torch.no_grad(), on_trial(model):
            output = model(input_ids=ids, output_router_logits=True, use_cache=False)
    except IndexError:  # transformers' loss, where no layer has a router
        return False
    if not isinstance(output.get("aux_loss"), Tensor) or not output.get("router_logits"):
        return False
    found = router_loss.imbalances(Routing(output["router_logits"], [np.arange(5)]))
    return torch.allclose(found, output["aux_loss"].float(), rtol=0.02)


def _places(inputs: Mapping[str, Any], output: ModelOutput) -> list[np.ndarray]:
    """Find each sequence's tokens in a flattened batch: a row less its padding, or a packed stretch of one."""
    places = np.arange(output["router_logits"][0].shape[:-1].numel())
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and mask.ndim == 2:
        virtual_tokens = len(places) // len(mask) - mask.shape[1]  # which prompt tuning puts first
        masks = np.pad(mask.bool().cpu().numpy(), [(0, 0), (virtual_tokens, 0)], constant_values=True)
        rows = zip(places.reshape(len(mask), -1), masks, strict=True)
        return [row[is_token] for row, is_token in rows if is_token.any()]
    if positions is not None and positions.numel() == len(places):
        return np.split(places, np.flatnonzero(positions.flatten().cpu().numpy()[1:] == 0) + 1)
    return list(places.reshape(len(output["logits"]), -1))
