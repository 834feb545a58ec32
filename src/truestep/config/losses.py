"""The preference losses by name, and which settings each one reads."""

from collections.abc import Iterator
from inspect import signature
from typing import Literal

LossName = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "udpo", "discopop",
    "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired", "sft", "simpo", "orpo", "cpo",
]  # fmt: skip

SORTING = frozenset({"aot", "aot_unpaired"})
REFERENCE_FREE = frozenset({"simpo", "orpo", "cpo"})
WITH_SFT = frozenset({"orpo", "cpo"})
PER_TOKEN = frozenset({"simpo", "orpo"})
"""Reference-free losses whose reward is a mean over tokens."""
OF_ANY_DIVERGENCE = frozenset({"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "udpo", "discopop"})

READERS_OF = {
    "label_smoothing": frozenset({"exo_pair", "robust", "udpo", *SORTING}),
    "f_divergence_type": OF_ANY_DIVERGENCE,
    "discopop_tau": frozenset({"discopop"}),
    "simpo_gamma": frozenset({"simpo"}),
}


def name_of(loss: object) -> str:
    """Name a loss for logs and messages, whether it was given by name or as a function."""
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def wrong_signature(loss: object, *parameters: str) -> Iterator[str]:
    """Yield a problem if `loss` is no function that can be called with these parameters."""
    try:
        signature(loss).bind(*parameters)  # type: ignore[arg-type]
    except TypeError:
        yield f"loss_type: {name_of(loss)} must be a function of ({', '.join(parameters)})."
    except ValueError:  # a builtin may have no signature
        return
