"""Draw the README's picture: one run of SFT, split in three ways."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from workloads import MODEL

FLAGS = "--global_batch_size 16 --max_steps 20 --learning_rate 1e-4 --bf16 false --logging_steps 1 --save_strategy no"
SPLITS = {  # the processes, the tokens of a micro-batch (which holds at least a row), and how the curve is drawn
    "16 rows at once": (1, 100_000, {"color": "#9ecae1", "linewidth": 8}),
    "1 row, 16 times": (1, 1, {"color": "#08306b", "linewidth": 1.5}),
    "2 processes": (2, 100_000, {"color": "#e6550d", "linestyle": "", "marker": "o", "markersize": 4}),
}


def losses(data, processes, tokens):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] * (processes > 1)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", MODEL, "--data", data / "rasbt_instruction-data.json", "--output_dir", folder]
        flags += [*FLAGS.split(), "--max_tokens_per_micro_batch", str(tokens)]
        subprocess.run([sys.executable, *launcher, "-m", "truestep", "sft", *flags], check=True)
        log = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return np.array([row["loss"] for row in log if "loss" in row])


def draw(curves, path):
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = pyplot.subplots(figsize=(7.5, 2.8), layout="constrained")
    for name, curve in curves.items():
        axes.plot(range(1, len(curve) + 1), curve, label=name, **SPLITS[name][-1])
    axes.set(xlabel="step", ylabel="training loss", xticks=[1, 5, 10, 15, 20])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with rasbt_instruction-data.json")
    parser.add_argument("--picture", type=Path, default=Path(__file__).parents[1] / "docs" / "loss-curves.svg")
    options = parser.parse_args()
    curves = {name: losses(options.data, processes, tokens) for name, (processes, tokens, _) in SPLITS.items()}
    print(f"The losses of a step differ by at most {np.ptp(list(curves.values()), axis=0).max():.1e}.")
    draw(curves, options.picture)


if __name__ == "__main__":
    main()
