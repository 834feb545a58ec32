import csv
import datetime
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.data import prepared, records
from support.text import tokenizer
from truestep import InputError
from truestep.data.reading import files, json_files
from truestep.data.rows import MAX_CHARACTERS

ROWS = [{"question": "café, “quoted”", "answer": "007"}, {"question": 'a "b"; c|d\ne', "answer": "null"}]
SHARED_TOKENIZER = tokenizer()
SHARES_ITS_FOLDER = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}


def as_csv(rows, before="", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return before + text.getvalue()


def as_workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([it[0] if isinstance(it, tuple) else it for it in row])
            for place, it in enumerate(row, 1):
                if isinstance(it, tuple):
                    sheet.cell(sheet.max_row, place).number_format = it[1]
    book.save(content)
    return content.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def lines(rows, **options):
    return "\n".join(json.dumps(row, ensure_ascii=False, **options) for row in rows)


FORMS = {
    "lines.jsonl": lines,
    "lines.json": lambda rows: "\n\n" + lines(rows).replace("\n", "\r\n\r\n"),
    "indented.jsonl": lambda rows: lines(rows, indent=2),
    "array.json": lambda rows: json.dumps(rows, indent=1),
    "wrapped.json": lambda rows: json.dumps({"version": 2, "tags": ["x"], "data": rows, "by": {"a": 1}}),
    "comma.csv": as_csv,
    "semicolon.csv": lambda rows: as_csv(rows, delimiter=";", lineterminator="\n"),
    "pipe.csv": lambda rows: as_csv(rows, delimiter="|", quoting=csv.QUOTE_ALL),
    "tab.tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "stated.csv": lambda rows: as_csv(rows, "sep=;\r\n", delimiter=";"),
    "titled.csv": lambda rows: (
        as_csv(rows, "Our questions, by month\n\nExported;today\n,,\n") + "\n,\n" * (len(rows[0]) > 1)
    ),
    "table.xlsx": lambda rows: as_workbook(Data=[["Title"], [], list(rows[0]), *(list(it.values()) for it in rows)]),
    "table.parquet": as_parquet,
}
CELLS = st.text('ab1 ,;|\t"\n\\{[é€雨😀\u2028', min_size=1, max_size=8).filter(str.strip) | st.sampled_from(
    ["null", "NA", "None", "007", "1e5", "true", "2024-01-02", "A", "text"]
)
TABLES = st.sampled_from([("question", "answer"), ("text",), ("Q", "id", "A")]).flatmap(
    lambda names: st.lists(
        st.tuples(*[CELLS] * len(names))
        .filter(lambda cells: cells != names)
        .map(lambda cells: dict(zip(names, cells, strict=True))),
        min_size=1,
        max_size=5,
    )
)


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=30, **SHARES_ITS_FOLDER)
@given(TABLES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans())
def test_any_table_reads_back_equal(monkeypatch, name, table, encoding, is_compressed):
    monkeypatch.setattr(json_files, "_CHUNK", 7)  # so that records straddle reads
    content = FORMS[name](table)
    content = content.encode(encoding) if isinstance(content, str) else content
    assert records(gzip.compress(content) if is_compressed else content, name + ".gz" * is_compressed) == table


@st.composite
def damaged_files(draw):
    name = draw(st.sampled_from([*FORMS, "notes.txt", "rows.jsonl.gz", "nameless"]))
    whole = FORMS.get(name, lines)(ROWS)
    whole = whole.encode() if isinstance(whole, str) else whole
    whole = gzip.compress(whole, mtime=0) if name.endswith(".gz") else whole
    noise = st.binary(max_size=30) | st.text('{}[]":,;\ta1 \n\0', max_size=30).map(str.encode)
    start, length = draw(st.integers(0, 9999)) % len(whole), draw(st.sampled_from([0, 1, 5, 9999]))
    return name, whole[:start] * draw(st.booleans()) + draw(noise) + whole[start + length :]


@settings(max_examples=250, **SHARES_ITS_FOLDER)
@given(damaged_files())
def test_any_bytes_give_rows_or_a_clean_error(file):
    name, content = file
    Path(name).write_bytes(content)
    try:
        outcome = prepared(name, SHARED_TOKENIZER).count
    except InputError as error:
        outcome = name in str(error)
    assert outcome


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_an_encoding_with_no_mark_is_found(said, encoding):
    assert records(as_csv(ROWS).encode(encoding), "rows.csv") == ROWS
    prepared("rows.csv")
    assert ("read as Windows-1252, which gives 'café' on line 2" in said()) == (encoding == "cp1252")
    assert (f"rows.csv has no byte order mark, and is read as {encoding}" in said()) == (encoding != "cp1252")


