"""A run's peak of memory, from the skeletons of its models and the micro-batches that it would make.

`Budgeting` chooses those here as it does in a run. Its estimate is a bound that is meant to be safe, so the peak is
worked out anew, for what is held at the same time.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from truestep.distributed.base import ALONE
from truestep.engine.footprint import Growth, gradient_bytes, optimizer_bytes
from truestep.engine.memory import MemoryPlan
from truestep.parallel.placing import buffer_bytes, gathered_bytes
from truestep.planning.skeletons import Skeleton
from truestep.rollout.sampling.waves import Prompts
from truestep.scoring.flash import keys_a_node, most_keys_a_node
from truestep.scoring.head import workspace_bytes
from truestep.scoring.layouts import has_pattern
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.sdpa import Tiles
from truestep.scoring.tree import build_tree
from truestep.tasks.sequences.budgeting import Budgeting

_COPIES_OF_SAMPLED_LOGITS = 4  # in fp32, as a token is filtered and drawn

Parts = dict[str, float]
"""Bytes, by what they hold."""


class FromTheConfig(Budgeting):
    """Takes the place of a budgeting class's trial passes and of its ranks. It goes before that class."""

    skeleton: Skeleton
    process_count: int
    shards: int
    _is_checkpointing = False

    def chosen(self, free: int) -> MemoryPlan:
        return self._measured(free)[0]

    @contextmanager
    def pretending(self) -> Iterator[None]:
        self._is_checkpointing = True
        yield
        self._is_checkpointing = False

    def _growth(self, *, training: bool) -> Growth:
        return self.kept(is_checkpointing=self._is_checkpointing)

    def kept(self, *, is_checkpointing: bool) -> Growth:
        if is_checkpointing:  # each layer's input, and the last one's output before and after its norm
            return Growth(0, (self._layers + 2) * self.skeleton.state_bytes, 0)
        return self.skeleton.growth or Growth(0, self._by_shapes, 0)

    @property
    def _by_shapes(self) -> float:
        """Guess a token's bytes: the inputs and outputs of all matrices, and of as many experts as a token takes."""
        experts = getattr(self._config, "num_experts_per_tok", None) or 1
        numbers = sum(sum(it[-2:]) * (experts if len(it) == 3 and it[1] > 1 else 1) for it in self._matrices)
        return 2 * numbers * self.skeleton.item_size

    @cached_property
    def _fixed(self) -> float:
        model = self.skeleton.model
        own = 0 if self.shards > 1 else buffer_bytes(model, ALONE, self._tables, self._layers)
        return self.gradients + self.optimizer_state + self.exchanged + own

    @cached_property
    def _copies(self) -> int:
        if self.shards > 1 or not self.scorer.precision.autocast_dtype:
            return 0
        layers = (it for it in self.skeleton.model.modules() if not isinstance(it, nn.Embedding))
        weights = {it for layer in layers for it in layer.parameters(recurse=False)}
        return sum(2 * it.numel() for it in weights if it.ndim == 2 and it.element_size() == 4)

    @cached_property
    def gradients(self) -> float:
        return gradient_bytes(self.skeleton.model) / self.shards

    @cached_property
    def optimizer_state(self) -> float:
        return optimizer_bytes(self.optimizer) / self.shards

    @cached_property
    def exchanged(self) -> float:
        """What the ranks gather and reduce in: FSDP2's whole layers, or DDP's buckets."""
        if self.shards > 1:
            return gathered_bytes(self.skeleton.model, self._tables, self._layers)
        return self.gradients * (self.process_count > 1)


