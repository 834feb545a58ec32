"""The built-in losses: pure functions of the same form as one of your own. Each can be a `loss_type`."""
# ruff: noqa: I001

from truestep.losses.preference import (
    apo_down, apo_zero, bco_pair, cpo, discopop, exo_pair, hinge, ipo,
    nca_pair, orpo, robust, sigmoid, sigmoid_norm, simpo, sppo_hard, udpo,
)  # fmt: skip
from truestep.losses.tokens import dft, mean_over_examples, nll

__all__ = [
    "apo_down", "apo_zero", "bco_pair", "cpo", "dft", "discopop", "exo_pair", "hinge", "ipo", "mean_over_examples",
    "nca_pair", "nll", "orpo", "robust", "sigmoid", "sigmoid_norm", "simpo", "sppo_hard", "udpo",
]  # fmt: skip
