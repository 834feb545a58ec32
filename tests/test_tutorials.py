"""The tutorials, followed as a reader would: in an empty folder, with the page's files and its commands in a shell.

The slow tests find a tiny model under the real one's name, and leave Ollama out. The real ones check each result.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from nbclient import NotebookClient

from support.models import tiny_model
from support.ollama import serving
from support.text import tokenizer

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"(?ms)(?: as `([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```")
"""A block of code, with the name that the page says to save it as."""
SECONDS = 900


@pytest.fixture(autouse=True)
def _with_this_environment_active(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)  # which would move with the tests' own XDG_CACHE_HOME


@pytest.fixture
def _with_a_tiny_model():
    tiny_model(max_position_embeddings=2048).save_pretrained(MODEL)
    tokenizer().save_pretrained(MODEL)


def download_the_data(text):
    for name in re.findall(r"\]\(([\w-]+\.(?:csv|jsonl))\)", text):
        shutil.copy(TUTORIALS / name, name)


def follow(page, ollama=None):
    """Return what each shell block printed, under the last command in it, such as `truestep eval`."""
    text, printed = (TUTORIALS / page).read_text("utf-8"), {}
    download_the_data(text)
    for name, language, code in BLOCK.findall(text):
        assert name or language in ("sh", "text", "json"), f"the page does not say what to save this as:\n{code}"
        is_ollamas = code.startswith("ollama ")
        if name:
            Path(name).write_text(code, "utf-8")
        elif language == "sh" and "pip install" not in code and (ollama or not is_ollamas):
            done = subprocess.run(
                ["bash", "-e", "-o", "pipefail", "-c", code],
                env=ollama.environment if is_ollamas else None,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                timeout=SECONDS,
            )
            print(f"$ {code}{done.stderr[-4000:]}{done.stdout}")  # Ollama's spinners fill pages
            assert done.returncode == 0
            printed[re.findall(r"\b(?:truestep|python|ollama) \S+", code)[-1]] = done.stdout.strip()
    pages = re.findall(r"`([\w/]+\.html)`", text)
    assert pages
    assert [it for it in pages if not Path(it).exists()] == []
    return printed


def run_the_notebook():
    """Return how many held-out answers it found to be one sentence, before training and after."""
    book = nbformat.read(TUTORIALS / "preferences.ipynb", as_version=4)
    download_the_data("\n".join(cell.source for cell in book.cells))
    NotebookClient(book, timeout=SECONDS).execute()
    printed = "".join(output.get("text", "") for cell in book.cells for output in cell.get("outputs", []))
    print(printed)
    before, after = map(int, re.findall(r"One sentence: (\d+) of 16", printed))
    return before, after


def compared(printed, figure):
    """Read the model's value and the baseline's from the table of `truestep eval`, where it must be called better."""
    [cells] = re.findall(rf"(?m)^ +{figure} +\d+ +(\S+) +(\S+) .* better$", printed["truestep eval"])
    return [float(it.removesuffix("%")) for it in cells]


def test_the_notebook_is_valid_and_stored_without_outputs():
    book = nbformat.read(TUTORIALS / "preferences.ipynb", as_version=4)
    nbformat.validate(book)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in book.cells)


@pytest.mark.slow
@pytest.mark.usefixtures("_with_a_tiny_model")
class TestOnATinyModel:
    def test_the_spreadsheet(self):
        assert "exact_match" in follow("spreadsheet.md")["truestep eval"]
        assert Path("support-ollama/Modelfile").exists()

    def test_preferences(self):
        assert "reward" in follow("preferences.md")["truestep eval"]

    def test_rewards(self):
        printed = follow("rewards.md")
        assert f"```text\n{printed['python my_rewards.py']}\n```" in (TUTORIALS / "rewards.md").read_text("utf-8")

    def test_the_notebook(self):
        run_the_notebook()
        assert Path("runs/brief-notebook/report.html").exists()


@pytest.mark.real
class TestAsWritten:
    """The bounds leave room for another processor's rounding."""

    def test_the_spreadsheet_ends_in_ollama(self, tmp_path_factory):
        with serving(tmp_path_factory.mktemp("ollama")) as ollama:
            printed = follow("spreadsheet.md", ollama)
        model, baseline = compared(printed, "exact_match")
        assert baseline == 0
        assert model >= 80
        answer = "Choose Forgot password on the sign-in page."
        assert printed["ollama run"] == printed["truestep chat"].splitlines()[0] == answer

    def test_preferences_make_the_answers_brief(self):
        printed = follow("preferences.md")
        model, baseline = compared(printed, "reward")
        assert baseline <= 2 / 16
        assert model >= 14 / 16
        assert re.fullmatch(r"A hammer is [^.]+\.", printed["truestep chat"])

    def test_rewards_teach_the_form(self):
        printed = follow("rewards.md")
        model, baseline = compared(printed, "reward")
        assert model >= baseline + 0.4
        model, baseline = compared(printed, "rewards/right_form")
        assert baseline <= 0.6
        assert model >= 0.9
        assert re.fullmatch(r"3 \+ 7 = \d+", printed["truestep chat"])

    def test_the_notebook_makes_the_answers_brief(self):
        before, after = run_the_notebook()
        assert before <= 2
        assert after >= 14
