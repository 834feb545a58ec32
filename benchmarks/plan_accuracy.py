"""Compares `truestep plan` with the real command on the benchmark's workloads, and fails past 20% or 30%.

    python benchmarks/plan_accuracy.py DATA_FOLDER [--workloads short-sft ...] [-- more flags for both commands]

Each command has a fresh process and cold caches. Time is the whole command's. Memory is the process's peak of resident
memory on a CPU, and the peak of its tensors on a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import HEADLINE, MAX_LENGTH, MODEL, TEACHER, WORKLOADS

MOST_ERROR = {"memory": 0.2, "time": 0.3}
MEASURED = """
import sys
from truestep.__main__ import run
status = run()
from runs import peak_gb, torch
print(peak_gb("cuda" if torch.cuda.is_initialized() else "cpu") * 2**30)
sys.exit(status)
"""


def flags_of(workload, data, tokenizer, folder):
    (file := folder / "rows.json").write_text(json.dumps(workload.read(data, tokenizer)))
    method = {"Distillation": "distill"}.get(workload.method, workload.method.lower())
    flags = f"{method} --model {MODEL} --num_train_epochs 1 --per_device_train_batch_size {workload.step_size}"
    flags += (
        " --reward_funcs length(40) --max_completion_length 64" if method == "grpo" else f" --max_length {MAX_LENGTH}"
    )
    flags += f" --teacher_model {TEACHER}" * (method == "distill")
    flags += " --use_peft --lora_target_modules all-linear" * workload.lora
    return [*flags.split(), "--data", str(file), "--output_dir", str(folder / "run")]


def output_of(arguments, cache):
    """Gives the last line that a command prints, and its seconds."""
    hub = os.environ.get("HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
    variables = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": str(hub)}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=variables, cwd=Path(__file__).parent, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started


def compared(name, flags, folder):
    plan, planning = output_of(["-m", "truestep", "plan", *flags, "--json"], folder / "cache-of-the-plan")
    peak, seconds = output_of(["-c", MEASURED, *flags], folder / "cache")
    logged = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    steps, tokens = (max(row.get(key, 0) for row in logged) for key in ("step", "num_tokens"))
    errors = {"memory": plan["peak_bytes"] / peak - 1, "time": plan["seconds"] / seconds - 1}
    cells = [
        f"{name} | {plan['steps']}, {steps} | {plan['tokens']:,}, {tokens:,}",
        f"{plan['peak_bytes'] / 1e9:.2f}, {peak / 1e9:.2f} | {errors['memory']:+.0%}",
        f"{plan['seconds']:.0f}, {seconds:.0f} | {errors['time']:+.0%} | {planning:.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    has_tokens = plan["tokens"] == tokens if plan["tokens_are"] == "exact" else plan["tokens"] >= tokens
    return plan["steps"] == steps and has_tokens and all(abs(errors[it]) <= most for it, most in MOST_ERROR.items())


def main():
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(HEADLINE), metavar="NAME")
    parser.add_argument("more", nargs="*")
    given, tokenizer, verdicts = parser.parse_intermixed_args(), AutoTokenizer.from_pretrained(MODEL), []
    print("| Workload | Steps: plan, run | Tokens | Peak in GB | Error | Seconds | Error | Seconds to plan |")
    print("|---" * 8 + "|", flush=True)
    for name in given.workloads:
        with tempfile.TemporaryDirectory() as folder:
            flags = flags_of(WORKLOADS[name], given.data, tokenizer, Path(folder))
            verdicts.append(compared(name, [*flags, *given.more], Path(folder)))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
