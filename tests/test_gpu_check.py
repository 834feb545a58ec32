"""`make gpu-check` on a CPU, so that minutes on a GPU are not lost to a typo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_check import search, summary
from gpu_check.search import Trial
from gpu_check.shapes import SHAPES, steps_of

from truestep.scoring.tree import build_tree

ROOT = Path(__file__).parents[1]
OPTIONAL = ["bitsandbytes", "flash_attn", "mlflow", "openpyxl", "playwright", "pydantic", "wandb"]
NOT_INSTALLED = """
import sys
from importlib.metadata import Distribution

sys.modules.update(dict.fromkeys({libraries!r}))
from_name = Distribution.from_name
Distribution.from_name = lambda name: from_name(name.replace("truestep", "truestep-is-not-installed"))
"""


def gpu_check(flags, without):
    """Its findings, on a machine that lacks those libraries and where truestep is not installed."""
    Path("sitecustomize.py").write_text(NOT_INSTALLED.format(libraries=without))
    found = Path("found.json").resolve()
    variables = [f"PYTHON={sys.executable}", f"GPU_CHECK_JSON={found}", f"GPU_CHECK_FLAGS=--tiny --seconds 400 {flags}"]
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        ["make", "-C", ROOT, "gpu-check", *variables], env=environment, capture_output=True, text=True, timeout=420
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Layout of the model: tree" in done.stdout
    return json.loads(found.read_text())


@pytest.mark.slow
def test_every_part_runs_without_trl():
    results = gpu_check("--workloads dialogue-pairs 16k-tokens --trials 1", [*OPTIONAL, "datasets", "trl"])
    assert {test["outcome"] for it in results["tests"].values() for test in it["tests"].values()} == {"skipped"}
    errors = {name: it["gradient_error"] for name, it in results["gradients"].items()}
    for case in ("SFT", "DPO", "LoRA"):
        assert errors[f"{case} gradient in fp32"] < 1e-5 < errors[f"{case} gradient in bf16"]
    assert [it["peer"].partition(",")[0] for it in results["figures"].values()] == ["plain", "plain"]
    assert all(it["loss_gap"] < 1e-3 for it in results["figures"].values())


@pytest.mark.slow
def test_trl_is_tuned_and_has_the_same_losses():
    results = gpu_check("--parts speed --workloads short-pairs short-sft --trials 2", OPTIONAL)
    figures = results["figures"].values()
    assert [(it["peer"].partition(",")[0], it["peer_trials"]) for it in figures] == [("trl", 2), ("trl", 2)]
    assert all(it["loss_gap"] < 1e-3 for it in figures)
    pairs = results["speed"]["short-pairs"]["truestep"]
    assert pairs["reference_seconds"] > 0
    assert pairs["profile"]["kernels"]
    assert [it["is_met"] for it in results["targets"]] == [None] * 9  # as workloads are missing


@pytest.mark.slow
def test_the_further_methods_are_timed_beside_trl():
    results = gpu_check("--parts speed --workloads reward kto distillation --trials 2", OPTIONAL)
    assert [it["peer_trials"] for it in results["figures"].values()] == [2, 2, 2]
    assert all(it["loss_gap"] < 1e-3 for it in results["figures"].values())
    assert results["speed"]["kto"]["truestep"]["reference_seconds"] > 0
    assert None not in [it["is_met"] for it in results["targets"][4:7]]


@pytest.mark.slow
def test_grpo_is_timed_beside_trl_on_as_many_sampled_tokens():
    results = gpu_check("--parts speed --workloads grpo --trials 2", OPTIONAL)
    runs = results["speed"]["grpo"]
    assert [label.partition(",")[0] for label in runs] == ["truestep", "trl", "trl"]
    for run in runs.values():
        assert run["completion_tokens"] == [4 * 8 * 16] * 7
        assert all(0 < part < step for part, step in zip(run["sampling_seconds"], run["step_seconds"][2:], strict=True))
    assert results["targets"][7]["is_met"] is not None


PARTS = """
import os, signal, time

def work(report, how):
    report(began=True)
    {"hangs": lambda: time.sleep(600), "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL), "raises": lambda: 1 / 0,
     "ends": lambda: None}[how]()
"""
DRIVER = """
import json, time
from gpu_check.jobs import Job, Runner

