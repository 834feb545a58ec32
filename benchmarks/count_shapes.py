"""SmolVLM-256M-Instruct learns to count drawn shapes. It is judged by what it generates for unseen pictures."""

import argparse
import random
import re
import time
from pathlib import Path

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many shapes are there? Answer with a number."
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
MOST, CELLS, CELL = 6, 4, 64
PIXELS_A_TOKEN = 64  # along each side: a patch has 16, and 4 by 4 patches make a token


def drawn(count, rng):
    """Draw shapes in distinct cells of a grid, so that none hides another."""
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    draw = ImageDraw.Draw(image)
    for cell in rng.sample(range(CELLS * CELLS), count):
        radius = rng.randint(14, 24)
        x, y = (it * CELL + rng.randint(radius + 4, CELL - radius - 4) for it in divmod(cell, CELLS))
        draw.regular_polygon((x, y, radius), rng.choice([3, 4, 40]), rng.randrange(360), rng.choice(COLOURS))
    return image


def shape_rows(count, seed, *, pairs=False):
    """Generate rows in which each number of shapes is equally common. A pair's rejected answer is off by one."""
    rng, rows = random.Random(seed), []
    for number in (1 + place % MOST for place in range(count)):
        answers = {"chosen": number, "rejected": number + rng.choice([-1, 1])} if pairs else {"completion": number}
        turns = {name: [{"role": "assistant", "content": f"{it}."}] for name, it in answers.items()}
        rows.append({"images": [drawn(number, rng)], "prompt": [{"role": "user", "content": QUESTION}], **turns})
    return rows


def one_tile_processor(side=512):
    """Load the processor, and have it make one tile of a picture in place of 17. The model is used to sides of 512."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL)
    images, processor.image_seq_len = processor.image_processor, (side // PIXELS_A_TOKEN) ** 2
    images.do_image_splitting, images.size, images.max_image_size = False, *[{"longest_edge": side}] * 2
    return processor


def accuracy(model, processor, rows):
    """Take the first number in each answer, in digits or in words, so that a sentence can be right too."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt, right = processor.apply_chat_template(question, add_generation_prompt=True), 0
    for some in (rows[start : start + 12] for start in range(0, len(rows), 12)):
        inputs = processor([row["images"] for row in some], [prompt] * len(some), return_tensors="pt").to(model.device)
        written = model.eval().generate(**inputs, max_new_tokens=8, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        for row, answer in zip(some, processor.batch_decode(written, skip_special_tokens=True), strict=True):
            number = int(row["completion"][0]["content"].removesuffix("."))
            found = re.search(rf"\b(\d+|{'|'.join(WORDS)})\b", answer.lower())
            right += bool(found) and found[1] in (str(number), WORDS[number])
    return right / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=240, help="to train on")
    parser.add_argument("--held_out", type=int, default=60)
    parser.add_argument("--side", type=int, default=256, help="of the tile in pixels; 512 takes four times as long")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/count-shapes"))
    options = parser.parse_args()
    from truestep import SFTConfig, SFTTrainer

    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "warmup_steps": 2, "logging_steps": 2}
    settings |= {"freeze_vision_tower": True, "save_strategy": "no", "overwrite_output_dir": True}
    args = SFTConfig(str(options.output_dir), learning_rate=options.learning_rate, **settings)
    processor, held_out = one_tile_processor(options.side), shape_rows(options.held_out, seed=1)
    trainer = SFTTrainer(MODEL, args, train_dataset=shape_rows(options.rows, seed=0), processing_class=processor)
    before, started = accuracy(trainer.model, processor, held_out), time.perf_counter()
    steps = trainer.train().global_step
    print(f"sft: {options.rows} pictures of 1 to {MOST} shapes, {steps} steps, {time.perf_counter() - started:.0f} s")
    after = accuracy(trainer.model, processor, held_out)
    print(
        f"  held-out accuracy ({len(held_out)} pictures, chance {1 / MOST:.3f}): {before:.3f} before, {after:.3f} after"
    )


if __name__ == "__main__":
    main()
