"""Measures which layout gives the plain result for sequences with images. Text alone may have a faster one."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.encoding.processing import SMALL, ImageProcessing
from truestep.data.examples import Example, TokenSequence
from truestep.data.images import Picture, PlacedImage, blank
from truestep.errors import InputError, one_line
from truestep.models.frozen import rounded_weights
from truestep.models.modes import on_trial
from truestep.models.precision import Precision, split_tolerance
from truestep.models.vision import tower_weights, vision_tower
from truestep.scoring.fusing import FusedLayers
from truestep.scoring.hooks import skipping
from truestep.scoring.layouts import Layout
from truestep.scoring.planner import ImagePlan, Planner, SequenceBatch
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import TokenScores

log = logging.getLogger(__name__)


def probe_images(scorer: Scorer, requested: str, role: str = "model") -> Scorer:
    """Add to a scorer the fastest layout that suits images, from the one that suits text downwards."""
    model, name = scorer.model, type(scorer.model).__name__
    with skipping(scorer.effects.untried if scorer.effects else ()), torch.no_grad(), on_trial(model):
        trial = _Trial(scorer)
        for fused in (scorer.fused, FusedLayers()):
            plan, failures = trial.best_plan(fused)
            if plan:
                break
    if plan is None:
        raise InputError(f"{name} gives other results for the same image each time: {failures['alone']}.")
    if requested not in ("auto", plan.layout):
        raise InputError(f"layout={requested!r} does not suit {name}'s images: {failures[requested]}. Use 'auto'.")
    if fused is not scorer.fused:
        log.warning(f"{name} runs without fused layers, which is slower: they do not suit its vision tower.")
    remarks = [f"not {layout}, as {reason}" for layout, reason in failures.items()]
    if plan.layout != "tree" and not plan.repeats_features:
        remarks.append("an image is encoded for each sequence that has it")
    reasons = f" ({'; '.join(remarks)})" if remarks else ""
    log.info(f"Layout of the {role} with images: {plan.layout}{reasons}.")
    return replace(scorer, planner=replace(scorer.planner, images=plan), fused=fused)


class _Trial:
    """Compares the head's input with the plain computation's, on four short sequences that have two images."""

    def __init__(self, scorer: Scorer) -> None:
        assert scorer.images
        model, device = scorer.model, scorer.precision.device
        precision = scorer.precision if rounded_weights(model) else Precision(device)
        self._scorer = replace(scorer, precision=precision, effects=None)
        self._may_pad = scorer.images.has_a_prefix and not scorer.runs_users_code
        self._tolerance = split_tolerance(model, precision)
        self._sample = _sample(scorer.images, model.config.get_text_config().vocab_size)
        plain = replace(self._scorer, planner=Planner("alone"), fused=FusedLayers())
        try:
            with _counting_outputs(model) as counts:
                self._plain = _states(plain, "alone", self._compared(self._sample))
        except Exception as error:
            raise InputError(
                f"{type(model).__name__} cannot run on its processor's images: {one_line(error)}"
            ) from error
        self._weight = self._weight_of_an_image_token(*counts)

    def best_plan(self, fused: FusedLayers) -> tuple[ImagePlan | None, dict[str, str]]:
        planner, failures = self._scorer.planner, dict[str, str]()
        layouts: list[Layout] = [planner.layout, "padded", "alone"]
        if planner.layout == "alone":  # which a model with a prefix may need only for text, where it is given no mask
            layouts = layouts[1:] if self._may_pad else ["alone"]
        for layout in dict.fromkeys(layouts):
            for repeats in (True, False) if layout != "alone" else (False,):
                plan = ImagePlan(layout, repeats, self._weight)
                if not (failure := self._failure(plan, fused)):
                    is_padding_safe = planner.row_limit and not self._failure(replace(plan, layout="padded"), fused)
                    return replace(plan, when_long="padded" if is_padding_safe else "alone"), failures
            failures[layout] = failure or ""
        return None, failures

    def _failure(self, plan: ImagePlan, fused: FusedLayers) -> str | None:
        scorer = self._scorer
        assert scorer.images
        # In half precision this could pass for rounding.
        if plan.layout in ("tree", "packed") and _attends_both_ways(scorer.model, scorer.images):
            return "an image's tokens see those that follow them"
        attention = "eager" if scorer.planner.attention == "eager" else "sdpa"  # which need no compiling
        scorer = replace(scorer, planner=replace(scorer.planner, images=plan, attention=attention), fused=fused)
        try:
            found = self._compared(_states(scorer, plan.layout, self._sample))
        except Exception as error:  # a family that does not expect these inputs can fail in any way
            return f"it raises {error!r:.200}"
        gaps = []
        for sequence, states, expected in zip(self._compared(self._sample), found, self._plain, strict=True):
            errors = ((states - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-30)).nan_to_num(torch.inf)
            gaps += [it.mean().item() for it in errors.tensor_split([sequence.images[0].end])]  # the text is the less
        return f"its output would be off by {max(gaps):.1e}" if max(gaps) > self._tolerance else None

    @staticmethod
    def _compared(every: Sequence[Any]) -> list[Any]:
        return [every[1], every[-1]]

    def _weight_of_an_image_token(self, in_the_tower: int, elsewhere: int) -> int:
        """Count how many tokens of text take as much memory as one of an image, which also went through the tower."""
        model, sequences = self._scorer.model, self._compared(self._sample)
        of_images = sum(it.end - it.start for sequence in sequences for it in sequence.images)
        ratio = in_the_tower / of_images / max(1, elsewhere / sum(map(len, sequences)))
        if (tower := vision_tower(model)) and not any(it.requires_grad for it in tower_weights(model)):
            ratio /= max((len(it) for it in tower.modules() if isinstance(it, nn.ModuleList)), default=1)  # layers
        return 1 + math.floor(ratio)


class _States:
    """A head that keeps its input."""

    reads_every_token = True

    def __init__(self) -> None:
        self.found: list[Tensor] = []

    def __call__(self, states: Tensor, sequences: Sequence[TokenSequence], places: Sequence[Any]) -> TokenScores:
        self.found += [states.float().cpu()[it] for it in places]
        return TokenScores(*states.new_zeros(len(TokenScores._fields), 0))


def _states(scorer: Scorer, layout: Layout, sequences: Sequence[TokenSequence]) -> list[Tensor]:
    batch, head = SequenceBatch(layout, [Example(tuple(sequences), "a trial")], reads_every_token=True), _States()
    with scorer.ready_for(batch):
        scorer(batch, head)
    return head.found


def _sample(processing: ImageProcessing, vocabulary: int) -> list[TokenSequence]:
    """Make a stranger, a prompt with another image, and that prompt with the stranger's image and two answers."""
    special = set(processing.tokenizer.get_added_vocab().values())
    usual = [it for it in range(vocabulary // 8, min(vocabulary, vocabulary // 8 + 1000)) if it not in special]
    first, second, *words = sorted(usual[:10], key=lambda it: np.int32(it).tobytes())  # as on a tree
    sequences = []
    for opening, number, answer in ((first, 0, 0), (second, 1, 0), (second, 0, 2), (second, 0, 4)):
        size = SMALL[::-1] if number else SMALL
        noise = np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
        picture, [expansion] = Picture.of_pixels(noise), processing.expansions([size])
        ids = np.concatenate([[opening], expansion.ids, words[6:], words[answer : answer + 2]])
        image = PlacedImage(1, 1 + len(expansion.ids), picture, picture.digest)
        sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(ids) - 2, images=[image]))
    return sequences


def _attends_both_ways(model: Any, processing: ImageProcessing) -> bool:
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return True
    types = processing([[blank(SMALL)]]).token_types
    return processing.has_a_prefix or ("token_type_ids" in types and bool(types["token_type_ids"].any()))


@contextmanager
def _counting_outputs(model: nn.Module) -> Iterator[list[int]]:
    """Count the numbers that linear layers give: in the vision tower, and elsewhere but for the head."""
    tower, counts = vision_tower(model), [0, 0]
    inside, head = set(tower.modules() if tower else ()), model.get_output_embeddings()  # type: ignore[operator]

    def count(module: nn.Module, _: object, output: Tensor) -> None:
        counts[module not in inside] += output.numel()

    with ExitStack() as hooks:
        for module in (it for it in model.modules() if isinstance(it, nn.Linear) and it is not head):
            hooks.enter_context(module.register_forward_hook(count))
        yield counts
