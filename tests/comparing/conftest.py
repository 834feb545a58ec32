import json
from pathlib import Path

import pytest

from support.models import tiny_model
from support.text import tokenizer
from truestep.cli.main import main


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    """Another model with the tokenizer of `model_folder`."""
    folder = tmp_path_factory.mktemp("other-llama")
    tiny_model("llama", seed=1).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def evaluate(capsys):
    """Runs the command with --json, on a file or on rows. Gives its lines and its standard error."""

    def run(model, data, *flags, status=0):
        if isinstance(data, list):
            Path("eval.jsonl").write_text("\n".join(map(json.dumps, data)))
        capsys.readouterr()
        name = "eval.jsonl" if isinstance(data, list) else data
        found = main(["eval", "--model", str(model), "--data", name, "--json", *map(str, flags)])
        out, err = capsys.readouterr()
        assert found == status, err
        return list(map(json.loads, out.splitlines())), err

    return run


@pytest.fixture
def train(model_folder):
    """Takes one step on rows, or on a file."""

    def run(method, data, *flags, model=model_folder, folder="run"):
        if isinstance(data, list):
            Path("train.jsonl").write_text("\n".join(map(json.dumps, data)))
        given = ["--model", model, "--data", "train.jsonl" if isinstance(data, list) else data, "--output_dir", folder]
        assert main([method, *given, "--max_steps", "1", "--bf16", "false", *map(str, flags)]) == 0
        return folder

    return run
