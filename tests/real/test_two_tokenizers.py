"""`truestep eval` of two real models with different tokenizers, against plain transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from truestep.cli.main import main

MODEL, BASELINE = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
ROWS = [("The capital of France is", " Paris."), ("Question: what is 12 + 30?\nAnswer:", " 42, naïvely.")]

pytestmark = pytest.mark.real


def test_bits_per_byte_and_greedy_answers(capsys):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": a, "completion": b}) for a, b in ROWS))
    flags = ["--model", MODEL, "--baseline", BASELINE, "--data", "rows.jsonl", "--max_new_tokens", "8", "--json"]
    assert main(["eval", *flags]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    for prefix, name in ("", MODEL), ("baseline_", BASELINE):
        model, tok = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            AutoTokenizer.from_pretrained(name),
        )
        for line, (prompt, answer) in zip(lines, ROWS, strict=True):
            asked, ids = (tok(it, return_tensors="pt").input_ids for it in (prompt, prompt + answer + tok.eos_token))
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < (start := asked.shape[1]), -100)
            bits = model(ids, labels=labels).loss.item() * (ids.shape[1] - start) / math.log(2)
            assert line[f"{prefix}bits_per_byte"] == pytest.approx(bits / len(answer.encode()), rel=1e-4)
            written = model.generate(asked, max_new_tokens=8, do_sample=False, pad_token_id=tok.eos_token_id)
            assert line[f"{prefix}answer"] == tok.decode(written[0, start:], skip_special_tokens=True)
