"""Past a limit, a file or a setting is refused before its memory is spent."""

import bz2
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzzing.cases import CASES
from support.data import records
from support.large_files import as_raw_workbook, as_zip, inline_row
from truestep import DatasetMixtureConfig, InputError, SFTConfig, TrlParser
from truestep.cli.main import main
from truestep.data.reading import delimited, parquet, unpacking, values, workbook_limits
from truestep.data.rows import MAX_BYTES_HELD, MAX_COLUMNS, MAX_VALUES, RowError, bytes_held

TWO_STRINGS = '<row><c t="s"><v>0</v></c><c t="s"><v>0</v></c></row>'


def as_parquet(column, **options):
    pq.write_table(pa.table({"x": column}), content := io.BytesIO(), store_schema=False, **options)
    return content.getvalue()


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, "int32"), pa.array([text]))


def test_a_json_record_of_too_many_values_is_a_bad_row_but_text_with_as_many_commas_is_not():
    many = json.dumps({"text": "a", "x": [0] * MAX_VALUES}, separators=",:")
    bad, prose = records(many + "\n" + json.dumps({"text": ",[" * MAX_VALUES}), "r.jsonl")
    assert ("limit of 2,000,000 keys and values" in bad, len(prose["text"])) == (True, 2 * MAX_VALUES)


