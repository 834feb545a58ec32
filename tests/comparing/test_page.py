"""The page and the terminal of `truestep eval`."""

import json
from pathlib import Path

import pytest

from support.browser import MARKUP, opened
from support.text import assistant, rows, user
from truestep.cli.main import main

HOSTILE = f"{MARKUP}</div>\x1b[2J\x9b&amp;"
SPELT_OUT = f"{MARKUP}</div>\\x1b[2J\\x9b&amp;"


def test_text_stays_text_in_the_page_and_the_terminal(model_folder, other_folder, capsys):
    data = [{"messages": [user(f"\x1b]0;a\x07{HOSTILE}"), assistant(HOSTILE)], HOSTILE: "unused"}]
    (file := Path("<img src=x onerror=window.ran=1>\x1b[2J.jsonl")).write_text(json.dumps(data[0]))
    flags = ["--baseline", other_folder, "--max_new_tokens", "3", "--output", "page.html"]
    assert main(["eval", "--model", model_folder, "--data", str(file), *flags]) == 0
    out, err = capsys.readouterr()
    assert "\\x1b]0;a\\x07" in out
    assert not set("\x1b\x9b\x07") & set(out + err)
    with opened("page.html") as page:
        assert page.locator("img, script").count() == 0
        assert page.locator(".turn .prompt").text_content().endswith(SPELT_OUT)
        assert page.locator(".tokens").all_text_contents() == [f"{SPELT_OUT}<|close|>"] * 2


def test_the_terminal_says_nothing_of_layouts_and_lists_no_row_that_is_right(evaluate, model_folder):
    data = [{"prompt": "the fox"}, {"prompt": "why"}]
    flags = ["--method", "grpo", "--max_new_tokens", 2, "--as_chat", "false"]
    right = [
        it | {"answer": line["answer"]} for it, line in zip(data, evaluate(model_folder, data, *flags)[0], strict=True)
    ]
    _, screen = evaluate(model_folder, right, *flags)
    assert "100.0%" in screen
    assert not [it for it in ("worst", "Layout", "Sampling", "grpo") if it in screen]
    _, screen = evaluate(model_folder, [right[0], right[1] | {"answer": "another"}], *flags)
    worst = screen.partition("The worst rows")[2]
    assert "row 2" in worst
    assert "row 1" not in worst


@pytest.mark.slow
@pytest.mark.parametrize("has_baseline", [True, False])
def test_the_worst_row_is_first_and_the_answers_are_side_by_side(evaluate, train, other_folder, has_baseline):
    data = [{"prompt": [user(f"why {at}")], "completion": [assistant("żółw 🦊 " + "red " * at)]} for at in range(6)]
    flags = ["--baseline", other_folder] * has_baseline
    lines, _ = evaluate(train("sft", data[:2]), data, "--max_new_tokens", 3, *flags)
    lines.sort(key=lambda it: (it["baseline_loss"] or 0) - it["loss"])
    with opened("eval-run.html") as page:
        assert page.locator(".origin").all_text_contents() == [it["source"] for it in lines]
        cards = page.locator("article").all()
        assert [bool(it.locator(".badge").count()) for it in cards] == [it["row"] < 2 for it in lines]
        assert "was trained on 2 of the 6 rows" in page.locator(".caution").first.text_content()
        assert cards[0].locator(".tokens").first.text_content().startswith("żółw 🦊 ")
        boxes = [it.bounding_box() for it in cards[0].locator("section").all()]
        assert (len({it["x"] for it in boxes}), len({it["y"] for it in boxes})) == (1 + has_baseline, 1)


@pytest.mark.slow
def test_only_a_page_of_its_own_is_replaced_and_only_if_named(evaluate, train):
    data, folder = rows("text", 2), Path(train("sft", rows("text", 2)))

    def files():  # but for the log, which this process still has open
        return {it: it.read_bytes() for it in folder.rglob("*") if it.is_file() and it.name != "train.log"}

    before = files()
    Path("eval-run.html").write_text("mine")
    evaluate("run", data)
    first = Path("eval-run-2.html").read_text()
    evaluate("run", data[:1], "--output", "eval-run-2.html")
    assert Path("eval-run-2.html").read_text() != first
    assert Path("eval-run.html").read_text() == "mine"
    assert files() == before
