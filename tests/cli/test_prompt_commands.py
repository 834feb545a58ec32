"""`inspect` and `distill` on rows that are only asked."""

import json
import re
from pathlib import Path

import pytest

from support.text import tokenizer, user
from truestep.cli.main import main

ASKED = [{"question": "why red", "answer": "4\x1b[2J"}, {"question": "the fox " * 30, "answer": "5"}]


@pytest.fixture
def command(model_folder, capsys):
    def run(words, data, *flags):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, data)))
        assert main([*words.split(), "--model", model_folder, "--data", "rows.jsonl", *flags]) == 0
        return "".join(capsys.readouterr()[: 1 if "inspect" in words else 2])

    return run


@pytest.mark.parametrize("method", ["grpo", "rloo"])
def test_inspect_shows_the_prompt_and_what_reward_functions_get(command, method):
    screen = command(
        f"inspect {method}", [it | {"completion": "x", "prompts": 1} for it in ASKED], "--max_length", "40"
    )
    assert not re.search("completion|prompts", screen)
    assert "<|open|>user\nwhy red<|close|>\n<|open|>assistant\n" in screen
    assert "Columns for the reward functions: 'question', 'answer'" in screen
    assert r"answer = '4\x1b[2J'" in screen
    assert re.search(r"dropped +1\n", screen)
    assert "trained" not in screen.lower()


def test_inspect_takes_prompts_alone_for_grpo_and_rows_with_answers_for_sft(command):
    assert "for GRPO" in command("inspect", [{"messages": [user("why")]}])
    assert "for SFT" in command("inspect", ASKED)
    ids = tokenizer()("why")["input_ids"]
    assert json.loads(command("inspect", [{"prompt": "why", "id": 3}], "--json")) == {
        "row": 1,
        "sequences": [{"input_ids": ids, "trained": [0] * len(ids)}],
        "columns": ["prompt", "id"],
    }
    assert "The model writes" in command("inspect distill", ASKED, "--on_policy")


def test_distill_samples_and_shows_its_completions(command, model_folder):
    flags = ["--teacher_model_name_or_path", model_folder, "--output_dir", "out", "--use_cpu", "--bf16", "false"]
    flags += ["--max_completion_length", "3", "--max_steps", "1", "--logging_steps", "1", "--log_completions"]
    assert "why red" in command("distill", [{"question": "why red"}], *flags)
    assert json.loads(Path("out/metrics.jsonl").read_text().splitlines()[0])["completions/max_length"] == 3
