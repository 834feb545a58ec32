"""Fine-tune an encoder to classify texts, from two CSV files that have a text and a label column."""

import argparse
import csv

from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from truestep import Trainer, TrainingArguments


def read(path, text_column, label_column):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [(row[text_column], row[label_column]) for row in csv.DictReader(file)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--columns", nargs=2, default=["text", "category"], metavar=("TEXT", "LABEL"))
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--output_dir", default="runs/classifier")
    options = parser.parse_args()

    train, test = (read(path, *options.columns) for path in (options.train, options.test))
    classes = {label: number for number, label in enumerate(sorted({label for _, label in train + test}))}
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    set_seed(42)  # for the new head
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, label2id=classes, id2label=dict(enumerate(classes))
    )

    def encode(pairs):
        return [{**tokenizer(text, truncation=True), "label": classes[label]} for text, label in pairs]

    args = TrainingArguments(
        options.output_dir,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        num_train_epochs=options.epochs,
        learning_rate=3e-4,
        warmup_steps=0.08,
        eval_strategy="epoch",
        save_strategy="no",
    )
    trainer = Trainer(model, args, None, encode(train), encode(test), tokenizer, compute_metrics=accuracy)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