@pytest.mark.parametrize(("parse", "item"), [(values.parse_json, "[],"), (values.parse_python, "'a',")])
def test_a_cells_values_are_counted_before_they_are_built(parse, item):
    text = f"[{item * MAX_VALUES}0]"
    tracemalloc.start()
    with pytest.raises(RowError, match="more than the limit"):
        parse(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(text)


def test_a_row_that_is_too_wide_is_a_bad_row():
    names = [f"k{number}" for number in range(MAX_COLUMNS + 1)]
    for name, content in {"r.json": json.dumps(dict.fromkeys(names)), "r.csv": ",".join(names) + "\n1,2"}.items():
        [bad] = records(content, name)
        assert "limit of 16,384 columns" in bad


def test_the_lines_of_a_cell_that_is_too_large_do_not_pass_for_rows(monkeypatch):
    monkeypatch.setattr(delimited, "MAX_CHARACTERS", 100)
    bad, last = records('text\n"' + "a line\n" * 50 + '"\nlast', "r.csv")
    assert ("it ends on line 52" in bad, last) == (True, {"text": "last"})
    assert records('q,a\n1,"stray\n' + "2,x\n" * 50, "r.csv")[1:] == [{"q": "2", "a": "x"}] * 50


def test_lines_that_each_open_a_quote_are_not_read_again_without_end(monkeypatch):
    monkeypatch.setattr(delimited, "MAX_VALUES", 10_000)
    assert "to 2001 go with it" in records("q,a\n" + 'a","b\n' * 2000, "r.csv")[-1]


def test_nested_values_count_towards_what_a_row_holds():
    assert bytes_held({"x": [{"content": "a" * 5000}]}) > 5000
    endless = []
    endless.append(endless)
    assert bytes_held({"x": endless}) > MAX_BYTES_HELD


@pytest.mark.parametrize("name", ["r.txt.gz", "r.zip", "r.xlsx"])
def test_compressed_data_may_not_unpack_to_any_size(monkeypatch, name):
    monkeypatch.setattr(unpacking, "_ALWAYS_UNPACKED", 1_000_000)
    text = "x" * 5_000_000
    content = {
        "r.txt.gz": lambda: gzip.compress(text.encode()),
        "r.zip": lambda: as_zip({"r.txt": text}),
        "r.xlsx": lambda: as_raw_workbook(inline_row(text)),
    }
    with pytest.raises(InputError, match="250 times.*Save it as CSV" if "xlsx" in name else "900 times.*Unpack"):
        records(content[name](), name)


def test_a_compressed_file_is_refused_where_it_passes_the_limit_whatever_follows(monkeypatch):
    monkeypatch.setattr(unpacking, "_ALWAYS_UNPACKED", 1_000_000)
    with pytest.raises(InputError, match="900 times"):
        records(
            bz2.compress(b"x" * 50_000_000) + bz2.compress(random.Random(0).randbytes(99_000).hex().encode()),
            "r.txt.bz2",
        )


@pytest.mark.parametrize("name", ["r.jsonl.gz", "r.zip", "r.parquet"])
def test_padded_rows_are_read_however_well_they_shrink(monkeypatch, name):
    monkeypatch.setattr(unpacking, "_ALWAYS_UNPACKED", 100_000)
    monkeypatch.setattr(parquet, "_MAX_ROW", 1_000_000)
    rows = [{"x": [number] * 5 + [0] * 20_000} for number in range(20)]
    text = "\n".join(map(json.dumps, rows))
    content = {"r.jsonl.gz": gzip.compress(text.encode()), "r.zip": as_zip({"r.jsonl": text})}
    assert records(content.get(name) or as_parquet([it["x"] for it in rows]), name) == rows


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_the_largest_row_of_a_parquet_list_is_measured_before_it_is_built(monkeypatch, codec, version):
    monkeypatch.setattr(parquet, "_MAX_ROW", 1_000_000)
    options = {"compression": codec, "data_page_version": version}
    delta = options | {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    short = [[f"{'x' * (number % 300)}{number}"] * (number % 4) for number in range(1000)]
    assert records(as_parquet([*short, None], **delta), "r.parquet") == [{"x": it} for it in [*short, None]]
    for content in (
        as_parquet([*short, ["x" * 10_000] * 300], **delta),
        as_parquet([[[1], [2, 3]]] * 1000 + [[[0] * 1000] * 190], **options),
        as_parquet(pa.array([[b"x" * 10_000] * 300], pa.list_(pa.binary(10_000))), **options),
    ):
        with pytest.raises(InputError, match="a row that may unpack to 3 MB"):
            records(content, "r.parquet")


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ({"rows": TWO_STRINGS, "strings": f"<si><t>{'x' * 20_000}</t></si>"}, "a cell is larger than the limit"),
        ({"rows": inline_row("x" * 20_000)}, "a row is larger than the limit"),
        ({"rows": f"<row>{'<c/>' * 140_000}</row>"}, "131,072 XML elements"),
        ({"rows": f'<row a="{"x" * 3_000_000}"/>'}, "a tag is longer"),
        ({"rows": "<a>" * 200 + "</a>" * 200}, "nested deeper"),
        ({"rows": '<row r="2000000000"/>'}, "limit of 1,048,576 rows"),
        ({"strings": "<si><t>x</t></si>" * 40_000}, "would take more than"),
        ({"styles": "<xf/>" * 10_000}, "would take more than"),
        ({"prolog": '<!DOCTYPE sst [<!ENTITY a "b">]>'}, "DOCTYPE"),
    ],
    ids=range(9),
)
def test_a_workbook_is_measured_before_it_is_read(monkeypatch, xml, message):
    monkeypatch.setattr(workbook_limits, "MAX_CHARACTERS", 10_000)
    monkeypatch.setattr(workbook_limits, "_MAX_HELD", 5_000_000)
    with pytest.raises(InputError, match=message):
        records(as_raw_workbook(**xml), "r.xlsx")


def test_a_row_that_names_a_long_shared_string_many_times_is_a_bad_row():
    rows = "<row>" + '<c t="s"><v>0</v></c>' * 600 + "</row>" + inline_row("why", "so")
    bad, last = records(as_raw_workbook(rows, f"<si><t>{'x' * 30_000}</t></si>"), "r.xlsx")
    assert ("limit of 16,000,000 characters" in bad, last) == (True, {"q": "why", "a": "so"})


