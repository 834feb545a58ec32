"""Times a few of a run's micro-batches with its own weights, and scales that up to the whole run."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from truestep.checkpoint.staging import write_tensors
from truestep.distributed.base import ALONE
from truestep.engine.footprint import gradient_bytes
from truestep.engine.step import accumulate
from truestep.models.casts import keeping_casts
from truestep.models.modes import checkpointing_activations, in_mode
from truestep.objective import MicroBatch
from truestep.parallel.base import Parallel
from truestep.planning.counting import evaluations_and_checkpoints
from truestep.planning.estimate import Estimate
from truestep.tasks.policy.rollouts import Rollout
from truestep.trainers.optimizing import optimizers_for

_SECONDS_OF_PASSES, _MOST_PASSES = 5, 12
_MOST_BYTES_WRITTEN = 2**28
_MOST_EVALUATED = 2000  # examples that are counted of an eval set


class Trial:
    """Runs at once. It spoils the trainer, whose weights it updates."""

    def __init__(self, estimate: Estimate, folder: Path) -> None:
        self._trainer, self._task, self._args = estimate.trainer, estimate.task, estimate.args
        self._device, self._is_sampled = estimate.device.precision.device, bool(estimate.steps.new_tokens)
        self._seconds: dict[str, float] = defaultdict(float)
        with ExitStack() as stack:
            self._begin(estimate, stack)
            batches = self._first_step(estimate)
            self._passes(batches)
            self._update()
        self._write(folder)
        self.estimate = replace(estimate, found=(self._objective.splitter, self._plan))
        """With the layout and the micro-batches that the run would have."""

    def seconds(self) -> dict[str, float]:
        """Scale the trial up to the run, part by part."""
        estimate, took, setup = self.estimate, self._seconds, self.estimate.setup
        counts, schedule, args = estimate.counts, estimate.schedule, self._args
        devices = 1 if estimate.device.is_cpu else setup.processes  # a CPU's processes share its cores
        tokens, steps = counts.slowest if devices > 1 else counts.computed, schedule.total_steps
        evaluations, checkpoints = evaluations_and_checkpoints(schedule)
        eval_sets = self._task.context.eval_sets.values()
        counted = (estimate.steps.counted_for_evaluation(it, estimate.splitter, _MOST_EVALUATED) for it in eval_sets)
        eval_tokens = sum(it.computed for it in counted) / devices
        sampling = eval_sampling = 0.0
        if self._is_sampled:  # its completions are as long as the trial's, and not as those that were counted
            tokens = steps * self._step_tokens / devices
            eval_tokens *= self._step_tokens * steps / counts.computed
            sampling = took["collecting"] * -(-steps // args._stride[1]) / devices
            prompts = sum(it.count or 0 for it in eval_sets) * getattr(args, "_eval_group_size", 1)
            eval_sampling = took["collecting"] * prompts / getattr(args, "_generation_size", args._step_size) / devices
        is_moving = (settings := self._task.reference_settings()) and settings.sync_steps
        scored = tokens * (1 if is_moving else min(1, schedule.steps_per_epoch / steps)) + eval_tokens
        trained = gradient_bytes(self._trainer.model)
        state = 0 if args.save_only_model else estimate.budgeting.optimizer_state * setup.shards
        parts = {
            "start-up": took["start-up"],
            "reference": took["reference"] * scored,
            "sampling": sampling,
            "training": took["pass"] * tokens + took["update"] * steps,
            "evaluation": (took["forward"] * eval_tokens + eval_sampling) * evaluations,
            "saving": took["writing"] * (trained + checkpoints * (trained + state)),
        }
        return {name: it for name, it in parts.items() if it}

    def _begin(self, estimate: Estimate, stack: ExitStack) -> None:
        trainer, task, args = self._trainer, self._task, self._args
        with self._timing("start-up"):
            trainer.load()
            self._objective: Any = task.begin_run()[0]
            optimizers_for(trainer, estimate.schedule)
            task.identity(None)  # which hashes the reference's weights
            if self._is_sampled:  # any other method would score all its examples here
                task.before_steps(estimate.schedule, None)
            options = args.gradient_checkpointing_kwargs or args.activation_checkpointing_kwargs
            checkpointing = partial(checkpointing_activations, trainer.model, options)
            self._plan = task.plan_memory(None, checkpointing)
        if estimate.setup.processes > 1:  # which have other room than this one
            self._plan = estimate.plan
        self._is_checkpointing = args._checkpoints_activations or self._plan.checkpointing
        stack.enter_context(in_mode(trainer.model, training=True))
        if self._is_checkpointing:
            stack.enter_context(checkpointing())

    def _first_step(self, estimate: Estimate) -> list[MicroBatch]:
        task = self._task
        loader = task.loader(task.train_set, estimate.schedule.sampler, self._objective, training=True)
        with self._timing("collecting"):
            examples = next(loader.epoch(0)).whole_step()
        # A group whose rewards are all alike gets no pass, but the first step's say little about the later ones'.
        examples = [
            replace(it, needs_pass=bool(it.sequences), stands_in=False) if isinstance(it, Rollout) else it
            for it in examples
        ]
        batches = [it for it in loader.splitter(examples, loader.batch_size) if not it.known]
        self._step_tokens: int = sum(it.inputs.size for it in batches)
        return sorted(batches, key=lambda it: it.inputs.size, reverse=True)

    def _passes(self, batches: list[MicroBatch]) -> None:
        """Find the seconds a token: of a pass, of the reference's, and of one without gradients."""
        objective, took = self._objective, self._seconds
        if not batches:
            return
        objective.prepare(batches[:1], ALONE)  # the reference's first pass is slow too
        with self._timing("first pass"), keeping_casts(unless=self._is_checkpointing):
            accumulate(objective, batches[:1], Parallel(), torch.Tensor.backward)
        self._trainer.model.zero_grad()

        tokens = 0
        with keeping_casts(unless=self._is_checkpointing):
            for batch in islice(cycle(batches[1:] + batches[:1]), _MOST_PASSES):
                if objective.reference and not self._is_sampled:
                    objective.reference.forget()
                    with self._timing("reference"):
                        objective.prepare([batch], ALONE)
                    with self._timing("reference", sign=-1):  # what a step does besides, as for KTO's KL
                        objective.prepare([batch], ALONE)
                with self._timing("pass"):
                    accumulate(objective, [batch], Parallel(), torch.Tensor.backward)
                tokens += batch.inputs.size
                if took["pass"] > _SECONDS_OF_PASSES:
                    break
            if self._task.context.eval_sets:
                with self._timing("forward"), torch.no_grad(), objective.forward(*objective.prepare([batch], ALONE)):
                    pass
        took["pass"], took["reference"] = took["pass"] / tokens, max(0, took["reference"]) / tokens
        took["forward"] /= batch.inputs.size
        took["start-up"] += max(0, took["first pass"] - took["pass"] * batches[0].inputs.size)  # as for compiling

    def _update(self) -> None:
        optimizer, took = self._trainer.optimizer, self._seconds
        if callable(train := getattr(optimizer, "train", None)):
            train()
        for name in ("first update", "update"):
            with self._timing(name):
                torch.nn.utils.clip_grad_norm_(self._trainer.model.parameters(), 1.0)
                optimizer.step()
        took["start-up"] += max(0, took["first update"] - took["update"])

    def _write(self, folder: Path) -> None:
        """Find the seconds a byte. A small file would overstate the speed, as it goes to pages that were just freed."""
        size = min(gradient_bytes(self._trainer.model), _MOST_BYTES_WRITTEN)
        sample = {"sample": torch.ones(size, dtype=torch.uint8, device=self._device)}
        with self._timing("writing"):
            write_tensors(sample, folder / "sample.safetensors")
        self._seconds["writing"] /= size

    @contextmanager
    def _timing(self, name: str, sign: int = 1) -> Iterator[None]:
        started = self._now()
        yield
        self._seconds[name] += sign * (self._now() - started)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