def jobs(*hows):
    return [Job(how, "parts:work", {"how": how}, limit=5 if how == "hangs" else 60) for how in hows]

ran = Runner(".", time.monotonic() + 100, []).run(jobs("hangs", "crashes", "raises", "ends"), at_once=2)
late = Runner(".", time.monotonic(), []).run(jobs("ends"))
print(json.dumps([{job.name: found for job, found in it} for it in (ran, late)]))
"""


def test_a_part_that_fails_keeps_its_findings_and_stops_no_other():
    Path("parts.py").write_text(PARTS)
    environment = os.environ | {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{ROOT / 'benchmarks'}"}
    ran, late = json.loads(subprocess.check_output([sys.executable, "-c", DRIVER], env=environment, timeout=120))
    assert {name: found.get("error") for name, found in ran.items()} == {
        "hangs": "out of time",
        "crashes": "ended with status -9",
        "raises": "ZeroDivisionError: division by zero",
        "ends": None,
    }
    assert all(found["began"] for found in ran.values())
    assert "parts.py" in ran["hangs"]["log"]
    assert late == {"ends": {"error": "out of time: not started"}}


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (lambda it: it.micro_batch if it.micro_batch <= 64 else "CUDA out of memory.", Trial("trl", 64)),
        (lambda it: 1 / it.micro_batch + it.cudnn, Trial("trl", 1, cudnn=True)),
        (lambda it: 1 + it.padding_free, Trial("trl", 32, padding_free=True)),
        (lambda it: 1 if it.checkpointing else "CUBLAS_STATUS_ALLOC_FAILED", Trial("trl", 1, checkpointing=True)),
        (lambda it: 1 if it.library == "plain" else "TypeError", Trial("plain", 32)),
    ],
)
def test_the_search_finds_the_peers_best(outcome, expected):
    shape, tried = SHAPES["long-sft"], {}
    trial = search.first_trial("trl", shape)
    while trial:
        tried[trial] = {"error" if isinstance(outcome(trial), str) else "tokens_per_second": outcome(trial)}
        trial = search.next_trial(tried, shape)
    assert search.fastest(tried) == expected


@pytest.mark.parametrize(
    ("name", "tokens_a_row", "times_the_tree"),
    [  # of the real rows
        ("short-pairs", 120, 2.59),
        ("dialogue-pairs", 423, 1.72),
        ("long-pairs", 883, 1.39),
        ("short-sft", 58, 1.93),
        ("long-sft", 218, 1.13),
        ("16k-tokens", 16_384, 1),
    ],
)
def test_the_rows_have_the_shapes_of_the_real_ones(name, tokens_a_row, times_the_tree):
    [rows] = steps_of(SHAPES[name], 1)
    tokens = sum(row.tokens for row in rows)
    tree = build_tree([np.array(row.prompt + answer, dtype=np.int32) for row in rows for answer in row.answers])
    assert (tokens / len(rows), tokens / len(tree)) == pytest.approx((tokens_a_row, times_the_tree), rel=0.05)


def test_wrong_results_are_faults_and_a_peer_that_does_not_fit_is_none():
    run = {"tokens_per_second": 2.0, "flop": 1, "tokens": 1, "peak_gb": 1.0, "losses": [1.0, 1.0]}
    peers = {"trl, 1": run | {"losses": [1.0, float("nan")]}, "trl, 2": {"error": "CUDA out of memory."}}
    results = {
        "machine": {"matmul_rate": 4.0},
        "gradients": {
            "fp32": {"gradient_error": 1e-3},
            "near": {"gradient_error": 1e-2, "plain_error": 1e-2},
            "far": {"gradient_error": 3e-2, "plain_error": 1e-2},
        },
        "tests": {"part": {"tests": {"hung": {"outcome": "unfinished"}, "good": {"outcome": "passed"}}}},
        "speed": {"long-sft": {"truestep": run, **peers}, "short-sft": {"truestep": {"error": "out of time"}}},
    }
    results |= summary.conclude(results)
    faults = [fault.partition(":")[0] for fault in results["faults"]]
    assert faults == ["fp32", "far", "hung", "long-sft", "short-sft, truestep"]
    assert "Faults:" in "".join(summary.closing_lines(results))