@pytest.mark.parametrize("text", ["£5", "“a” or “b”", "Hyvää päivää", "«\xa0l'été\xa0»"])
def test_a_short_western_file_is_not_taken_for_another_code_page(text):
    assert records(f"q,a\nwhere,{text}\n".encode("cp1252"), "rows.csv") == [{"q": "where", "a": text}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Как дела сегодня", "cp1251"), ("今天天气很好", "gbk"), ("こんにちは", "shift_jis"), ("mały książę", "cp1250")],
)
def test_another_encoding_is_not_guessed(text, encoding):
    content = f"text\nplain\n{text}\n".encode(encoding)
    with pytest.raises(InputError, match=r"rows.csv, line 3: this is not utf-8.*--encoding"):
        records(content, "rows.csv")
    assert records(content, "rows.csv", encoding=encoding)[1] == {"text": text}


def test_utf8_with_one_stray_byte_is_not_read_as_windows_1252():
    with pytest.raises(InputError, match="line 3: this is not utf-8"):
        records("text\ncafé\n".encode() + b"caf\xe9\n", "rows.csv")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one.json", '{"text": "a", "notes": [{"text": "b"}]}', [{"text": "a", "notes": [{"text": "b"}]}]),
        ("one.json", '{"conversations": [{"from": "gpt"}]}', [{"conversations": [{"from": "gpt"}]}]),
        ("rows.json", '{"conversations": [{"text": "a"}]}', [{"text": "a"}]),
        ("rows.json", '[{"text": "a"},]\n[{"text": "b"}]', [{"text": "a"}, {"text": "b"}]),
        ("rows.jsonl", '{"q": NaN},\n\ufeff{"q": 1}', [{"q": None}, {"q": 1}]),
        ("rows.txt", '{"text": "a"}', [{"text": "a"}]),
        ("excel.txt", "Question\tAnswer\nwhy\tso\n", [{"Question": "why", "Answer": "so"}]),
        ("story.txt", "\ufeffOne, two.\r\n\r\nThree, four.\r\n", [{"text": "One, two.\n\nThree, four."}]),
        ("rows.csv", "text\none, two\nthree, four\n", [{"text": "one, two"}, {"text": "three, four"}]),
        ("rows.csv", 'q, a\nwhy, "x, y"\nhow, z\n', [{"q": "why", "a": "x, y"}, {"q": "how", "a": "z"}]),
        ("rows.csv", "User,Bob\nq,a\nwhy,so\n", [{"q": "why", "a": "so"}]),
        ("rows.csv", "My FAQ\n\nx;y\na, c;b\nd;e\n", [{"x": "a, c", "y": "b"}, {"x": "d", "y": "e"}]),
        ("rows.csv", "q,a\nwhy, so\n", [{"q": "why", "a": " so"}]),
        ("rows.csv", 'q,a,\r\nwhy,"x\r\ny",\r\nq,a,\r\n', [{"q": "why", "a": "x\ny"}]),
        ("rows.csv", ",q,a,a\n0,why,x,y\n", [{"column 1": "0", "q": "why", "a (3)": "x", "a (4)": "y"}]),
        ("rows.tsv", 'q\ta\n"Hi" he said\tso\n', [{"q": '"Hi" he said', "a": "so"}]),
        (
            "rows.csv",
            "Frage;Antwort\nwas, wie;so\nQ;A\n",
            [{"Frage": "was, wie", "Antwort": "so"}, {"Frage": "Q", "Antwort": "A"}],
        ),
    ],
)
def test_files_as_they_are_saved(name, content, expected):
    assert records(content, name, expected_columns=("Frage", "Antwort")) == expected


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("r.jsonl", '{"q": 1}\n\n{"q": b}\n{"q": 3}', "row 2 (line 3): not valid JSON at line 3, column 7"),
        ("r.jsonl", '{"q": 1}\n{"q": "b"\n{"q": 3}', "row 2 (line 2): not valid JSON at line 3"),
        ("r.jsonl", '{"q": 1}\n"b"\n{"q": 3}', "row 2 (line 2): a row must have named fields"),
        ("r.jsonl", '{"q": 1}\n{"q": 1, "q": 2}\n{"q": 3}', "row 2 (line 2): field 'q' appears twice"),
        ("r.jsonl", '{"q": 1}\n{"q": ' + "[" * 100 + "]" * 100 + '}\n{"q": 3}', "limit of 100 levels"),
        ("r.jsonl", '{"q": 1}\n' + "[" * 100_000 + '\n{"q": 3}', "limit of 100 levels"),
        ("r.csv", 'q,a\n1,"x\ny"\n2,x,y\n3,x', "row 2 (line 4): the row is ragged: it has 3 cells"),
        ("r.csv", 'q,a\n1,x\n2,"open\n3,"x"', "row 2 (line 3): a double quote is not closed"),
    ],
    ids=range(8),
)
def test_a_bad_record_is_named_and_its_neighbours_are_read(name, content, problem):
    first, bad, last = records(content, name)
    assert (int(first["q"]), int(last["q"])) == (1, 3)
    assert problem in bad


