"""Direct preference optimisation: a preference loss, and the reference that it reads."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truestep.config.dpo import DPOConfig
from truestep.config.losses import SORTING, name_of
from truestep.data.encoding.summary import is_weighted
from truestep.data.examples import sequences_of
from truestep.data.sets import ExampleSet, Use
from truestep.distributed.base import Processes
from truestep.errors import InputError, refuse_unsupported
from truestep.models.devices import sent_to
from truestep.models.modes import in_mode
from truestep.objective import Objective
from truestep.scoring.head import VocabularyHead
from truestep.scoring.reference.scores import ReferenceSettings
from truestep.scoring.scores import Detail
from truestep.tasks.base import Context
from truestep.tasks.pairs.batches import REFERENCE_TOTALS, Unpadded
from truestep.tasks.pairs.dpo_terms import DPOTerms, OwnLoss
from truestep.tasks.pairs.prompts import EarlierPrompt
from truestep.tasks.pairs.task import OwnCode, PairTask
from truestep.tasks.pairs.terms import Pairs, by_side
from truestep.tasks.sequences.objective import Scored
from truestep.tasks.sequences.referenced import ReferencedTask
from truestep.tasks.sequences.task import NO_REFERENCE

log = logging.getLogger(__name__)


class OwnDPOCode(OwnCode, Protocol):
    @property
    def loss(self) -> OwnLoss | None: ...

    @property
    def reference(self) -> Callable[[Mapping[str, Any]], Tensor] | None:
        """What computes a batch's reference log-probs, as [chosen or rejected, pair]."""

    @property
    def assigned_ref_model(self) -> nn.Module | None: ...


class DPOTask(ReferencedTask[DPOConfig], PairTask[DPOConfig]):
    name, example_noun = "dpo", "pair"
    own_code: OwnDPOCode

    def __init__(self, context: Context, model: object, own_code: OwnDPOCode, **loading: Any) -> None:
        if not context.trainer.args._needs_reference:
            refuse_unsupported("this loss_type needs no reference", ref_model=loading.get("ref_model"))
        super().__init__(context, model, own_code, **loading)
        self._prompt: EarlierPrompt | None = None
        self._has_new_adapter = loading.get("peft_config") is not None and self.lm.sources[0].adapter is None
        if self.has_virtual_tokens and self.args._needs_reference:
            unfit = {"sync_ref_model": self.args.sync_ref_model or None, "fsdp": self.args._is_sharded or None}
            refuse_unsupported("the adapter adds virtual tokens", ref_model=loading.get("ref_model"), **unfit)

    def set_up(self) -> None:
        super().set_up()
        if self.has_virtual_tokens and self.args._needs_reference:
            self._prompt = EarlierPrompt(self.model, is_new=self._has_new_adapter)

    def terms(self) -> DPOTerms:
        return DPOTerms(self.args, self.own_code.loss)

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        pairs = super().examples(dataset, name, use)
        if (sorting := SORTING & set(map(name_of, self.args.loss_type))) and is_weighted(pairs):
            log.warning(f"{name}: the rows' weights do not apply to {min(sorting)}, which mixes the pairs of a step.")
        return pairs

    def reference_settings(self) -> ReferenceSettings | None:
        settings = super().reference_settings() if self.args._needs_reference else None
        if settings and self.own_code.reference:  # then nothing would read precomputed scores
            return settings._replace(precompute=False)
        return settings

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        objective, findings = super().begin_run()
        if self.reference and self.args._needs_reference:
            findings["reference"] = self.reference.model.fingerprint
        return objective, findings

    def check_batches(self) -> None:
        super().check_batches()
        if self.own_code.reference and not self.args._needs_reference:
            raise InputError("compute_ref_log_probs would not be called: this loss_type needs no reference.")
        if not self.has_virtual_tokens:
            self.objective()  # which brings the reference up to date

    def score_ahead(self, batches: list[Unpadded], processes: Processes) -> None:
        self.follow_ref_model()
        if self.reference and self.args._needs_reference and not self.own_code.reference:
            self.reference.ensure([pair for it in batches if it.is_plain(self.model) for pair in it.pairs], processes)

    def added_to(self, batch: Unpadded) -> dict[str, Tensor]:
        """Add the reference's totals where TRL does, so that a loss of the user's can read them."""
        if not self.args.precompute_ref_log_probs or REFERENCE_TOTALS[0] in batch.inputs:
            return {}
        with torch.no_grad():
            tokens, totals = self.reference_scores(batch.on(self.precision.device))
        if totals is None:
            assert tokens is not None
            totals = self._totals(Scored(batch.pairs, (tokens,)), tokens)  # type: ignore[arg-type]
        return dict(zip(REFERENCE_TOTALS, totals, strict=True))

    def reference_scores(self, batch: Unpadded) -> tuple[Tensor | None, Tensor | None]:
        if not self.args._needs_reference:
            return None, None
        if self.args.precompute_ref_log_probs and all(name in batch.inputs for name in REFERENCE_TOTALS):
            return None, torch.stack([batch.inputs[name] for name in REFERENCE_TOTALS])
        if own := self.own_code.reference:
            return None, own(batch.inputs)
        if self.reference and batch.is_plain(self.model):
            with suppress(KeyError):  # a script's own batch, or one that it has changed
                return sent_to(self.precision.device, self.reference.log_probs(sequences_of(batch.pairs))), None
        return self._scored_by(self.ref_model() or self.model, batch).scores.log_probs, None

    def totals_under(self, model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        """Compute each answer's log-prob, as [chosen or rejected, pair]. A trained adapter is put back for that."""
        scored = self._scored_by(model, Unpadded(inputs))
        return self._totals(scored, scored.scores.log_probs)

    def _totals(self, batch: Pairs, tokens: Tensor) -> Tensor:
        return by_side(batch, tokens, self.args.ld_alpha)

    @torch.no_grad()
    def _scored_by(self, model: nn.Module, batch: Unpadded) -> Pairs:
        run: Callable[..., Any] = model
        if model is self.model and self._is_earlier_adapter:
            earlier: Any = self.reference.model if self.reference else self._prompt
            if earlier is None:
                raise InputError(NO_REFERENCE)
            run = earlier.run
        with in_mode(model, training=False), self.precision.autocast():
            logits = run(**batch.model_inputs(model), use_cache=False)["logits"]
        return batch.scored(logits, replace(VocabularyHead.of_logits(logits.shape[-1]), detail=Detail.LOG_PROBS))

    def follow_ref_model(self) -> None:
        """Take in a module that a script has assigned to `trainer.ref_model`, or weights that it wrote into that."""
        assigned = self.own_code.assigned_ref_model
        if self._prompt:
            refuse_unsupported("the adapter adds virtual tokens", ref_model=assigned)
        elif assigned is not None and not self.reference:
            self.say_once("trainer.ref_model was assigned, but this trainer's own loss does not read it.")
        elif assigned is not None and self.reference and not self.reference.model.is_of(assigned):
            self.assign_ref_model(assigned)
        super().follow_ref_model()
