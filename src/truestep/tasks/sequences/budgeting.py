"""Choosing the tokens in a micro-batch, and activation checkpointing, from the memory that is free before step 1."""

import logging
import math
from bisect import bisect_right
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from transformers import PretrainedConfig

from truestep.data.examples import Example, TokenSequence, shared_length
from truestep.data.sets import ExampleSet, Prepared
from truestep.distributed.base import Processes
from truestep.engine.footprint import Growth, gradient_bytes, least_free_bytes, optimizer_bytes, saved_bytes
from truestep.engine.memory import MemoryPlan, OutOfMemory
from truestep.models.devices import is_a_gpu
from truestep.models.modes import configs_of
from truestep.parallel.placing import between_steps, buffer_bytes, needs_all_ranks
from truestep.scoring.flash import most_keys_a_node
from truestep.scoring.head import workspace_bytes
from truestep.scoring.layouts import has_pattern
from truestep.scoring.mixers.branches import CHUNK
from truestep.scoring.mixers.rows import MOST_KEPT
from truestep.scoring.planner import Budget
from truestep.scoring.sdpa import MOST_KEYS_KEPT
from truestep.tasks.base import Checkpointing
from truestep.tasks.sequences.objective import SequenceObjective
from truestep.versions import is_checkpointing

log = logging.getLogger(__name__)

_USABLE = 0.85  # of the free memory: an allocator cannot use every gap
_MOST_EXAMPLES_READ = 100_000  # to find the longest
_UNBOUNDED = 2**62
_NEEDS_WHOLE_SCORES = ("attention_dropout", "attn_pdrop", "attn_logit_softcapping")


