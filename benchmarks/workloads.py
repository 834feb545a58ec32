"""The benchmark's workloads: the first rows of a public file that fit, as conversations."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 1024


@dataclass(frozen=True)
class Workload:
    method: str
    file: str
    convert: Callable
    rows: int
    step_size: int
    trl_micro_batch: int

    def read(self, folder, tokenizer):
        def fits(row):
            answers = [row[side] for side in ("completion", "chosen", "rejected") if side in row]
            dialogues = tokenizer.apply_chat_template([row["prompt"] + answer for answer in answers])["input_ids"]
            return max(map(len, dialogues)) <= MAX_LENGTH

        return list(islice(filter(fits, map(self.convert, records(folder / self.file))), self.rows))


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


WORKLOADS = {
    "short-pairs": Workload("DPO", "rasbt_instruction-data-with-preference.json", instruction_pair, 48, 16, 2),
    "dialogue-pairs": Workload("DPO", "hh_rmstatic_sample100_prettyprinted.jsonl", dialogue_pair, 24, 8, 1),
    "long-pairs": Workload("DPO", "orca_dpo_pairs_openai_preference_format.jsonl", openai_pair, 16, 8, 1),
    "short-sft": Workload("SFT", "rasbt_instruction-data.json", instruction, 96, 32, 8),
    "long-sft": Workload("SFT", "gsm8k_test.jsonl", word_problem, 48, 16, 1),
}
