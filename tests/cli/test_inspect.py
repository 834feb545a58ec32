import json
import re
import shutil
from pathlib import Path

import datasets
import pytest

from support.runs import trainer
from support.text import assistant, rows, tokenizer, user
from truestep.cli.main import main


@pytest.fixture
def inspect(model_folder, capsys):
    """Runs the command on a model with no weights, and returns standard output."""
    shutil.copytree(model_folder, "bare", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(data, *flags, method=(), status=0):
        if isinstance(data, list):
            Path("rows.jsonl").write_text("\n".join(map(json.dumps, data)))
        name = "rows.jsonl" if isinstance(data, list) else data
        capsys.readouterr()
        assert main(["inspect", *method, "--model", "bare", "--data", name, *flags]) == status
        return capsys.readouterr()[bool(status)]

    return run


def figure(label, screen):
    return int(re.search(rf"(?m)^ *{label} +([\d,]+)", screen)[1].replace(",", ""))


def test_json_is_the_templates_tokens_with_the_chosen_first(inspect):
    tok = tokenizer()
    lines = inspect([{"q": "why"}, {"q": "why", "chosen": "yes", "rejected": "no"}], "--json", "--on_bad_row", "skip")
    start = len(tok.apply_chat_template([user("why")], add_generation_prompt=True, return_dict=False))
    wholes = [tok.apply_chat_template([user("why"), assistant(it)], return_dict=False) for it in ("yes", "no")]
    sequences = [{"input_ids": ids, "trained": [0] * start + [1] * (len(ids) - start)} for ids in wholes]
    assert list(map(json.loads, lines.splitlines())) == [{"row": 2, "sequences": sequences}]


def test_json_marks_the_tokens_that_a_run_trains(inspect):
    data = rows("text", 9)
    lines = [json.loads(line)["sequences"][0] for line in inspect(data, "--json", "--max_length", "6").splitlines()]
    run = trainer("sft", data, max_length=6, per_device_train_batch_size=len(lines), learning_rate=0)
    losses = [
        run.model(ids := run.model.dummy_inputs["input_ids"].new_tensor([it["input_ids"]]), labels=ids).loss.item()
        for it in lines
    ]
    counts = [sum(it["trained"]) for it in lines]
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert run.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_the_screen_has_the_format_the_counts_and_examples_legible_without_colour(inspect):
    data = [
        {"Question": "why\x1b[2J [red]", "chosen": "yes", "rejected": "no"},
        {"Question": "today", "chosen": "no", "rejected": "no"},
        {"Question": "hill", "chosen": "fox " * 50, "rejected": "no"},
        {"Question": "rain " * 50, "chosen": "yes", "rejected": "no"},
    ]
    screen = inspect(data, "--max_length", "40", "--eval_data", "rows.jsonl")
    assert "Format: Question + chosen + rejected, as dialogues in the chat template, for DPO" in screen
    labels = ["Rows", "with nothing to train", "cut to max_length", "with chosen = rejected", "with a prompt in train"]
    assert [figure(label, screen) for label in labels] == [4, 1, 1, 1, 3]
    assert "why\\x1b[2J [red]<|close|>\n<|open|>assistant\n⟦yes<|close|>\n⟧" in screen
    assert "\x1b" not in screen

    sequences = [
        tuple(it["input_ids"])
        for line in inspect(data, "--max_length", "40", "--json").splitlines()
        for it in json.loads(line)["sequences"]
    ]
    prefixes = {ids[: end + 1] for ids in sequences for end in range(len(ids))}
    assert figure("saved by the tree", screen) == sum(map(len, sequences)) - len(prefixes)
    bars = re.findall(r"(?m)^ *(\d+)-(\d+) +(\d+)", screen.partition("(eval)")[0])
    assert sum(int(count) for *_, count in bars) == len(sequences)
    assert all(sum(int(low) <= len(it) <= int(high) for it in sequences) == int(count) for low, high, count in bars)


def test_the_method_is_told_by_the_columns_the_settings_or_a_word(inspect):
    data = [{"instruction": "why", "output": "fox", "chosen": "yes", "rejected": "no"}]
    Path("run.yaml").write_text("packing: true\nuse_peft: true\noutput_dir: out\n")
    assert "for DPO" in inspect(data)
    assert "for DPO" in inspect(data, "--loss_type", "hinge")
    assert "for SFT" in inspect(data, method=["sft"])
    assert "for SFT" in inspect(data, "--config", "run.yaml")
    assert "--packing is a setting of sft, and --beta one of dpo" in inspect(data, "--packing", "--beta", "1", status=2)
    assert not Path("out").exists()


def test_weights_are_shown_only_where_the_data_gives_some(inspect):
    data = [{"text": "the fox", "sample_weight": weight} for weight in (1, 0.5)]
    plain, weighted = (json.loads(line)["sequences"][0] for line in inspect(data, "--json").splitlines())
    assert ("weights" in plain, weighted["weights"][1:]) == (False, [0.5] * sum(weighted["trained"]))
    assert "The data weights the losses" in inspect(data)
    assert "The data weights the losses" not in inspect(data, "--columns", "ignore=sample_weight")


def test_data_may_be_several_files(inspect):
    for name in "abc":
        Path(f"{name}.txt").write_text(f"the {name}")
    lines = inspect("a.txt", "b.txt", "--data", "c.txt", "--json").splitlines()
    assert [json.loads(line)["row"] for line in lines] == [1, 2, 3]


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub with files that the real library loads. Records what was asked of it."""
    Path("remote").mkdir()
    for split, count in [("train", 6), ("held", 2)]:
        Path(f"remote/{split}.jsonl").write_text("\n".join(map(json.dumps, rows("messages", count))))
    asked, load = [], datasets.load_dataset

    def load_dataset(name, config, streaming):
        asked.append((name, config, streaming))
        files = {path.stem: str(path) for path in Path("remote").iterdir()}
        return load("json", data_files=files, streaming=streaming, cache_dir="downloads")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return asked


@pytest.mark.parametrize("streams", [False, True])
def test_a_hub_dataset_is_read_by_name(inspect, hub, model_folder, streams):
    flags = ["--dataset_config", "en", "--dataset_streaming", str(streams)]
    assert inspect("owner/set", *flags, "--json") == inspect("remote/train.jsonl", "--json")
    assert hub == [("owner/set", "en", streams)]
    assert "Choose one of" in inspect("owner/set", *flags, "--dataset_train_split", "dev", status=2)
    training = [
        "sft",
        "--model",
        model_folder,
        "--dataset_name",
        "owner/set",
        "--max_steps",
        "2",
        "--output_dir",
        "out",
    ]
    assert main([*training, *flags, "--dataset_test_split", "held"]) == 0
    assert "eval_loss" in Path("out/metrics.jsonl").read_text()


def test_a_mistyped_path_is_not_sent_to_the_hub(inspect, hub):
    for name in ("remote/trian", "nowhere/train.jsonl", "train"):
        assert "does not exist" in inspect(name, status=2)
    assert "is for a hub dataset" in inspect("remote/train.jsonl", "--dataset_streaming", status=2)
    assert hub == []
