"""Check and time truestep on a GPU: the CUDA tests, the gradient errors, and the speed beside TRL."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import zipfile
from dataclasses import replace
from pathlib import Path

from gpu_check import search, summary
from gpu_check.jobs import Job, Runner
from gpu_check.shapes import SHAPES

BENCHMARKS = Path(__file__).resolve().parents[1]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that asking for a GPU does not spoil it for forked processes
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or else each job starts a pool, in which each process imports torch
    "TOKENIZERS_PARALLELISM": "false",
}
PRELOADED = [
    "truestep.trainers.sft",
    "truestep.trainers.dpo",
    "transformers.models.llama.modeling_llama",
    "torch._inductor.compile_fx",
    "peft",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
]
GRADIENT_CASES = {"SFT": ("long-sft", 6, False), "DPO": ("dialogue-pairs", 4, False), "LoRA": ("short-sft", 32, True)}
"""The shape, the rows, and whether there is an adapter."""
SHARE_FOR_CORRECTNESS = 0.3
GB_FOR_A_JOB = 6
SECONDS_FOR_A_METHOD = 60
"""A method besides SFT and DPO is timed only if so much is left."""


def parse_options():
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    add, parts = parser.add_argument, ["tests", "gradients", "speed"]
    add("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="rewritten as each part ends")
    add("--seconds", type=float, default=460, help="after which all that still runs is stopped")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--trials", type=int, default=6, help="the most settings of the peer to try on a workload")
    add("--wheels", type=Path, metavar="FOLDER", help="of pure-Python packages to use, if it is there")
    add("--config", type=Path, help="of the model; llama-1b.json unless given")
    add("--tiny", action="store_true", help="a tiny model and a few short rows, on the CPU if there is no GPU")
    return parser.parse_args()


class Check:
    def __init__(self, options, scratch, started):
        self._options, self._started = options, started
        self._runner = Runner(scratch, started + options.seconds, PRELOADED)
        self._model, self._shallow_model = str(scratch / "model"), str(scratch / "shallow-model")
        self._shapes = {name: shape.shrunk() if options.tiny else shape for name, shape in SHAPES.items()}
        self._said = set()
        self.results = {"machine": {}, "tests": {}, "gradients": {}, "speed": {}}

    def run(self):
        if self._prepare():
            self._check_correctness()
            if "speed" in self._options.parts:
                self._time_workloads()

    def _prepare(self):
        config = self._options.config or BENCHMARKS / ("llama-tiny.json" if self._options.tiny else "llama-1b.json")
        arguments = {"config_file": config.resolve(), "model": self._model, "shallow_model": self._shallow_model}
        job = Job("machine", "gpu_check.machine:prepare", arguments | {"needs_gpu": not self._options.tiny}, limit=150)
        if "error" in self._run_alone(job, self.results, "machine"):
            print("Trying again with fresh processes in place of forked ones.", flush=True)
            self._runner.stop_forking()
            self._run_alone(job, self.results, "machine")
        return "error" not in self.results["machine"]

    def _check_correctness(self):
        """Side by side, since most of their time goes to compiling, which the timed runs then find cached."""
        machine, parts = self.results["machine"], self._options.parts
        at_once = max(1, min(os.cpu_count() - 2, int(machine.get("memory_gb", 0) // GB_FOR_A_JOB)))
        limit = SHARE_FOR_CORRECTNESS * self._options.seconds
        in_bf16, in_fp32 = (self._gradient_jobs(it, limit) if "gradients" in parts else [] for it in ("bf16", "fp32"))
        count = max(1, at_once - len(in_bf16)) if "tests" in parts else 0
        tests = [
            Job(f"CUDA tests, part {part + 1}", "gpu_check.cuda_tests:run", {"part": part, "parts": count}, limit)
            for part in range(count)
        ]
        for job, found in self._runner.run([*in_bf16, *tests, *in_fp32], at_once, within=limit):
            self._record(job, found, self.results["tests" if job in tests else "gradients"], job.name)

    def _gradient_jobs(self, precision, limit):
        common = {"model": self._shallow_model, "device": self.results["machine"]["device"], "precision": precision}
        return [
            Job(
                f"{case} gradient in {precision}",
                "gpu_check.gradients:measure",
                common | {"shape": replace(self._shapes[name], step_size=rows), "has_lora": has_lora},
                limit,
            )
            for case, (name, rows, has_lora) in GRADIENT_CASES.items()
        ]

    def _time_workloads(self):
        """Each workload first gets one figure from each library. The time that is left goes to tuning the peer."""
        tried = {name: {} for name in self._options.workloads}
        for name in tried:
            shape, peer = self._shapes[name], self.results["machine"]["peer"]
            if shape.trains and self._runner.seconds_left < SECONDS_FOR_A_METHOD:
                print(f"No time is left for {name}. Run it with --parts speed --workloads {name}.", flush=True)
                continue
            runs = self.results["speed"][name] = {}
            job = Job(f"{name}, truestep", "gpu_check.speed:time_truestep", self._workload(name), limit=90)
            self._run_alone(job, runs, "truestep")
            trial = search.first_trial(peer, shape)
            while trial and not search.fastest(tried[name]) and self._runner.seconds_left > 0:
                self._try(name, trial, tried[name])
                trial = search.next_trial(tried[name], shape)
        for _ in range(self._options.trials - 1):
            for name, trials in tried.items():
                best = search.fastest(trials)
                has_time = best and trials[best]["job_seconds"] < self._runner.seconds_left
                if has_time and (trial := search.next_trial(trials, self._shapes[name])):
                    self._try(name, trial, trials)

    def _try(self, name, trial, tried):
        job = Job(f"{name}, {trial}", "gpu_check.speed:time_peer", self._workload(name) | {"trial": trial}, limit=50)
        tried[trial] = self._run_alone(job, self.results["speed"][name], str(trial))

    def _workload(self, name):
        return {"model": self._model, "shape": self._shapes[name], "device": self.results["machine"]["device"]}

    def _run_alone(self, job, section, key):
        [(_, found)] = self._runner.run([job])
        self._record(job, found, section, key)
        return found

    def _record(self, job, found, section, key):
        section[key] = found
        self.results["seconds"] = time.monotonic() - self._started
        self.save()
        # What tests make truestep say is no news of this machine.
        said = [] if "tests" in found else [it for it in found.get("said", []) if _is_about_the_path(it)]
        news = [f"> {line}" for line in dict.fromkeys(said) if line not in self._said]
        self._said.update(said)
        lines = "\n        ".join([*summary.describe(found), *news])
        print(f"{self.results['seconds']:4.0f} s  {job.name}: {lines}", flush=True)

    def save(self):
        partial = self._options.json.with_name(self._options.json.name + ".partial")
        partial.write_text(json.dumps(self.results, indent=1))
        partial.replace(self._options.json)


def _is_about_the_path(message):
    """Whether it is more than the counts that every run opens with."""
    return not any(it in message for it in ("train_dataset", "Steps: ", "pairs to score"))


def use_wheels(folder, scratch):
    """Unpacks them, after what is installed in the order of imports. Torch's filelock may be too old, so ours leads."""
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / ("leading" if wheel.name.startswith("filelock-") else "wheels"))
    sys.path[:] = [str(scratch / "leading"), *sys.path, str(scratch / "wheels")]


def main():
    started, options = time.monotonic(), parse_options()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if options.wheels:
            use_wheels(options.wheels, Path(scratch))
        sys.path[:] = map(os.path.abspath, sys.path)  # jobs run in folders of their own
        os.environ |= ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        check = Check(options, Path(scratch), started)
        check.run()
    check.results |= summary.conclude(check.results)
    check.save()
    print("", *summary.closing_lines(check.results), f"All findings are in {options.json}.", sep="\n")
    return 1 if check.results["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
