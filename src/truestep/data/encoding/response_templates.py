"""Finds a text's answers by the tokens that come before them."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from truestep.data.examples import TokenSequence


@dataclass(frozen=True)
class ResponseTemplates:
    """The tokens that open a response and, in dialogues of several turns, those that open an instruction."""

    response: tuple[int, ...]
    instruction: tuple[int, ...] = ()

    def missing_from(self, ids: NDArray[np.integer]) -> str | None:
        """Name a template that the tokens lack."""
        templates = {"response_template": self.response, "instruction_template": self.instruction}
        return next((name for name, it in templates.items() if it and not _starts(it, ids)), None)

    def responses(self, ids: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Mark what follows the last response template or, with both, each of them up to the next instruction."""
        trained = np.zeros(len(ids), dtype=bool)
        if self.missing_from(ids):
            return trained
        responses, instructions = _starts(self.response, ids), _starts(self.instruction, ids)
        for start in responses if self.instruction else responses[-1:]:
            end = next((it for it in instructions if it > start), len(ids))
            trained[start + len(self.response) : end] = True
        return trained

    def masked(self, sequence: TokenSequence) -> TokenSequence:
        trained = sequence.trained & self.responses(sequence.ids)
        return TokenSequence(sequence.ids, trained, sequence.weights, sequence.images).without_idle_images()


def _starts(template: tuple[int, ...], ids: NDArray[np.integer]) -> list[int]:
    if not 0 < len(template) <= len(ids):
        return []
    return np.flatnonzero((sliding_window_view(ids, len(template)) == template).all(axis=1)).tolist()
