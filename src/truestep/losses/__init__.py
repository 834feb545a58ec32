"""The built-in losses: pure functions. Those of SFT, DPO and KTO have the form of a `loss_type` of your own."""
# ruff: noqa: I001

from truestep.losses.preference import (
    apo_down, apo_zero, bco_pair, cpo, discopop, exo_pair, hinge, ipo,
    nca_pair, orpo, robust, sigmoid, sigmoid_norm, simpo, sppo_hard, udpo,
)  # fmt: skip
from truestep.losses.distillation import generalized_jsd
from truestep.losses.reward import bradley_terry
from truestep.losses.tokens import dft, mean_over_examples, nll
from truestep.losses.unpaired import apo_zero_unpaired, kto

__all__ = [
    "apo_down", "apo_zero", "apo_zero_unpaired", "bco_pair", "bradley_terry", "cpo", "dft", "discopop", "exo_pair",
    "generalized_jsd", "hinge", "ipo", "kto", "mean_over_examples", "nca_pair", "nll", "orpo", "robust", "sigmoid",
    "sigmoid_norm", "simpo", "sppo_hard", "udpo",
]  # fmt: skip
