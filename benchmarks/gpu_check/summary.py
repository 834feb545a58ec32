"""The findings in words: a few lines as each part ends, and at the end the figures beside the targets."""

import operator
from collections import Counter
from functools import partial
from statistics import geometric_mean, median

from workloads import HEADLINE

from gpu_check.jobs import OUT_OF_TIME
from gpu_check.search import is_out_of_memory
from gpu_check.shapes import SHAPES
from losses import LOSS_TOLERANCE, loss_gap

FP32_TOLERANCE = 1e-4  # as in `trainer.verify`
TIMES_THE_PLAIN_ERROR = 2
LEAST_RATIOS = {"reward": 2.5, "kto": 2.0, "distillation": 2.0, "grpo": 3.0, "grpo-examples": 5.0}
_KERNELS_SHOWN = 6


def describe(found):
    """The lines for one job."""
    if "matmul_rate" in found:
        yield f"{found.get('device_name', 'CPU')}, {found['matmul_rate'] / 1e12:.3g} TFLOP/s of bf16 matmul"
        yield ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    if "why_not_trl" in found:
        yield f"The peer is a plain transformers loop, for want of TRL ({found['why_not_trl']})."
    if "gradient_error" in found:
        yield _gradient(found)
    if "tests" in found:
        yield _outcomes(found["tests"])
    if "tokens_per_second" in found:
        yield (
            f"{found['tokens_per_second']:,.0f} tokens/s, {found['peak_gb']:.1f} GB; start-up "
            f"{found['start_up_seconds']:.1f} s, warm-up {found['warm_up_seconds']:.1f} s, "
            f"compiling {found['compile_seconds']:.1f} s in all"
        )
    if sampling := found.get("sampling_seconds"):
        step = median(found["step_seconds"][-len(sampling) :])
        yield f"sampling {found['completion_tokens'][0]:,} tokens takes {median(sampling):.2f} s of a step's {step:.2f}"
    if profile := found.get("profile"):
        busy = profile["kernel_seconds"] / median(found["step_seconds"])
        yield f"a step has {profile['kernel_calls']:,} kernels, whose time is {busy:.0%} of an unprofiled step's:"
        for kernel in profile["kernels"][:_KERNELS_SHOWN]:
            share = kernel["seconds"] / profile["kernel_seconds"]
            yield f"{share:5.0%} {kernel['calls']:5} {kernel['name'].replace('at::native::', ''):.80}"
    if "error" in found:
        yield found["error"]


def conclude(results):
    """The figures of each workload that both libraries ran, the targets, and all that went wrong."""
    rate, figures = results["machine"].get("matmul_rate"), {}
    for name, runs in results["speed"].items():
        ours, peers = runs.get("truestep", {}), {key: it for key, it in runs.items() if key != "truestep"}
        ran = {key: it for key, it in peers.items() if "tokens_per_second" in it and "error" not in it}
        if "tokens_per_second" in ours:
            speed = ours["tokens_per_second"]
            figures[name] = {"tokens_per_second": speed, "peak_gb": ours["peak_gb"]}
            if "flop" in ours:
                figures[name]["share_of_matmul_rate"] = speed * ours["flop"] / ours["tokens"] / rate
        if name in figures and ran:
            best = max(ran, key=lambda key: ran[key]["tokens_per_second"])
            figures[name] |= _comparison(ours, ran[best]) | {"peer": best, "peer_trials": len(ran)}
    return {"figures": figures, "targets": _targets(figures), "faults": list(_faults(results, figures))}


def _comparison(ours, theirs):
    steps = min(len(ours["losses"]), len(theirs["losses"]))
    return {
        "ratio": ours["tokens_per_second"] / theirs["tokens_per_second"],
        "share_of_peers_memory": ours["peak_gb"] / theirs["peak_gb"],
        "loss_gap": loss_gap(ours["losses"][:steps], theirs["losses"][:steps]),
    }