@dataclass
class Budgeting:
    """Estimates the memory of a micro-batch: from trial passes, unless even a generous bound leaves plenty."""

    objective: SequenceObjective[Any]
    optimizer: Optimizer
    examples: ExampleSet
    processes: Processes
    checkpointing: Checkpointing

    def __post_init__(self) -> None:
        self.scorer, self.splitter, self.args = self.objective.scorer, self.objective.splitter, self.objective.args

    def plan(self) -> MemoryPlan:
        """Choose for all ranks alike, and say what was chosen."""
        free = least_free_bytes(self.scorer.precision.device, self.processes)
        usable, wanted = _USABLE * free, self._wanted
        # The ranks' shards differ a little, and all must agree on whether to make trial passes.
        if self.processes.from_main("a bound on memory", lambda: self._bytes(wanted, self._bound()) <= usable):
            plan, shortfall = MemoryPlan(self._budget().most, False, free), None
        else:
            outcomes = self.processes.gather("the plan for memory", self._measured(free))
            plan, shortfall = min(outcomes, key=lambda it: (not it[0].checkpointing, it[0].room))
        self._announce(plan, shortfall)
        return plan

    def _measured(self, free: int) -> tuple[MemoryPlan, str | None]:
        """Plan from trial passes. Also names what is not expected to fit even so."""
        args, model, usable = self.args, self.scorer.model, _USABLE * free
        was_on = is_checkpointing(model)
        plain = self._growth(training=not was_on)  # in eval mode nothing is checkpointed
        copies = MOST_KEPT if self.scorer.planner.mixing else 1  # mixers keep more on a tree than on one sequence
        plain = plain._replace(linear=copies * plain.linear + self._attention_copies)
        kept, is_on = plain, was_on or args._checkpoints_activations

        def fits(tokens: int) -> bool:
            return self._bytes(tokens, plain, kept) <= usable

        largest = self._longest * self.splitter.sequences_per_example
        largest = largest if fits(largest) else self._largest_example(largest)
        is_refused = args._refuses_checkpointing
        may_start = getattr(model, "supports_gradient_checkpointing", False) and not (is_on or is_refused)
        starts = any(self.processes.gather("the need for checkpointing", bool(may_start and not fits(largest))))
        if is_on or starts:
            with nullcontext() if was_on else self.checkpointing():
                kept = self._growth(training=True)

        room = bisect_right(range(1, (cap := self._budget().most) + 1), False, key=lambda tokens: not fits(tokens))
        room = cap if room == cap or self.splitter.token_budget else _rounded_down(max(room, 1))
        shortfall = None
        if not fits(largest):
            shortfall = f"the longest example, of up to {largest:,} tokens,"
        elif self.splitter.token_budget and not fits(self._wanted):
            shortfall = f"max_tokens_per_micro_batch={self.splitter.token_budget}"
        usual = self._wanted if self.splitter.token_budget else min(room, self._wanted)
        needed = self._bytes(max(largest, usual), plain, kept)
        return MemoryPlan(room, starts, free, round(needed) if math.isfinite(needed) else None), shortfall

    def _announce(self, plan: MemoryPlan, shortfall: str | None) -> None:
        free = f"{plan.free_bytes / 1e9:.3g} GB free"
        needed = f", about {plan.needed_bytes / 1e9:.3g} GB needed" if plan.needed_bytes else ""
        most, ample = self._budget(plan.room)
        size = f"about {ample:,} tokens, and at most {most:,}" if ample and ample < most else f"at most {most:,} tokens"
        checkpointing = ", with activation checkpointing for the longest example" if plan.checkpointing else ""
        log.info(f"Memory: {free}{needed}; micro-batches of {size}{checkpointing}.")
        if shortfall:
            log.warning(f"By an estimate, {shortfall} does not fit in the {free}. It is tried all the same.")

    def _bytes(self, tokens: int, plain: Growth, kept: Growth | None = None) -> float:
        """Estimate a step's peak in micro-batches of `tokens`. `kept` replaces `plain` under checkpointing."""
        kept = kept or plain
        planner, attended = self.scorer.planner, min(tokens, self._longest)
        if has_pattern(planner.layout, planner.packing):
            attended = min(attended, MOST_KEYS_KEPT)
        elif planner.layout == "packed":  # the model's own attention has one mask over the whole row
            attended = tokens
        saved, of_all_layers = (it.linear + it.quadratic * attended for it in (kept, plain))
        # In the backward pass one layer at a time has all its activations, and their gradients.
        working = max(3 * of_all_layers / self._layers, 24 * max(map(max, self._matrices), default=0))
        logits = 16 * self.scorer.head.vocabulary_size * tokens
        if not isinstance(self.scorer.head.module, nn.Identity):
            logits = min(logits, workspace_bytes(self.scorer.precision.device))
        copies = self._copies if kept is plain else 0  # none are kept under checkpointing
        return self._fixed + max(kept.constant, copies) + logits + tokens * (saved + working)

    @cached_property
    def _fixed(self) -> float:
        """What does not grow with the micro-batch: gradients, the optimizer's state, and the ranks' buffers."""
        model = self.scorer.model
        buffers = buffer_bytes(model, self.processes, self._tables, self._layers)
        return gradient_bytes(model) + optimizer_bytes(self.optimizer) + buffers

    @cached_property
    def _copies(self) -> int:
        """Under autocast, each fp32 matrix has a half-precision copy for the length of a step."""
        model = self.scorer.model
        if not self.scorer.precision.autocast_dtype or needs_all_ranks(model):
            return 0
        return sum(2 * it.numel() for it in model.parameters() if it.ndim > 1 and it.element_size() == 4)

    @property
    def _attention_copies(self) -> int:
        """The bytes a token that a GPU's kernels keep, and that a trial on one short sequence does not show.

        FlexAttention pads queries, keys, values and outputs to at most twice their size, and FlashAttention copies keys
        and values for each leaf.
        """
        config, planner = self._config, self.scorer.planner
        if not (is_a_gpu(self.scorer.precision.device) and has_pattern(planner.layout, planner.packing)):
            return 0
        if not (heads := getattr(config, "num_attention_heads", 0)):  # it has only mixers
            return 0
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        most_heads = max(4 * (heads + key_heads), 2 * key_heads * most_keys_a_node(heads // key_heads))
        return self._layers * most_heads * width * (2 if planner.is_half else 4)

    def _bound(self) -> Growth:
        """Overestimate what a model of these shapes saves for its backward pass, without running it."""
        model, planner = self.scorer.model, self.scorer.planner
        floats = 3 * sum(sum(shape[-2:]) * math.prod(shape[:-2]) for shape in self._matrices)
        if planner.layout != "tree" or planner.mixing:  # it may be a recurrent model, with a state for each token
            floats *= 16
        makes_scores = any(getattr(it, name, None) for it in configs_of(model) for name in _NEEDS_WHOLE_SCORES)
        makes_scores |= planner.attention == "eager" or planner.layout != "tree"
        per_pair = (4 if makes_scores else 1) * getattr(self._config, "num_attention_heads", 1)
        copies = 2 * sum(map(math.prod, self._matrices)) if self.scorer.precision.autocast_dtype else 0
        return Growth(copies, 4 * floats, 4 * per_pair * self._layers)

    def _growth(self, *, training: bool) -> Growth:
        """Measure on three short sequences. Only their last token is trained, as the head is counted apart."""
        scorer = self.scorer
        unit = 16 if scorer.precision.device.type == "cpu" else 128  # a GPU's kernels round their sizes up
        unit = max(unit, CHUNK) if scorer.planner.mixing else unit  # within a chunk, a scan is quadratic
        unit = max(1, min(unit, (self._longest - 1) // 4))
        objective, sizes = SequenceObjective(scorer, self.args), {}
        try:
            for length in (unit, 2 * unit, 4 * unit):
                places = np.arange(length + 1)
                sequence = TokenSequence(places % scorer.head.vocabulary_size, places == length)
                batches = objective.splitter([Example((sequence,), "a trial of memory")], 1)
                with between_steps(scorer.model):
                    sizes[length] = saved_bytes(scorer.model, objective, batches, training=training)
        except OutOfMemory:
            if needs_all_ranks(scorer.model):  # the other ranks are waiting
                raise
            return Growth(math.inf, 0, 0)
        return Growth.through(sizes)

    def _budget(self, room: int = _UNBOUNDED) -> Budget:
        return replace(self.splitter, room=room).budget(self._longest, self.args.per_device_train_batch_size)

    @cached_property
    def _wanted(self) -> int:
        """The largest micro-batch that there could be if memory were no object."""
        example = self.splitter.block_length or self.splitter.sequences_per_example * self._longest
        return min(max(self._budget().most, example), self.args._step_size * example)

    @cached_property
    def _longest(self) -> int:
        """A bound on a sequence's tokens. Of a stream without `max_length`, only the first rows are known."""
        if lengths := (self.examples.summary or {}).get("lengths"):
            longest = lengths["bin_width"] * len(lengths["counts"])
            is_cut = longest - lengths["bin_width"] < (self.args.max_length or 0) < longest
            return (is_cut and self.args.max_length) or longest
        return self.args.max_length or max(len(it) for example in self.examples.sample(32) for it in example.sequences)

    def _largest_example(self, bound: int) -> int:
        """Count the tokens of the largest example. On a tree its sequences share a prompt, which lowers the bound."""
        examples = self.examples
        is_shared = self.splitter.sequences_per_example > 1 and self.scorer.planner.layout == "tree"
        if not (is_shared and isinstance(examples, Prepared) and (examples.count or 0) <= _MOST_EXAMPLES_READ):
            return bound
        every = ([it.ids for it in examples.fetch([index])[0].sequences] for index in range(examples.count or 0))
        return max(sum(map(len, ids)) - sum(shared_length(*two) for two in pairwise(ids)) for ids in every)

    @cached_property
    def _config(self) -> PretrainedConfig:
        return self.scorer.model.config.get_text_config()

    @property
    def _layers(self) -> int:
        return getattr(self._config, "num_hidden_layers", None) or 1

    @cached_property
    def _tables(self) -> set[nn.Parameter]:
        """The weights of the embeddings and the head."""
        modules = [it for it in self.scorer.model.modules() if isinstance(it, nn.Embedding)]
        return {weight for module in (*modules, self.scorer.head.module) for weight in module.parameters()}

    @cached_property
    def _matrices(self) -> list[tuple[int, ...]]:
        """The shapes of the layers' weights. A quantised one is stored flat, and knows its own."""
        weights = (it for it in self.scorer.model.parameters() if it.ndim > 1 and it not in self._tables)
        return [tuple(getattr(getattr(it, "quant_state", None), "shape", it.shape)) for it in weights]


def _rounded_down(tokens: int) -> int:
    """Round to three binary digits, so that a small change in free memory seldom changes the micro-batches."""
    spare = max(0, tokens.bit_length() - 3)
    return tokens >> spare << spare
