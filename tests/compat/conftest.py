import json
from pathlib import Path

import accelerate
import datasets
import pytest

from support.text import rows


@pytest.fixture(autouse=True)
def _offline_and_without_accelerate(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(accelerate.PartialState, "_shared_state", {})


@pytest.fixture
def dataset_folder():
    """Writes a folder with a train and a test split, as `datasets` lays one out."""

    def write(kind, name="set", train=8, test=3):
        Path(name).mkdir()
        for seed, (split, count) in enumerate({"train": train, "test": test}.items()):
            Path(name, f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows(kind, count, seed + len(name)))))
        return name

    return write
