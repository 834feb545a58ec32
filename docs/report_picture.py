"""Remakes `report.png`: trains SmolLM2-135M-Instruct by DPO, and takes a picture of the top of the run's report.

It needs Chromium on PATH, and takes a few minutes on a CPU.
"""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from truestep.cli.main import main

DOCS = Path(__file__).absolute().parent
JOB = """dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --run_name good-question --eval_fraction 0.25
--use_peft --learning_rate 1e-4 --per_device_train_batch_size 4 --num_train_epochs 3
--logging_steps 1 --eval_strategy steps --eval_steps 4 --save_strategy no"""


def picture_of(report):
    """Return the page down to its second row of charts."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 1200})
        page.goto(report.as_uri())
        page.wait_for_timeout(500)
        last = page.locator(".grid .card").nth(5).bounding_box()
        shot = page.screenshot(clip={"x": 0, "y": 0, "width": 1200, "height": last["y"] + last["height"] + 11})
    return Image.open(io.BytesIO(shot)).convert("RGB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if status := main(
            [*JOB.split(), "--data", str(DOCS.parent / "examples/good_question.jsonl"), "--output_dir", folder]
        ):
            raise SystemExit(status)
        picture_of(Path(folder, "report.html")).save(DOCS / "report.png", optimize=True)
