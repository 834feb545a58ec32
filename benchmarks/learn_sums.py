"""SmolLM2-135M-Instruct learns by GRPO to answer "12 + 7" with "12 + 7 = 19", under truestep and under TRL.

Each model is judged by plain transformers, from its folder, on sums that it was not trained on. Each part keeps its
figures in a file, so the parts can be run at different times.
"""

import argparse
import importlib
import json
import os
import random
import re
import time
from itertools import combinations_with_replacement
from pathlib import Path
from statistics import fmean

from workloads import GROUP_SIZE, MODEL, turn

NUMBERS = range(1, 21)
HELD_OUT, PROMPTS_A_STEP, PEERS_MICRO_BATCH = 64, 4, 16
SAMPLING = {"temperature": 0.7, "max_completion_length": 13}
TOKENS_TO_JUDGE = 32
"""More than in training, so that a sum at the end of a whole sentence counts as right."""
COLOURS = {"truestep": "#08306b", "trl": "#e6550d"}
PARTS = ["before", *COLOURS]


def sum_rows():
    """Generate the rows to train on and those to hold out. If a + b is held out, b + a is not trained on either."""
    rng, pairs = random.Random(0), list(combinations_with_replacement(NUMBERS, 2))
    rng.shuffle(pairs)
    rows = [
        {"prompt": turn("system", "Answer briefly.") + turn("user", f"{a} + {b}"), "answer": a + b}
        for a, b in (rng.sample(pair, 2) for pair in pairs)
    ]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def equation(prompts, completions, **_):
    """Whether the answer is the sum that was asked for, an equals sign and a number, and no more."""
    return [
        float(bool(re.fullmatch(rf"{re.escape(prompt[-1]['content'])} = \d+\.?", completion[0]["content"])))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def right_sum(completions, answer, **_):
    """Whether the last number in the answer is the sum."""
    return [
        float(re.findall(r"\d+", completion[0]["content"])[-1:] == [str(total)])
        for completion, total in zip(completions, answer, strict=True)
    ]


def judged(folder, rows):
    """Give the shares of answers that each reward accepts, and that both do: of the likeliest, and of sampled ones."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts, answers = [row["prompt"] for row in rows], [row["answer"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")

    def shares(**options):
        torch.manual_seed(0)
        written = model.generate(**inputs, max_new_tokens=TOKENS_TO_JUDGE, **options)[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        completions = [[{"role": "assistant", "content": text}] for text in texts]
        found = {"equation": equation(prompts, completions), "right sum": right_sum(completions, answers)}
        found["both"] = list(map(min, *found.values()))
        return {"shares": {name: fmean(it) for name, it in found.items()}, "answers": texts}

    return {
        "greedy": shares(do_sample=False),
        "sampled": shares(do_sample=True, top_k=0, temperature=SAMPLING["temperature"]),
    }


def trained(library_name, rows, folder, options):
    """Train in fp32, save the model in `folder`, and give the time and each step's metrics."""
    import datasets
    import torch
    from runs import checkpointing_setting, common_settings

    library, step_size = importlib.import_module(library_name), PROMPTS_A_STEP * GROUP_SIZE
    micro_batch = step_size if library_name == "truestep" else PEERS_MICRO_BATCH
    settings = common_settings(step_size, micro_batch, "cuda" if torch.cuda.is_available() else "cpu", "fp32")
    settings |= {"num_generations": GROUP_SIZE, "shuffle_dataset": False, "disable_tqdm": True, **SAMPLING}
    settings |= {"max_steps": options.steps, "learning_rate": options.learning_rate}
    settings |= {checkpointing_setting(library.GRPOConfig): False}
    settings |= {"overwrite_output_dir": True} if library_name == "truestep" else {}
    args, rows = library.GRPOConfig(str(folder), **settings), datasets.Dataset.from_list(rows)
    started = time.perf_counter()
    trainer = library.GRPOTrainer(options.model, [equation, right_sum], args=args, train_dataset=rows)
    trainer.train()
    seconds = time.perf_counter() - started
    trainer.save_model(str(folder))
    return {"seconds": seconds, "steps": [row for row in trainer.state.log_history if "reward" in row]}


def draw(results, path):
    from matplotlib import pyplot
    from matplotlib.ticker import MaxNLocator

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = pyplot.subplots(figsize=(7.5, 2.8), layout="constrained")
    for name, label in [("trl", "TRL"), ("truestep", "truestep")]:
        curve = [row["reward"] for row in results[name]["steps"]]
        axes.plot(range(1, len(curve) + 1), curve, label=label, color=COLOURS[name], marker="o", markersize=3)
    axes.set(xlabel="step", ylabel="mean reward, of at most 2", ylim=(0, 2.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def describe(part, found):
    yield f"{part}: {len(found['steps'])} steps in {found['seconds']:.0f} s" if "steps" in found else f"{part}:"
    for way, it in found["held_out"].items():
        shares = ", ".join(f"{name} {share:.3f}" for name, share in it["shares"].items())
        yield f"  {len(it['answers'])} held-out sums, {way}: {shares}; the first answer is {it['answers'][0]!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="the others are read from their files")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/learn-sums"))
    parser.add_argument("--picture", type=Path, default=Path(__file__).parents[1] / "docs" / "reward-curves.svg")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    options.output_dir.mkdir(parents=True, exist_ok=True)

    (train, held_out), files = sum_rows(), {part: options.output_dir / f"{part}.json" for part in PARTS}
    settings = {"model": options.model, "steps": options.steps, "learning_rate": options.learning_rate, **SAMPLING}
    for part in options.parts:
        folder = options.model if part == "before" else options.output_dir / part
        found = {} if part == "before" else trained(part, train, folder, options)
        files[part].write_text(
            json.dumps({"settings": settings, **found, "held_out": judged(folder, held_out)}, indent=1)
        )

    stored = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    results = {part: found for part, found in stored.items() if found["settings"] == settings}
    for part in PARTS:
        print(*describe(part, results[part]) if part in results else [f"{part}: not run with these settings"], sep="\n")
    if results.keys() >= COLOURS.keys():
        draw(results, options.picture)


if __name__ == "__main__":
    main()