def _targets(figures):
    """A target is judged only if all its workloads ran, and beside TRL where it speaks of TRL."""

    def target(text, key, names, combine, is_met):
        ran = [figures[name] for name in names if key in figures.get(name, {})]
        value = combine([it[key] for it in ran]) if ran else None
        is_fair = "TRL" not in text or all(it["peer"].startswith("trl") for it in ran)
        return {"target": text, "value": value, "is_met": is_met(value) if is_fair and len(ran) == len(names) else None}

    pairs = [name for name, workload in HEADLINE.items() if workload.method == "DPO"]
    return [
        target("geometric mean against TRL, at least 2.0", "ratio", HEADLINE, geometric_mean, lambda it: it >= 2),
        target("lowest ratio against TRL, at least 1.2", "ratio", [*HEADLINE, "16k-tokens"], min, lambda it: it >= 1.2),
        target(
            "lowest share of the matmul rate on long rows, at least 0.40",
            "share_of_matmul_rate",
            ["long-sft", "long-pairs", "16k-tokens"],
            min,
            lambda it: it >= 0.4,
        ),
        target(
            "highest share of TRL's memory on pairs, at most 0.50",
            "share_of_peers_memory",
            pairs,
            max,
            lambda it: it <= 0.5,
        ),
        *(
            target(f"{name} against TRL, at least {least}", "ratio", [name], min, partial(operator.le, least))
            for name, least in LEAST_RATIOS.items()
        ),
    ]


def _faults(results, figures):
    jobs = {"machine": results["machine"]} | results["gradients"] | results["tests"]
    yield from (f"{name}: {found['error']}" for name, found in jobs.items() if "error" in found)
    for name, found in results["gradients"].items():
        allowed = TIMES_THE_PLAIN_ERROR * found["plain_error"] if "plain_error" in found else FP32_TOLERANCE
        if "error" not in found and not found["gradient_error"] <= allowed:
            yield f"{name}: {_gradient(found)}, where {allowed:.1e} is allowed"
    for name, test in _tests(results).items():
        if test["outcome"] not in ("passed", "skipped"):
            reasons = [line for line in test.get("text", "").splitlines() if line.startswith("E ")]
            yield f"{name.rpartition('/')[2]}: {test['outcome']}. {''.join(reasons[:1])[1:].strip():.120}"
    for name, runs in results["speed"].items():
        for label, found in runs.items():
            is_excused = label != "truestep" and (is_out_of_memory(found) or OUT_OF_TIME in found.get("error", ""))
            if "error" in found and not is_excused:
                yield f"{name}, {label}: {found['error']}"
        has_a_peer = len(runs) > 1 or SHAPES[name].suits_the_plain_loop
        if name in figures and "ratio" not in figures[name] and has_a_peer:
            yield f"{name}: no run of the peer has ended"
        elif (gap := figures.get(name, {}).get("loss_gap", 0)) > LOSS_TOLERANCE["bf16"]:
            yield f"{name}: the losses differ from the peer's by {gap:.1e}"


def closing_lines(results):
    yield f"CUDA tests: {_outcomes(_tests(results))}"
    yield from (f"{name}: {_gradient(it)}" for name, it in results["gradients"].items() if "gradient_error" in it)
    yield f"\n{'':14} {'tokens/s':>9} {'matmul':>6} {'GB':>5} {'ratio':>5} {'memory':>6} {'loss gap':>8}  peer's best"
    for name, it in results["figures"].items():
        share = format(it["share_of_matmul_rate"], ".0%") if "share_of_matmul_rate" in it else "-"
        own = f"{name:14} {it['tokens_per_second']:9,.0f} {share:>6} {it['peak_gb']:5.1f}"
        if "ratio" in it:
            own += f" {it['ratio']:5.2f} {it['share_of_peers_memory']:6.0%} {it['loss_gap']:8.0e}"
            own += f"  {it['peer']} (of {it['peer_trials']})"
        yield own
    yield "\nTargets, for llama-1b.json on an H100:"
    for it in results["targets"]:
        verdict = {True: "met", False: "missed", None: "not judged"}[it["is_met"]]
        yield f"  {verdict:10} {'-' if it['value'] is None else format(it['value'], '.2f'):>5}  {it['target']}"
    yield "\nFaults:" if results["faults"] else "\nNo faults."
    yield from (f"  {fault}" for fault in results["faults"])


def _tests(results):
    return {name: test for found in results["tests"].values() for name, test in found.get("tests", {}).items()}


def _outcomes(tests):
    counts = Counter(test["outcome"] for test in tests.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none"


def _gradient(found):
    beside = f", plain bf16 {found['plain_error']:.1e}" if "plain_error" in found else ""
    return f"error {found['gradient_error']:.1e}{beside}"
