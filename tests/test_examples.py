"""The scripts in `examples/`, on tiny models."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

from support.models import VOCABULARY_SIZE, tiny_model
from support.processes import values
from support.text import rows, tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    def run(name, model, *arguments):
        model.save_pretrained("tiny")
        tokenizer().save_pretrained("tiny")
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--model", "tiny", "--output_dir", "out"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]

    return run


def test_text_classification_learns(run_example):
    lines = [f"{word} {row['text']},{word}" for row in rows("text", 32) for word in ("yes", "no")]
    Path("data.csv").write_text("\n".join(["text,category", *lines]))
    config = hf.BertConfig(
        vocab_size=VOCABULARY_SIZE, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    log = run_example("classify_text.py", hf.BertModel(config), "data.csv", "data.csv", "--epochs", "30")
    assert log[-2]["eval_accuracy"] == 1
    assert hf.pipeline("text-classification", "out")("no rain")[0]["label"] == "no"


def test_translation_lowers_the_loss_and_judges_generated_text(run_example):
    pairs = [{"translation": {"en": row["prompt"], "ro": row["completion"]}} for row in rows("completion", 8)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    config = hf.T5Config(
        vocab_size=VOCABULARY_SIZE, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    *evaluations, _ = run_example("translate.py", hf.T5ForConditionalGeneration(config), "data.jsonl", "data.jsonl")
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    assert all("eval_word_f1" in row for row in evaluations)


def test_detection_sees_every_box_on_two_processes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["detect_objects.py", "--steps", "10", "--output_dir", "out"])
    values(2, lambda _: runpy.run_path(str(EXAMPLES / "detect_objects.py"), run_name="__main__") and None)
    before, _, after = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert (before["eval_boxes"], after["eval_boxes"]) == (76, 76)
    assert after["eval_loss"] < before["eval_loss"]


def test_the_demo_reports_before_and_after(capsys):
    tiny_model().save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    main = runpy.run_path(str(EXAMPLES / "dpo_demo.py"))["main"]
    main.__globals__["MODEL"] = "tiny"
    main()
    before, after = map(float, re.findall(r"mean margin (\S+)", capsys.readouterr().out))
    assert before == 0 < after
