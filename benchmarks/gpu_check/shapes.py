"""Rows of random tokens that have the lengths and the shared prefixes of the benchmark's workloads.

The numbers were measured with SmolLM2's tokenizer and chat template, on the first 512 rows of each file that fit.
"""

import random
from bisect import bisect
from dataclasses import dataclass, replace

from workloads import COMPLETION_TOKENS, GROUP_SIZE, MAX_LENGTH

QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1)
EOS = 2
TOKENS = range(3, 1000)  # few, so that there is something to learn, and the losses of two runs can part


@dataclass(frozen=True)
class Shape:
    step_size: int
    peers_micro_batch: int
    """Where the search for the peer's best starts."""
    opening: int
    """Tokens that a prompt shares with another of its step, on average."""
    prompt: tuple[int, ...]
    """Lengths, at the `QUANTILES`."""
    answers: tuple[tuple[int, ...], ...]
    answers_share: int = 0
    longest: int = MAX_LENGTH
    trains: str | None = None
    """The method, if it is neither SFT nor DPO."""
    has_lora: bool = False

    @property
    def method(self):
        return self.trains or ("DPO" if len(self.answers) == 2 else "SFT")

    @property
    def suits_the_plain_loop(self):
        return not (self.trains or self.has_lora)

    @property
    def examples_a_row(self):
        return len(self.answers) if self.method in ("KTO", "GRPO") else 1

    def shrunk(self):
        """Four rows a step at most, of at most a few hundred tokens."""
        factor = max(4, self.longest // 256)

        def shorter(lengths):
            return tuple(max(2, length // factor) for length in lengths)

        rows = {"step_size": min(4, self.step_size), "peers_micro_batch": min(2, self.peers_micro_batch)}
        lengths = {"prompt": shorter(self.prompt), "answers": tuple(map(shorter, self.answers))}
        return replace(self, **rows, **lengths, opening=self.opening // factor)


_INSTRUCTIONS = (36, 38, 39, 41, 47, 51, 56, 61)
SHAPES = {
    "short-pairs": Shape(
        128, 64, 27, _INSTRUCTIONS, ((4, 9, 11, 15, 19, 29, 45, 63), (3, 9, 12, 15, 20, 28, 42, 56)), answers_share=3
    ),
    "long-sft": Shape(128, 32, 24, (54, 67, 74, 88, 104, 123, 147, 177), ((32, 63, 84, 116, 159, 202, 256, 417),)),
    "16k-tokens": Shape(2, 1, 24, (384,) * 8, ((16_000,) * 8,), longest=16_384),
    "long-pairs": Shape(
        32,
        8,
        51,
        (61, 78, 96, 122, 226, 480, 626, 865),
        ((3, 27, 78, 160, 261, 374, 561, 701), (31, 111, 194, 283, 404, 527, 706, 865)),
    ),
    "short-sft": Shape(256, 128, 28, _INSTRUCTIONS, ((3, 8, 10, 13, 16, 22, 39, 56),)),
    "dialogue-pairs": Shape(
        64,
        8,
        25,
        (34, 40, 46, 116, 195, 334, 516, 550),
        ((5, 15, 27, 58, 95, 144, 245, 254), (5, 12, 21, 44, 76, 110, 157, 255)),
    ),
}
_QUESTIONS, _WORKED_EXAMPLES = SHAPES["long-sft"], 205
_GROUPS = replace(
    _QUESTIONS, trains="GRPO", step_size=16, peers_micro_batch=4, answers=((COMPLETION_TOKENS,) * 8,) * GROUP_SIZE
)
SHAPES |= {
    "small-steps": replace(SHAPES["long-sft"], step_size=8, peers_micro_batch=8),  # the default batch size
    "grpo": _GROUPS,
    "lora-sft": replace(SHAPES["long-sft"], has_lora=True),
    "reward": replace(SHAPES["short-pairs"], trains="Reward"),
    "kto": replace(SHAPES["short-pairs"], trains="KTO", step_size=64),
    "distillation": replace(SHAPES["short-sft"], trains="Distillation"),
    "grpo-examples": replace(
        _GROUPS,
        opening=_QUESTIONS.opening + _WORKED_EXAMPLES,
        prompt=tuple(length + _WORKED_EXAMPLES for length in _QUESTIONS.prompt),
    ),
}


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    answers: list[list[int]]
    """Each ends with `EOS`. In GRPO they only stand for the completions, which have their lengths."""

    @property
    def tokens(self):
        """As a trainer that shares nothing reads them: the prompt once for each answer."""
        return sum(len(self.prompt) + len(answer) for answer in self.answers)

    def as_text(self):
        """For `numeral_tokenizer`. The trainers add the EOS token."""
        prompt, *answers = (" ".join(map(str, part)) for part in [self.prompt, *(it[:-1] for it in self.answers)])
        if len(answers) == GROUP_SIZE:
            return {"prompt": prompt}
        names = ("chosen", "rejected") if len(answers) == 2 else ("completion",)
        return {"prompt": prompt + " ", **dict(zip(names, answers, strict=True))}

    def as_tokens(self):
        if len(self.answers) == 2:
            return {"prompt_ids": self.prompt, "chosen_ids": self.answers[0], "rejected_ids": self.answers[1]}
        return {"input_ids": self.prompt + self.answers[0], "labels": [-100] * len(self.prompt) + self.answers[0]}


def steps_of(shape, count):
    """The rows of each step, longest first, which spares the peer what padding can be spared."""
    rng = random.Random(0)
    opening = rng.choices(TOKENS, k=shape.opening)

    def row(prompt_length, *answer_lengths):
        prompt = opening + rng.choices(TOKENS, k=prompt_length - len(opening))
        shared = rng.choices(TOKENS, k=shape.answers_share)
        lengths = [min(length, shape.longest - len(prompt)) for length in answer_lengths]
        return Row(prompt, [[*(shared + rng.choices(TOKENS, k=length))[: length - 1], EOS] for length in lengths])

    def step():
        columns = [_lengths(it, shape.step_size, rng) for it in (shape.prompt, *shape.answers)]
        rows = [row(*lengths) for lengths in zip(*columns, strict=True)]
        return sorted(rows, key=lambda it: len(it.prompt) + max(map(len, it.answers)), reverse=True)

    return [step() for _ in range(count)]


def _lengths(at_quantiles, count, rng):
    """One from each of `count` equally likely ranges, so that steps differ but are of much the same size."""
    lengths = []
    for share in ((place + rng.random()) / count for place in range(count)):
        above = bisect(QUANTILES, share)
        (left, right), (low, high) = QUANTILES[above - 1 : above + 1], at_quantiles[above - 1 : above + 1]
        lengths.append(round(low + (high - low) * (share - left) / (right - left)))
    return rng.sample(lengths, count)
