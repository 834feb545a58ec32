"""Time and memory of preparing chat rows: a first start, a second one, and TRL's. The rows are model-written.

    python benchmarks/preparing_data.py --rows 100000 --kinds jsonl csv parquet --trl

Each figure is of building a trainer around a tiny model in a fresh process, from after the imports.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "the quiet river runs past an old mill where people once brought grain to be ground into flour and today visitors "
    "ask why water wheels turn so slowly while children count ducks under a stone bridge near town"
)


def rows(count, exchanges):
    rng, words = random.Random(0), PROSE.split()
    for _ in range(count):
        turns = [("user", 8, 24), ("assistant", 16, 64)] * exchanges
        yield [{"role": role, "content": " ".join(rng.choices(words, k=rng.randint(*span)))} for role, *span in turns]


def write(path, dialogues):
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))})
        with pq.ParquetWriter(path, schema) as writer:
            while group := list(islice(dialogues, 100_000)):
                writer.write_table(pa.table({"messages": group}, schema))
        return
    with open(path, "w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["messages"])
            csv.writer(file).writerows([json.dumps(dialogue)] for dialogue in dialogues)
        else:
            file.writelines(json.dumps({"messages": dialogue}) + "\n" for dialogue in dialogues)


def megabytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def measure(library_name, path):
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    library = __import__(library_name)
    trainer_class = library.SFTTrainer
    datasets.disable_progress_bars()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes))
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    before, started, cpu_started = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    data = path if library_name == "truestep" else datasets.load_dataset("json", data_files=path, split="train")
    args = library.SFTConfig(str(Path(path).with_name("out")), use_cpu=True, bf16=False, report_to="none")
    trainer_class(model, args=args, train_dataset=data, processing_class=tokenizer)
    figures = time.perf_counter() - started, time.process_time() - cpu_started, megabytes("VmHWM") - before
    print("{:.1f} s | {:.1f} s | {:.0f} MB".format(*figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000])
    parser.add_argument("--kinds", nargs="+", choices=["jsonl", "csv", "parquet"], default=["jsonl"])
    parser.add_argument("--exchanges", type=int, default=1, help="questions and answers in a row")
    parser.add_argument("--trl", action="store_true", help="also time TRL on the JSONL file")
    parser.add_argument("--threads", action="store_true", help="let the tokenizer use every core")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)

    print("| Rows | File | Start | Wall | CPU | Peak memory above the imports |\n|---|---|---|---|---|---|")
    for count in options.rows:
        for kind in options.kinds:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"rows.{kind}"), rows(count, options.exchanges))
                variables = os.environ | {
                    "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
                    "HF_DATASETS_CACHE": folder,
                    "XDG_CACHE_HOME": folder,
                    "HF_HUB_DISABLE_TELEMETRY": "1",
                    "TOKENIZERS_PARALLELISM": str(options.threads).lower(),
                }
                starts = {"first": "truestep", "second": "truestep"}
                for start, library in (starts | ({"TRL": "trl"} if options.trl and kind == "jsonl" else {})).items():
                    command = [sys.executable, __file__, "--measure", library, str(path)]
                    done = subprocess.run(command, env=variables, capture_output=True, text=True)
                    if done.returncode:
                        sys.exit(done.stderr)
                    size = f"{kind}, {path.stat().st_size / 2**20:.0f} MB"
                    print(f"| {count:,} | {size} | {start} | {done.stdout.splitlines()[-1]} |", flush=True)
    return None


if __name__ == "__main__":
    main()
