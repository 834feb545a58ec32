"""The package's shape: what is public, and which way imports run."""

import ast
import re
from pathlib import Path

import pytest

import truestep
from support.runs import trainer
from support.text import rows

ROOT = Path(__file__).parents[1]
SOURCE = Path(truestep.__file__).parent

OF_EVERY_TRAINER = {
    *("accelerator", "add_callback", "args", "close", "control", "create_model_card", "deepspeed", "end"),
    *("eval_dataset", "evaluate", "get_num_trainable_parameters", "hub_model_id", "is_deepspeed_enabled"),
    *("is_fsdp_enabled", "is_local_process_zero", "is_world_process_zero", "log", "log_metrics", "lr_scheduler"),
    *("model", "model_wrapped", "optimizer", "pop_callback", "processing_class", "push_to_hub", "remove_callback"),
    *("save_metrics", "save_model", "save_state", "state", "tokenizer", "train", "train_dataset", "verify"),
}
FOR_COLLATED_BATCHES = {
    *("compute_loss", "compute_loss_func", "compute_metrics", "data_collator", "predict"),
    "preprocess_logits_for_metrics",
}


def test_imports_run_down_the_table_in_the_docs():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("\n## ")[0]
    order = re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", table)
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.py")]
    assert set(order) == {Path(it.parts[0]).stem for it in files} - {"__init__", "__main__"}
    upwards = [
        f"{file} imports {node.module}"
        for file in files
        if (own := Path(file.parts[0]).stem) in order
        for node in ast.walk(ast.parse((SOURCE / file).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("truestep.")
        if order.index(node.module.split(".")[1]) < order.index(own)
    ]
    assert upwards == []


def test_every_public_name_is_there_and_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in truestep.__all__ if not getattr(truestep, name) or f"`{name}`" not in manual] == []
    assert set(dir(truestep)) == {*truestep.__all__, "__version__"}


@pytest.mark.parametrize(("objective", "kind"), [("any", None), ("sft", "text"), ("dpo", "pair")])
def test_a_trainer_has_these_public_names_and_no_others(objective, kind):
    """Each is a promise for all later releases."""
    run = trainer(objective, kind and rows(kind, 2))
    expected = OF_EVERY_TRAINER | (set() if objective == "dpo" else FOR_COLLATED_BATCHES)
    assert {name for name in dir(run) if not name.startswith("_")} == expected


def test_verify_gives_these_keys():
    [first, *_] = trainer("sft", rows("text", 2)).verify()
    assert list(first) == ["name", "micro_batches", "loss", "loss_gap", "gradient_gap", "same"]
