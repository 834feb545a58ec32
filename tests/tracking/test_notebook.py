"""The bar and the table in a real Jupyter kernel."""

import json
import os
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

from support.browser import MARKUP, opened
from truestep.tracking import notebook

SET_UP = """
import os, time
from transformers import TrainerCallback
from support.runs import trainer
from support.text import rows

class Hook(TrainerCallback):
    def __init__(self, act):
        self.act = act
    def on_step_end(self, args, state, control, **_):
        self.act(state.global_step)

def dpo(act=lambda step: None, **options):
    options |= {"eval_dataset": rows("pair", 4, seed=1), "eval_strategy": "steps", "eval_steps": 2}
    return trainer("dpo", rows("pair", 8), global_batch_size=2, callbacks=[Hook(act)], **options)
"""
CELLS = {
    "train": f"""
run = dpo(lambda step: (time.sleep(0.6), run.log({{{MARKUP!r}: 1.0}})))
run.train()
print(__import__("json").dumps(run.state.log_history))
""",
    "evaluate": "run.evaluate(rows('pair', 6, seed=2));",
    "plain": "os.mkdir('plain'); os.chdir('plain'); dpo(disable_tqdm=True).train();",
    "interrupted": """
os.mkdir('../stopped'); os.chdir('../stopped')
dpo(lambda step: step == 3 and (print('INTERRUPT', flush=True), time.sleep(2))).train()
""",
    "resumed": "print(dpo().train(resume_from_checkpoint=True).global_step)",
}


class Client(NotebookClient):
    """Keeps every version of each cell's outputs, and presses the stop button when a cell asks."""

    def process_message(self, message, cell, index):
        content = message["content"]
        if "display_data" in message["msg_type"]:
            cell.metadata.setdefault("frames", []).append(content["data"]["text/html"])
        if "INTERRUPT" in content.get("text", ""):
            os.kill(self.km.provisioner.pid, signal.SIGINT)
        return super().process_message(message, cell, index)


class Table(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.lines, self._is_in_cell = [], False
        self.feed(html)
        self.rows = [dict(zip(self.lines[0], line, strict=True)) for line in self.lines[1:]]

    def handle_starttag(self, tag, _):
        self._is_in_cell = tag in ("td", "th")
        if tag == "tr":
            self.lines.append([])
        if self._is_in_cell:
            self.lines[-1].append("")

    def handle_data(self, text):
        if self._is_in_cell:
            self.lines[-1][-1] += text


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(it) for it in (SET_UP, *CELLS.values())])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": str(folder / "cache")}
    Client(book, timeout=300, startup_timeout=300, allow_errors=True).execute(cwd=folder, env=variables)
    return SimpleNamespace(folder=folder, **dict(zip(CELLS, book.cells[1:], strict=True)))


def boards(cell):
    return [output.data["text/html"] for output in cell.outputs if output.output_type == "display_data"]


def printed(cell, stream):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


@pytest.mark.slow
def test_training_has_one_output_that_follows_the_steps_and_holds_the_logged_figures(ran):
    *_, reference, training = boards(ran.train)
    assert 'reference <progress value="12" max="12"' in reference
    assert "evaluating" not in training
    for step in range(1, 5):
        assert any(f'training <progress value="{step}" max="4"' in frame for frame in ran.train.metadata.frames)
    history = json.loads(printed(ran.train, "stdout").splitlines()[-1])
    for name in ("loss", "eval_loss", "eval_rewards/margins", MARKUP):
        shown = {int(row["step"]): row[name] for row in Table(training).rows if row[name]}
        assert shown == {row["step"]: f"{row[name]:.4g}" for row in history if name in row}
    assert list(Table(training).rows[0])[:5] == [
        "step",
        "loss",
        "eval_loss",
        "rewards/accuracies",
        "eval_rewards/accuracies",
    ]
    assert "step 4  loss" not in printed(ran.train, "stdout")
    assert "step 4  loss" in (ran.folder / "out/train.log").read_text()
    Path("cell.html").write_text(training)
    with opened("cell.html") as page:
        assert MARKUP in page.locator("th").all_text_contents()


@pytest.mark.slow
def test_an_evaluation_has_a_bar_and_leaves_its_figures(ran):
    assert any("<progress" in frame and "tokenising" not in frame for frame in ran.evaluate.metadata.frames)
    assert float(Table(boards(ran.evaluate)[-1]).rows[0]["eval_loss (other data)"]) > 0


@pytest.mark.slow
def test_disable_tqdm_gives_plain_lines(ran):
    assert boards(ran.plain) == []
    assert "step 4  loss" in printed(ran.plain, "stdout")
    assert "Layout of the model" not in printed(ran.plain, "stderr")  # which Jupyter shows in red


@pytest.mark.slow
def test_interrupting_the_kernel_saves_the_step_and_the_run_goes_on_from_there(ran):
    assert ran.interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert "Stopped after step 3, which is saved" in printed(ran.interrupted, "stdout")
    assert "stay plain text" in printed(ran.interrupted, "stderr")  # a warning
    assert 'value="3" max="4"' in boards(ran.interrupted)[-1]
    assert printed(ran.resumed, "stdout").endswith("\n4\n")
    assert [row["step"] for row in Table(boards(ran.resumed)[-1]).rows][-1] == "4"


def test_a_long_run_sends_few_updates_of_a_bounded_size(monkeypatch):
    sent = []
    monkeypatch.setattr("IPython.core.display_functions.display", lambda data, **_: sent.append(data["text/html"]))
    monkeypatch.setattr(notebook, "_SECONDS_BETWEEN_UPDATES", 3600)
    with (board := notebook.Board()).bar("training", 2000, stays=True) as advance:
        for step in range(1, 2001):
            advance(1)
            board.add_row(step, {"loss": step} | ({"eval_loss": 1} if step % 100 == 0 else {}))
    board.flush()
    assert len(sent) == 2
    assert [int(row["step"]) for row in Table(sent[-1]).rows] == [*range(1300, 2000, 100), *range(1992, 2001)]


@pytest.mark.slow
def test_ipython_in_a_terminal_is_no_notebook():
    code = "from truestep.tracking.console import *; print('found', bool(get_ipython()), is_in_a_notebook())"
    command = [sys.executable, "-m", "IPython", "--ipython-dir=.", "-c", code]
    assert "found True False" in subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