@pytest.mark.parametrize(("name", "form"), [("r.jsonl", '{"q": "%s"}\n{"q": "3"}'), ("r.csv", "q,a\n%s,x\n3,x")])
def test_a_record_over_the_size_limit_is_a_bad_row(name, form):
    bad, last = records(form % ("x" * MAX_CHARACTERS), name)
    assert ("limit of 16,000,000 characters" in bad, last["q"]) == (True, "3")


def test_rows_under_one_key_may_together_exceed_the_limit(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_CHARACTERS", 200)
    monkeypatch.setattr(json_files, "_CHUNK", 50)
    assert records(json.dumps({"data": ROWS * 20})) == ROWS * 20


def test_a_very_long_text_file_is_cut_at_paragraphs_and_loses_no_word(monkeypatch):
    monkeypatch.setattr(files, "_DOCUMENT_CHARACTERS", 100)
    text = "\n\n".join(f"paragraph {number} is here" for number in range(30))
    documents = [row["text"] for row in records(text, "book.txt")]
    assert (len(documents) > 5, "\n\n".join(documents)) == (True, text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", '[{"q": 1},\n{"q": x}]', "starts on line 2: not valid JSON"),
        ("r.json", '[{"q": 1}', "not the end of the file"),
        ("r.json", '{"train": [{"q": 1}], "test": [{"q": 2}]}', "under both 'train' and 'test'"),
        ("r.jsonl.gz", gzip.compress(lines(ROWS).encode(), mtime=0)[:-9], "unfinished gzip"),
        ("r.xls", b"\xd0\xcf\x11\xe0....", "Save it as .xlsx"),
        ("r.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("r.csv", "\n<!DOCTYPE html>\n<html>q,a</html>", "is a web page"),
        ("r.csv", bytes(64), "is not text"),
        ("r.dat", "words", "no known kind"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        records(content, name)


def test_a_workbooks_cells_are_the_text_that_it_shows():
    cells = [42, 0.1 + 0.2, (7, "000"), (0.125, "0%"), (1234.5, "#,##0.00"), True, datetime.datetime(2024, 1, 2), "007"]
    rows = records(as_workbook(Data=[["text"], *([cell] for cell in cells)]), "r.xlsx")
    assert [row["text"] for row in rows] == ["42", "0.3", "007", "13%", "1,234.50", "TRUE", "2024-01-02", "007"]
    Path("r.xlsx").write_bytes(as_workbook(Data=[["q", "a"], ["why", "so"], ["how", "#NAME?"]]))
    with pytest.raises(InputError, match=r"row 2 \(line 3\): field 'a' must be text, not Excel's error #NAME"):
        prepared("r.xlsx")


@pytest.mark.parametrize(("name", "line"), [("titled.csv", 5), ("table.xlsx", 3)])
def test_rows_above_the_header_are_not_passed_over_silently(said, name, line):
    assert records(FORMS[name](ROWS), name) == ROWS
    prepared(name)
    assert f"the header is on line {line}" in said()


def test_a_sheet_is_chosen_by_its_columns_or_by_name():
    notes, one, two = [["About this"]], [["q", "a"], ["1", "x"]], [["q", "a"], ["2", "x"]]
    assert records(as_workbook(Notes=notes, One=one), "r.xlsx") == [{"q": "1", "a": "x"}]
    with pytest.raises(InputError, match=r"several sheets: 'One', 'Two'.*r.xlsx#One"):
        records(as_workbook(One=one, Two=two), "r.xlsx")
    assert records(None, "r.xlsx#Two") == [{"q": "2", "a": "x"}]


def test_several_files_a_folder_a_glob_and_a_saved_dataset_give_the_same_tokens():
    Path("set").mkdir()
    Path("set/1.csv").write_text(as_csv(ROWS[:1]), encoding="utf-8")
    Path("set/2.json").write_text(json.dumps({"instruction": ROWS[1]["question"], "output": ROWS[1]["answer"]}))
    Path("set/README.md").write_text("Not data.")
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk("splits")
    sources = [ROWS, ["set/1.csv", Path("set/2.json")], "set", "set/[12].*", "saved", "splits"]
    assert len({prepared(source).summary["fingerprint"] for source in sources}) == 1
    assert prepared("splits", use="eval").count == 1


def test_a_folder_that_holds_a_test_split_too_is_refused():
    for name in ("train.jsonl", "test.jsonl"):
        Path(name).write_text(lines(ROWS), encoding="utf-8")
    with pytest.raises(InputError, match=r"several splits, such as train.jsonl and test.jsonl"):
        prepared(".")
