"""Teach SmolLM2-135M-Instruct to open its answers with "Good question!", by DPO on 48 pairs.

The pairs in `good_question.jsonl` are model-written. Their two answers differ only in that opening.
"""

import json
from pathlib import Path

from truestep import DPOConfig, DPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT_DIR = "runs/demo"


def report(when, trainer, held_out):
    metrics = trainer.evaluate()
    tokenizer, model = trainer.processing_class, trainer.model
    questions = [row["instruction"] for row in held_out[:3]]
    prompts = tokenizer.apply_chat_template(
        [[{"role": "user", "content": question}] for question in questions],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    ).to(model.device)
    generated = model.generate(**prompts, max_new_tokens=32, do_sample=False)[:, prompts["input_ids"].shape[1] :]

    accuracy, margin = metrics["eval_rewards/accuracies"], metrics["eval_rewards/margins"]
    print(f"\n{when}: held-out reward accuracy {accuracy:.2f}, mean margin {margin:.2f}")
    for question, answer in zip(questions, tokenizer.batch_decode(generated, skip_special_tokens=True), strict=True):
        print(f"  {question}\n    {answer!r}")
    print(flush=True)


def main():
    lines = Path(__file__).with_name("good_question.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    pairs, held_out = rows[:48], rows[48:]
    args = DPOConfig(
        OUTPUT_DIR,
        overwrite_output_dir=True,
        per_device_train_batch_size=4,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        logging_steps=4,
        save_strategy="no",
    )
    trainer = DPOTrainer(MODEL, args=args, train_dataset=pairs, eval_dataset=held_out)

    report("Before (the model is its own reference, so every pair is a tie but for rounding)", trainer, held_out)
    trainer.train()
    trainer.save_model()
    report("After", trainer, held_out)


if __name__ == "__main__":
    main()
