"""Object detection with a tiny YOLOS, on drawn pictures that each hold another number of boxes.

python examples/detect_objects.py
torchrun --nproc_per_node 2 examples/detect_objects.py
"""

import argparse
import random

import torch
from transformers import EvalPrediction, YolosConfig, YolosForObjectDetection, set_seed

from truestep import Trainer, TrainingArguments

SIZE, SIDE = 32, 8
COLOURS = ["red", "green", "blue"]


def picture(rng: random.Random) -> dict:
    """One to three squares, each of its own colour. A box is its centre, width and height, as shares of the picture."""
    pixels, boxes = torch.zeros(3, SIZE, SIZE), []
    colours = rng.sample(range(len(COLOURS)), rng.randint(1, 3))
    for colour in colours:
        x, y = rng.randrange(SIZE - SIDE), rng.randrange(SIZE - SIDE)
        pixels[colour, y : y + SIDE, x : x + SIDE] = 1
        boxes.append([x + SIDE / 2, y + SIDE / 2, SIDE, SIDE])
    return {
        "pixel_values": pixels,
        "labels": {"class_labels": torch.tensor(colours), "boxes": torch.tensor(boxes) / SIZE},
    }


def collate(rows: list[dict]) -> dict:
    return {
        "pixel_values": torch.stack([row["pixel_values"] for row in rows]),
        "labels": [row["labels"] for row in rows],
    }


def compute_metrics(results: EvalPrediction) -> dict:
    """With `eval_use_gather_object`, both lists have an entry for each picture, whatever the number of processes."""
    distances = []
    for output, truth in zip(results.predictions, results.label_ids, strict=True):
        likeliest = output["logits"].softmax(dim=-1)[:, truth["class_labels"]].argmax(dim=0)
        distances += (SIZE * (output["pred_boxes"][likeliest] - truth["boxes"]))[:, :2].norm(dim=-1).tolist()
    return {"boxes": len(distances), "pixels_off": sum(distances) / len(distances)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output_dir", default="out/detector")
    options = parser.parse_args()

    set_seed(0)
    config = YolosConfig(
        image_size=[SIZE, SIZE],
        patch_size=4,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_detection_tokens=4,
        initializer_range=0.1,
        id2label=dict(enumerate(COLOURS)),
    )
    rng = random.Random(0)
    trainer = Trainer(
        YolosForObjectDetection(config),
        TrainingArguments(
            options.output_dir,
            overwrite_output_dir=True,
            max_steps=options.steps,
            global_batch_size=16,
            learning_rate=2e-3,
            logging_steps=100,
            save_strategy="no",
            eval_on_start=True,
            eval_use_gather_object=True,
        ),
        data_collator=collate,
        train_dataset=[picture(rng) for _ in range(2000)],
        eval_dataset=[picture(rng) for _ in range(37)],
        compute_metrics=compute_metrics,
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


if __name__ == "__main__":
    main()
