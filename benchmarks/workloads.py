"""The benchmark's workloads: the first rows of a public file that fit, as conversations."""

import csv
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 1024
SYSTEM_PROMPT_TOKENS = 500
GROUP_SIZE, COMPLETION_TOKENS = 8, 64


@dataclass(frozen=True)
class Workload:
    method: str
    file: str
    convert: Callable
    rows: int
    step_size: int
    peers_micro_batch: int
    lora: bool = False
    has_system_prompt: bool = False

    peer = "trl"

    @property
    def models(self):
        return (MODEL, TEACHER) if self.method == "Distillation" else (MODEL,)

    def read(self, folder, tokenizer):
        def fits(row):
            answers = [row[side] for side in ("completion", "chosen", "rejected") if side in row]
            dialogues = tokenizer.apply_chat_template([row["prompt"] + answer for answer in answers])["input_ids"]
            return max(map(len, dialogues)) <= MAX_LENGTH

        opening = system_prompt(folder / self.file, tokenizer) if self.has_system_prompt else []
        rows = (row | {"prompt": opening + row["prompt"]} for row in map(self.convert, records(folder / self.file)))
        return list(islice(filter(fits, rows), self.rows))


@dataclass(frozen=True)
class Classification:
    file: str
    rows: int
    step_size: int
    peers_micro_batch: int

    method, peer, lora, models = "", "transformers", False, (ENCODER,)

    def read(self, folder, tokenizer):
        """Rows from all over the file, which is sorted by class."""
        with (folder / self.file).open(encoding="utf-8", newline="") as file:
            table = list(csv.DictReader(file))
        classes = sorted({row["category"] for row in table})
        rows = random.Random(0).sample(table, min(self.rows, len(table)))
        return [{**tokenizer(row["text"]), "label": classes.index(row["category"])} for row in rows]


@dataclass(frozen=True)
class Pictures:
    """Pairs of answers about a drawn picture."""

    rows: int
    step_size: int
    peers_micro_batch: int

    method, peer, lora, models = "DPO", "trl", False, (SEEING,)

    def read(self, folder, processor):
        from count_shapes import shape_rows

        return shape_rows(self.rows, seed=0, pairs=True)


@dataclass(frozen=True)
class Questions:
    """GSM8K's questions as prompts to sample from. The step and the micro-batch count completions."""

    rows: int
    step_size: int
    peers_micro_batch: int
    worked_examples: int = 0

    method, peer, lora, models = "GRPO", "trl", False, (MODEL,)

    def read(self, folder, tokenizer):
        """The first prompts of about 95 tokens, which TRL need hardly pad. Each worked example adds about 100."""

        def length(turns):
            return len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])

        rows = list(map(word_problem, records(folder / "gsm8k_test.jsonl")))
        solved = (row["prompt"] + row["completion"] for row in reversed(rows))
        opening = list(chain(*islice((it for it in solved if 120 <= length(it) <= 135), self.worked_examples)))
        prompts = (row["prompt"] for row in rows if 85 <= length(row["prompt"]) <= 105)
        return [{"prompt": opening + prompt} for prompt in islice(prompts, self.rows)]


def system_prompt(path, tokenizer):
    """Worked examples from the end of the file."""
    examples = [" ".join(filter(None, row.values())) for row in list(records(path))[-100:]]
    return turn("system", tokenizer.decode(tokenizer.encode("\n".join(examples))[:SYSTEM_PROMPT_TOKENS]))


def records(path):
    """Of a JSON array, or of objects that follow one another."""
    text, decoder, place = path.read_text(encoding="utf-8"), json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, place):
        value, place = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def turn(role, *parts):
    return [{"role": role, "content": "\n\n".join(part.strip() for part in parts if part)}]


def instruction_pair(row):
    answers = {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
    return {"prompt": turn("user", row["instruction"], row["input"]), **answers}


def dialogue_pair(row):
    _, *parts = re.split(r"\n\n(Human|Assistant):", row["prompt"])
    turns = [
        turn("user" if who == "Human" else "assistant", text)[0]
        for who, text in zip(parts[::2], parts[1::2], strict=True)
    ]
    return {"prompt": turns[:-1], **{side: turn("assistant", row[side]) for side in ("chosen", "rejected")}}


def openai_pair(row):
    prompt = [message for message in row["input"]["messages"] if message["content"]]
    return {"prompt": prompt, "chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}


def instruction(row):
    return {"prompt": turn("user", row["instruction"], row["input"]), "completion": turn("assistant", row["output"])}


def word_problem(row):
    return {"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])}


HEADLINE = {
    "short-pairs": Workload("DPO", "rasbt_instruction-data-with-preference.json", instruction_pair, 48, 16, 2),
    "dialogue-pairs": Workload("DPO", "hh_rmstatic_sample100_prettyprinted.jsonl", dialogue_pair, 24, 8, 1),
    "long-pairs": Workload("DPO", "orca_dpo_pairs_openai_preference_format.jsonl", openai_pair, 16, 8, 1),
    "short-sft": Workload("SFT", "rasbt_instruction-data.json", instruction, 96, 32, 8),
    "long-sft": Workload("SFT", "gsm8k_test.jsonl", word_problem, 48, 16, 1),
}
FURTHER_METHODS = {
    "reward": replace(HEADLINE["short-pairs"], method="Reward"),
    # A step counts answers, two to a pair. TRL estimates the KL by micro-batch, which hardly moves these losses.
    "kto": replace(HEADLINE["short-pairs"], method="KTO", rows=24),
    "distillation": replace(HEADLINE["short-sft"], method="Distillation", peers_micro_batch=4),
    "image-pairs": Pictures(9, 3, 1),
    "grpo": Questions(4, 4 * GROUP_SIZE, 8),
    "grpo-examples": Questions(4, 4 * GROUP_SIZE, 8, worked_examples=2),
}
WORKLOADS = (
    HEADLINE
    | FURTHER_METHODS
    | {
        "lora-pairs": replace(HEADLINE["short-pairs"], lora=True),
        "lora-sft": replace(HEADLINE["short-sft"], lora=True),
        "system-prompt": replace(
            HEADLINE["short-sft"], rows=32, step_size=16, peers_micro_batch=1, has_system_prompt=True
        ),
        "banking77": Classification("banking77_train.csv", 1280, 64, 16),
    }
)
