"""`_maybe_log_save_evaluate`, and the methods that it calls between steps."""

import inspect
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truestep.calling import with_its_own_arguments
from truestep.compat.host import Host
from truestep.compat.overrides import overridden
from truestep.engine.loop import Loop
from truestep.engine.schedule import note_if_best
from truestep.models.modes import keeping_modes
from truestep.parallel.placing import between_steps
from truestep.tracking.run_files import plain


class FlowMethods(Host):
    _hooked_loop: "HookedLoop | None" = None
    _ignored_in_evaluation: Sequence[str] | None = None
    _globalstep_last_logged = 0
    _total_loss_scalar = 0.0

    def _maybe_log_save_evaluate(
        self,
        tr_loss: Tensor,
        grad_norm: object = None,
        model: nn.Module | None = None,
        trial: object = None,
        epoch: float | None = None,
        ignore_keys_for_eval: Sequence[str] | None = None,
        start_time: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        """Do what `control` asks for. The loop has the figures, so the arguments are only an override's to read."""
        assert self._hooked_loop
        self._hooked_loop.do_what_is_due()

    def _evaluate(
        self, trial: object = None, ignore_keys_for_eval: Sequence[str] | None = None, skip_scheduler: bool = False
    ) -> dict[str, float]:
        if self._hooked_loop and not skip_scheduler:
            return self._hooked_loop.evaluate_for_the_schedule()
        return self._evaluate_between_steps(ignore_keys_for_eval)

    def _determine_best_metric(self, metrics: dict[str, float], trial: object = None) -> bool:
        return bool(self.args.metric_for_best_model) and note_if_best(self.args, self._callbacks.state, metrics)

    def _evaluate_between_steps(self, ignore_keys: Sequence[str] | None = None) -> dict[str, float]:
        """Call `evaluate`. An override may leave the model in eval mode, and have its metrics on rank 0 alone."""
        evaluate, keys = with_its_own_arguments(self.evaluate), ignore_keys or self._ignored_in_evaluation  # type: ignore[attr-defined]
        with self._processes.calling("`evaluate`"), keeping_modes(self.model), between_steps(self.model):
            own = evaluate(**({"ignore_keys": keys} if keys else {}))
        own = own if isinstance(own, Mapping) else {}
        metrics = self._processes.from_main("the metrics of `evaluate`", lambda: plain(own))
        self._report_to_hp_search(self._trial, self._callbacks.state.global_step, metrics)  # type: ignore[attr-defined]
        return metrics


class HookedLoop(Loop):
    """A loop that goes through the trainer's methods where transformers' does."""

    trainer: Any

    def do_what_is_due(self) -> None:
        super()._log_evaluate_save()

    def evaluate_for_the_schedule(self) -> dict[str, float]:
        return super()._evaluate()

    def _log_evaluate_save(self) -> None:
        trainer, position, callbacks = self.trainer, self.position, self.callbacks
        if not overridden(trainer, "_maybe_log_save_evaluate"):
            self.do_what_is_due()
            return
        self._sync_control()
        total, steps = position.since_log.get("loss", (0.0, 0))
        trainer._globalstep_last_logged = last = callbacks.state.global_step - int(steps)
        loss, method = torch.tensor(total, device=self.stepper.device), trainer._maybe_log_save_evaluate
        started = time.time() - (time.perf_counter() - self._started)
        given = [loss, trainer.model, trainer._trial, position.epoch, trainer._ignored_in_evaluation, started]
        if list(inspect.signature(method).parameters)[1:2] != ["model"]:  # which older signatures have there
            given.insert(1, position.latest.get("grad_norm"))
        with_its_own_arguments(method)(*given, learning_rate=position.latest.get("learning_rate"))
        if trainer._globalstep_last_logged != last or (total and not loss):  # the override has logged by itself
            position.since_log, position.extremes_since_log = {}, {}
        callbacks.control.should_log = callbacks.control.should_evaluate = callbacks.control.should_save = False
        self._sync_control()

    def _evaluate(self) -> dict[str, float]:
        return self.trainer._evaluate(self.trainer._trial, self.trainer._ignored_in_evaluation)

    def _evaluate_on_start(self) -> None:
        self.trainer._evaluate(self.trainer._trial, self.trainer._ignored_in_evaluation, skip_scheduler=True)

    def _is_the_best(self, metrics: dict[str, float]) -> bool:
        return self.trainer._determine_best_metric(metrics, self.trainer._trial)