def test_parquets_dictionary_is_not_spelled_out_beyond_a_bound():
    def with_peak(content):
        Path("r.parquet").write_bytes(content)
        for _, row in parquet.parquet_records(unpacking.Location(Path("r.parquet"))):
            return row, pa.total_allocated_bytes() - before
        return None

    before, text = pa.total_allocated_bytes(), "x" * 8_000_000
    row, peak = with_peak(as_parquet(repeated(text, 256)))
    assert (row == {"x": text}, peak < 300e6) == (True, True)  # of 2 GB
    for value in (text, text.encode()):
        row, peak = with_peak(as_parquet(pa.ListArray.from_arrays([0, 256], repeated(value, 256))))
        assert ("limit of 16,000,000 characters" in str(row), peak < 300e6) == (True, True)


def test_parquets_pages_are_measured_before_they_are_unpacked(monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_PAGES", 1_000_000)
    texts = [f"{number}{'x' * 10_000}" for number in range(300)]
    with pytest.raises(InputError, match=r"pages that unpack to 3 MB.*row_group_size"):
        records(as_parquet(texts, use_dictionary=False, data_page_size=1 << 30), "r.parquet")
    assert records(as_parquet(texts, row_group_size=50), "r.parquet") == [{"x": it} for it in texts]


ALIASES = "x:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("model_init_kwargs: " + "{a: " * 5000 + "}" * 5000, "line 1: the value is nested deeper than the limit of 50"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested deeper"),
        ("model_init_kwargs: &a {b: *a}", "nested deeper"),
        (ALIASES, "with its aliases spelled out"),
        ("run_name: " + "x" * 1_000_000, "limit of 1,000,000 bytes"),
        ("seed: " + "1:" * 5000 + "1", "a number longer than"),
        ("seed: " + "9" * 400, "seed must be a whole number"),
        ("bf16: !!bool maybe", "not valid YAML"),
    ],
    ids=range(8),
)
def test_a_recipe_past_a_limit_ends_with_a_sentence(capsys, recipe, message):
    Path("c.yaml").write_text(recipe)
    assert main(["sft", "--model", "m", "--data", "d", "--config", "c.yaml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("depth", [60, 5000])
def test_a_deep_value_is_refused_in_a_flag_and_in_python(capsys, depth):
    text, value = '{"a":' * depth + "1" + "}" * depth, 1
    for flag in ("model_init_kwargs", "datasets", "deepspeed"):
        assert main(["sft", "--model", "m", f"--{flag}", text]) == 2
        assert "nested deeper than the limit of 50" in capsys.readouterr().err
    for _ in range(depth):
        value = {"a": value}
    for build in (
        lambda: SFTConfig(model_init_kwargs=value),
        lambda: SFTConfig(deepspeed=value),
        lambda: DatasetMixtureConfig([{"path": "json", "data_files": value}]),
        lambda: TrlParser(SFTConfig).parse_args_and_config(["--model_init_kwargs", text]),
    ):
        with pytest.raises(InputError, match="nested deeper"):
            build()


def test_deep_json_is_refused_in_a_setting_that_may_be_text_too():
    with pytest.raises(InputError, match="columns is nested deeper"):
        SFTConfig(columns='{"a":' * 5000)


def test_the_command_refuses_a_workbook_before_it_imports_torch():
    Path("r.xlsx").write_bytes(as_raw_workbook(prolog="<!DOCTYPE sst []>"))
    command = [sys.executable, "-X", "importtime", "-m", "truestep", "sft", "--model", "m", "--data", "r.xlsx"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "DOCTYPE" in ended.stderr, " torch\n" in ended.stderr) == (2, True, False)


@pytest.mark.parametrize("name", CASES)
def test_the_fuzzers_first_cases(name):
    for seed in range(5):
        CASES[name](random.Random(seed))


def test_a_number_that_no_format_can_show_is_read():
    styles = '<xf numFmtId="2"/>'  # 0.00
    rows = '<row><c s="1"><v>1e999</v></c><c s="1"><v>1.5</v></c></row>'
    assert records(as_raw_workbook(rows, styles=styles), "r.xlsx") == [{"q": "inf", "a": "1.50"}]
