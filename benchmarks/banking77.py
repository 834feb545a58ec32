"""Train a classifier on all of BANKING77 with truestep's Trainer and with transformers', each in a fresh process."""

import argparse
import csv
import importlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workloads import ENCODER

SETTINGS = {
    "num_train_epochs": 4,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "learning_rate": 3e-4,
    "warmup_steps": 100,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def run(library_name, data, settings):
    """The test accuracy, and the seconds from building the trainer to the end of training."""
    import transformers

    library, tokenizer = importlib.import_module(library_name), transformers.AutoTokenizer.from_pretrained(ENCODER)
    tables = [read(data / f"banking77_{split}.csv") for split in ("train", "test")]
    classes = sorted({row["category"] for row in tables[0]})
    train, test = ([{**tokenizer(row["text"]), "label": classes.index(row["category"])} for row in it] for it in tables)
    transformers.set_seed(42)  # for the new head
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(classes))
    trainer_class = library.Trainer  # a lazy import, which belongs outside the timing
    with tempfile.TemporaryDirectory() as folder:
        args, started = library.TrainingArguments(folder, **settings), time.perf_counter()
        trainer = trainer_class(model, args, None, train, test, tokenizer, compute_metrics=accuracy)
        trainer.train()
        seconds = time.perf_counter() - started
        return trainer.evaluate()["eval_accuracy"], seconds


def main():
    libraries = ["truestep", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with banking77_train.csv and banking77_test.csv")
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    options = parser.parse_args()
    for library in options.libraries:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            share, seconds = fresh.submit(run, library, options.data, SETTINGS).result()
        print(f"{library}: test accuracy {share:.2%}, trained in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