@dataclass
class Peaks:
    """What each phase of a run holds, besides the weights."""

    budgeting: FromTheConfig
    is_checkpointing: bool
    teacher: Skeleton | None

    def __post_init__(self) -> None:
        self.skeleton, self.scorer = self.budgeting.skeleton, self.budgeting.scorer
        self._is_cpu = self.scorer.precision.device.type == "cpu"

    def of_a_pass(self, batch: SequenceBatch, *, is_alone: bool) -> Parts:
        """At the start of the backward pass. Gradients are there already, unless it is the only pass of its step."""
        budgeting, layers = self.budgeting, self.budgeting._layers
        kept = every_layer = self._activations(batch)
        if self.is_checkpointing:
            kept = batch.size * budgeting.kept(is_checkpointing=True).linear
        working = (2 if self.is_checkpointing else 1) * every_layer / layers + self._largest_matrix
        logits, gradients = self._logits(batch), budgeting.gradients
        if is_alone and not self._is_cpu:  # they grow as the activations are freed
            of_the_head = sum(it.nbytes for it in self.scorer.head.module.parameters() if it.requires_grad)
            if kept + logits + of_the_head < gradients:
                kept, logits = kept / layers, 0
            else:
                gradients = of_the_head / budgeting.shards
        taught = batch.size * self.teacher.state_bytes if self.teacher else 0
        parts = {"gradients": gradients, "half-precision copies": 0 if self.is_checkpointing else budgeting._copies}
        return parts | {"activations": kept + max(0, working - logits) + taught, "logits": logits}

    def of_the_update(self) -> Parts:
        """Torch's optimizers that are not fused take a copy: of all gradients on a GPU, and of one on a CPU."""
        budgeting, optimizer = self.budgeting, self.budgeting.optimizer
        is_in_place = optimizer.defaults.get("fused") or isinstance(optimizer, torch.optim.SGD)
        is_foreach = type(optimizer).__module__.startswith("torch.") and not self._is_cpu
        largest = max(it.nbytes for it in self.skeleton.model.parameters() if it.requires_grad) / budgeting.shards
        temporary = 0 if is_in_place else budgeting.gradients if is_foreach else 2 * largest
        return {"gradients": budgeting.gradients, "the update": temporary}

    def of_scoring(self, tokens: int) -> Parts:
        """Without gradients, one layer has activations at a time."""
        budgeting = self.budgeting
        a_layer = tokens * budgeting.kept(is_checkpointing=False).linear / budgeting._layers
        band = 0 if self._is_cpu else min(workspace_bytes(self.scorer.precision.device) / 4, tokens * self._a_row)
        return {"half-precision copies": budgeting._copies, "activations": max(a_layer, band)}

    def of_sampling(self, prompts: Prompts, new_tokens: int) -> Parts:
        """Each distinct prompt has its keys and values once, and each completion its own."""
        _, key_heads, width = self._heads
        nodes = sum(map(len, {it.tobytes(): it for it in prompts}.values()))
        a_token = 2 * key_heads * width * self.budgeting._layers * self.skeleton.item_size
        logits = _COPIES_OF_SAMPLED_LOGITS * 4 * len(prompts) * self.scorer.head.vocabulary_size
        cache = (nodes + len(prompts) * new_tokens) * a_token
        return {"cache of keys and values": cache, "activations": max(logits, self.of_scoring(nodes)["activations"])}

    @property
    def _heads(self) -> tuple[int, int, int]:
        """Attention's heads, its key heads and their width. A model of mixers alone has none."""
        config = self.skeleton.config
        heads = getattr(config, "num_attention_heads", 0)
        width = getattr(config, "head_dim", None) or config.hidden_size // (heads or 1)
        return heads, getattr(config, "num_key_value_heads", None) or heads, width

    def _activations(self, batch: SequenceBatch) -> float:
        growth = self.budgeting.kept(is_checkpointing=False)
        longest = max(map(len, batch.sequences))
        return growth.constant + batch.size * (growth.linear + growth.quadratic * longest) + self._attention(batch)

    def _attention(self, batch: SequenceBatch) -> float:
        """What attention keeps for this tree, beyond what it does for one sequence on a GPU."""
        (heads, key_heads, width), size = self._heads, self.skeleton.item_size
        if not (heads and has_pattern(batch.layout, self.scorer.planner.packing)):
            return 0
        tree = build_tree(list(map(batch.tokens_read, batch.sequences)), shares=batch.layout == "tree")
        if self._is_cpu:
            keys = Tiles(tree, torch.device("cpu")).key_counts
            numbers: float = 2 * key_heads * width * (sum(keys) - len(tree)) + len(tree) * heads * width
            numbers += heads * len(tree) * sum(keys) / len(keys) * self._bytes_of_a_score / size
        elif size < 4 and (copies := keys_a_node(tree)) <= most_keys_a_node(heads // key_heads):
            numbers = 2 * key_heads * width * len(tree) * (copies - 1)
        else:  # FlexAttention pads to a power of two, and its output is copied back
            padded = max(1024, 1 << (len(tree) - 1).bit_length())
            numbers = width * (2 * (heads + key_heads) * (padded - len(tree)) + heads * len(tree))
        return self.budgeting._layers * size * max(0, numbers)

    @cached_property
    def _bytes_of_a_score(self) -> int:
        """A CPU writes attention out in half precision, and for a soft cap or sinks, which keep two more in fp32."""
        size, has_sinks = self.skeleton.item_size, any(hasattr(it, "sinks") for it in self.skeleton.model.modules())
        if has_sinks or getattr(self.skeleton.config, "attn_logit_softcapping", None):
            return 8 + size
        return size if size < 4 else 0

    def _logits(self, batch: SequenceBatch) -> float:
        rows, most = (
            min(batch.size, sum(it.trained_count for it in batch.sequences)),
            workspace_bytes(self.scorer.precision.device),
        )
        if self.teacher:  # both models', in fp32
            return min(16 * rows * self.scorer.head.vocabulary_size, most / 2)
        kept = min(rows * self._a_row, most / 2)
        return kept if self._is_cpu else kept + min(rows * self._a_row, most / 4)  # and a band's gradient

    @property
    def _a_row(self) -> int:
        return self.scorer.head.vocabulary_size * self.skeleton.item_size

    @cached_property
    def _largest_matrix(self) -> float:
        """A product's gradient, or its weight once that is cast or dequantised."""
        return 4 * max(map(math.prod, self.budgeting._matrices), default=0)
