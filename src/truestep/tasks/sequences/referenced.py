"""What DPO and KTO share: a reference that the settings describe, and that a script may read, replace or change."""

from typing import TypeVar

from torch import nn

from truestep.config.reference import ReferenceArguments
from truestep.engine.loader import Work
from truestep.errors import InputError
from truestep.objective import Objective
from truestep.scoring.reference.scores import ReferenceSettings
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.tasks.sequences.task import LanguageModelTask

Args = TypeVar("Args", bound=ReferenceArguments)


class ReferencedTask(LanguageModelTask[Args]):
    example_noun: str
    """What messages call an example that the reference scores."""

    def reference_settings(self) -> ReferenceSettings | None:
        args = self.args
        scoring = args.precompute_ref_log_probs, args.precompute_ref_batch_size, args.ref_cache_dir
        syncing = args.ref_model_sync_steps if args.sync_ref_model else None, args.ref_model_mixup_alpha
        return ReferenceSettings(self.example_noun, *scoring, *syncing)

    def objective(self) -> SequenceObjective[Args]:
        if self.args.sync_ref_model and hasattr(self.model, "peft_config"):
            raise InputError(
                "sync_ref_model cannot be used with an adapter: a mix of two adapters is no mix of models."
            )
        self.follow_ref_model()
        return super().objective()

    def check_step(self, objective: Objective, work: Work, number: int) -> Objective:
        self.follow_ref_model()
        return super().check_step(objective, work, number)

    def ref_model(self) -> nn.Module | None:
        """Give the reference as a module of its own, unless it is the policy with an earlier adapter."""
        return self.reference.model.lend() if self.reference and not self._is_earlier_adapter else None

    def assign_ref_model(self, model: nn.Module) -> None:
        """Make a script's module the reference from now on."""
        self.say_once("trainer.ref_model was assigned, so that is the reference from now on.")
        self._take_ref_model(model)

    def follow_ref_model(self) -> None:
        """Take in any weights that a script has written into `trainer.ref_model`."""
        if self.reference and (changed := self.reference.model.changed_on_loan()):
            self.say_once(
                f"The weights of trainer.ref_model were changed, so the {self.example_noun}s are scored anew."
            )
            self._take_ref_model(changed)

    def _take_ref_model(self, model: nn.Module) -> None:
        assert self.reference
        self.lm.take_reference(model)
        self.reference.model = self.lm.reference(self.current_scorer(), {}, self.place, moves=True)
        self.reference.model.lend()
        self.reference.forget()

    @property
    def _is_earlier_adapter(self) -> bool:
        return hasattr(self.model, "peft_config") and len(self.lm.sources) == 1
