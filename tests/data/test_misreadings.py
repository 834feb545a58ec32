"""Files that could pass for something that they are not."""

import json
from pathlib import Path

import datasets
import openpyxl
import pytest

from support.data import marked, prepared, records
from support.text import CHATML, assistant, tokenizer, user
from truestep import InputError


def test_option_a_is_not_the_answer():
    Path("quiz.csv").write_text("question,A,B,correct\nCapital of France?,Rome,Paris,B\n")
    with pytest.raises(InputError, match=r"first of several options.*--columns completion="):
        prepared("quiz.csv")
    assert prepared("quiz.csv", columns={"completion": "correct"}).count == 1


def test_null_arguments_that_arrow_may_have_filled_in_are_counted(said):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [user("why"), assistant("") | {"tool_calls": [call]}]}

    tok = tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"))
    prepared([row(city=None)], tok)
    assert "null argument" not in said()
    prepared(datasets.Dataset.from_list([row(city="Oslo"), row(n=2)]), tok)
    assert "In 2 rows, a tool call has a null argument" in said()


@pytest.mark.parametrize("indent", [None, 2])
def test_a_bad_record_in_an_indented_file_costs_only_itself(indent):
    objects = [json.dumps({"text": str(n), "inner": [{"a": 1}]}, indent=indent) for n in range(5)]
    objects[1] = objects[1].replace('"1"', '"1')
    found = records("".join(f" {line}\n" for text in objects for line in text.splitlines()), "rows.jsonl")
    assert [it["text"] if isinstance(it, dict) else "bad" for it in found] == ["0", "bad", "2", "3", "4"]


def test_the_lines_of_a_broken_cell_are_no_rows():
    bad, good = records('question,answer\nq1,"He said "hi" and\nfirst, do this\nthen stop"\nq2,a2\n', "rows.csv")
    assert ("seems to end on line 4" in bad, good) == (True, {"question": "q2", "answer": "a2"})


def test_a_folder_passes_over_only_what_describes_the_data(said):
    Path("data/sources").mkdir(parents=True)
    for name in ("a.jsonl", "sources/b.jsonl", "license-faq.jsonl", "_c.jsonl", "README.md", ".hidden.jsonl"):
        Path("data", name).write_text('{"text": "the fox"}')
    assert len(records(None, "data")) == 4
    assert "describe the data: README.md" in said()


def test_a_markdown_table_is_text():
    assert records(table := "| Question | Answer |\n|---|---|\n| why | because |", "page.md") == [{"text": table}]


def test_quotes_that_merge_rows_and_cells_beyond_the_header_are_named(said):
    Path("rows.tsv").write_text('question\tanswer\nq1\t"Hi, he said\nq2\tit is 5"\n')
    prepared("rows.tsv")
    assert "a quoted cell on line 2 spans lines that look like rows" in said()

    book = openpyxl.Workbook()
    for row in (["Question", "Answer"], ["q0", "whole"], ["q1", "part one", "part two"]):
        book.active.append(row)
    book.save("book.xlsx")
    prepared("book.xlsx")
    assert "not used: 'column 3'" in said()


def test_a_text_prompt_with_messages_for_answers_is_a_dialogue():
    answers = {"chosen": [assistant("yes")], "rejected": [assistant("no")]}
    assert marked({"prompt": "why", **answers}) == marked({"prompt": [user("why")], **answers})
    completion = {"completion": [assistant("yes")]}
    assert marked({"prompt": "why", **completion}) == marked({"prompt": [user("why")], **completion})


def test_a_warning_from_the_cache_names_the_file_that_was_given(said):
    for name in ("old.csv", "new.csv"):
        Path(name).write_bytes("question,answer\nwhere,au café\n".encode("cp1252"))
        prepared(name)
    assert "new.csv is not UTF-8" in said()
