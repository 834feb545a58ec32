"""Decides when a run's models are probed, and has all ranks agree on the layout that is found."""

import json
import logging
from contextlib import suppress
from dataclasses import replace

from transformers import PreTrainedModel

from truestep.checkpoint.finding import Checkpoint
from truestep.config.language_model import LanguageModelArguments
from truestep.distributed.joining import join
from truestep.errors import InputError
from truestep.models.adapters import virtual_tokens
from truestep.models.parts import is_classifier
from truestep.models.precision import Precision
from truestep.parallel.placing import between_steps
from truestep.scoring.classifiers import probe_classifier
from truestep.scoring.effects import effects_of
from truestep.scoring.image_probe import probe_images
from truestep.scoring.probe import Rows, probe
from truestep.scoring.scorer import Scorer
from truestep.tasks.sequences.tokenising import Tokenising

log = logging.getLogger(__name__)


class Prober:
    def __init__(self, args: LanguageModelArguments, precision: Precision, tokenising: Tokenising) -> None:
        self._args, self._precision, self._tokenising = args, precision, tokenising
        self._stays_padded = False

    def keep_padded(self, checkpoint: Checkpoint) -> bool:
        """Have `probed` choose `padded` if the run had it, as hybrids once did. Return whether to probe again.

        Dropout's draws and the stored plan for memory both go by the layout.
        """

        def was_padded() -> bool:
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads((checkpoint.path.parent / "run.json").read_bytes())
                return (record["run_id"], record["layout"]["layout"]) == (checkpoint.manifest["run_id"], "padded")
            return False

        self._stays_padded = self._args.layout == "auto" and join().from_main("the run's layout", was_padded)
        if self._stays_padded:
            log.info("The checkpoint's run was padded, so this one is too. layout='tree' would share prefixes.")
        return self._stays_padded

    def probed(
        self, model: PreTrainedModel, role: str = "model", earlier: Scorer | None = None, rows: Rows = list
    ) -> Scorer:
        """Find the fastest way to run the model that gives its plain result. An `earlier` one is kept if it holds.

        One rank alone may have a hook that only watches, so nothing is exchanged unless the model is probed.
        """
        scorer, images = self._probed_on_text(model, role, earlier, rows), self._tokenising.images
        if images and scorer.images is None:
            scorer = replace(scorer, images=images)
        if images and images.is_used and scorer.planner.images is None:
            with between_steps(model):
                found = probe_images(scorer, self._args.layout, role)
                scorer = replace(found, planner=join().from_main("the layout for images", lambda: found.planner))
        return scorer

    def _probed_on_text(self, model: PreTrainedModel, role: str, earlier: Scorer | None, rows: Rows) -> Scorer:
        if role == "reference" and virtual_tokens(model):  # which would shift every token's score
            raise InputError("ref_model has an adapter that adds virtual tokens, which a reference cannot have.")
        known = earlier.effects if earlier else None
        if earlier and known and known.are_current():
            return earlier
        with between_steps(model):
            effects = effects_of(model, self._precision, known)
            if earlier and known and effects.are_like(known):
                return replace(earlier, effects=effects)
            if earlier:
                join().gather(f"a change to the {role}'s hooks or layers, which every rank must make")
            layout = "padded" if self._stays_padded and role == "model" else self._args.layout
            if has_noise := bool(self._args.neftune_noise_alpha and layout == "auto" and role == "model"):
                log.info("With neftune_noise_alpha each sequence has noise of its own, so no prefix is shared.")
            scorer = (probe_classifier if is_classifier(model) else probe)(
                model, self._precision, layout, role, effects=effects, rows=rows, may_share=not has_noise
            )
            # Each rank works out its own shard of a step, which needs all to have one layout.
            return replace(scorer, planner=join().from_main("the choice of a layout", lambda: scorer.planner))
