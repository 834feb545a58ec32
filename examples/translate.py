"""Fine-tune an encoder-decoder to translate, from JSON Lines of the form {"translation": {"en": ..., "ro": ...}}."""

import argparse
import json
from collections import Counter

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from truestep import Trainer, TrainingArguments


def word_f1(found, wanted):
    found, wanted = Counter(found.split()), Counter(wanted.split())
    return 2 * (found & wanted).total() / max(found.total() + wanted.total(), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--languages", nargs=2, default=["en", "ro"], metavar=("FROM", "TO"))
    parser.add_argument("--prefix", default="translate English to Romanian: ")
    parser.add_argument("--output_dir", default="runs/translator")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
    source, target = options.languages

    def encode(path):
        with open(path, encoding="utf-8") as file:
            pairs = [json.loads(line)["translation"] for line in file]
        return [tokenizer(options.prefix + pair[source], text_target=pair[target], truncation=True) for pair in pairs]

    def judge(prediction):
        found, wanted = (
            [tokenizer.decode(row[row >= 0], skip_special_tokens=True) for row in rows] for rows in prediction
        )
        return {"word_f1": sum(map(word_f1, found, wanted)) / len(wanted)}

    args = TrainingArguments(
        options.output_dir,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        predict_with_generate=True,
        generation_max_length=96,
        save_strategy="no",
    )
    collator = DataCollatorForSeq2Seq(tokenizer, model)
    trainer = Trainer(
        model, args, collator, encode(options.train), encode(options.test), tokenizer, compute_metrics=judge
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
