"""transformers' name for a `Trainer` that generates."""

import logging
from typing import Any

from truestep.predictions.buffer import Generation
from truestep.trainers.trainer import Trainer

log = logging.getLogger(__name__)


class Seq2SeqTrainer(Trainer):
    """As `Trainer`, but `evaluate` and `predict` take options of generation without `predict_with_generate` too."""

    def _generation(self, overrides: dict[str, Any]) -> Generation | None:
        if self.args.predict_with_generate:
            return super()._generation(overrides)
        if given := [name for name, value in overrides.items() if value is not None]:  # scripts pass them either way
            log.info(f"{', '.join(given)} has no effect without predict_with_generate.")
        return None
