"""Each case checks a sound input against an oracle, and a damaged one for rows or a clean refusal."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from unittest.mock import patch
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from support.large_files import as_zip, inline_row, workbook_parts
from truestep import InputError
from truestep.cli import options
from truestep.cli.parser import build_parser, flags_of
from truestep.data.reading import json_files, parquet, values, workbooks
from truestep.data.reading.tables import read_table
from truestep.data.reading.text_files import TextFile
from truestep.data.reading.unpacking import Location
from truestep.data.rows import RowError
from truestep.urls import without_passwords

SIGNS = [*"ab1 ,;|\t\"'\n\\{}[]:é€雨😀\u2028", "null", "NaN", "1e5", "007"]
NOISE = [*(it.encode() for it in SIGNS), b"\0", b"\xff", b"\r", b"\xef\xbb\xbf", b"\xff\xff\xff\x7f", b"9" * 30]


def text(draw, signs=SIGNS):
    return "".join(draw.choices(signs, k=draw.randrange(9)))


def value(draw, depth=0):
    size = range(draw.randrange(4))
    if depth < 4 and (chance := draw.random()) < 0.4:
        items = [value(draw, depth + 1) for _ in size]
        return items if chance < 0.2 else {text(draw): it for it in items}
    return draw.choice([text(draw), None, True, draw.randrange(-9, 10**20), draw.uniform(-1, 1) * 1e-7])


def table(draw, signs=SIGNS):
    return [{name: f"x{text(draw, signs)}y" for name in ("question", "answer")} for _ in range(draw.randint(1, 5))]


def damaged(draw, content):
    for _ in range(draw.randint(1, 3)):
        start, noise = draw.randint(0, len(content)), draw.choice([*NOISE, b"", draw.randbytes(1)])
        content = content[:start] + noise + content[start + draw.choice([0, 1, len(noise), len(noise), 7, 999]) :]
    return content


def rows(name, content):
    """The file's rows, with None for a bad one."""
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(content)
    return [None if it.problem else it.fields for part in read_table(name, "data").parts for it in part.records()]


def rows_or_refusal(name, content):
    try:
        return rows(name, content)
    except InputError as error:
        message = str(error)
    assert name in message, message
    return None


def json_case(draw):
    message = {"role": "user", "content": text(draw)}
    are_lists = draw.random() < 0.3
    given = [[message] * draw.randint(1, 3) if are_lists else {"text": "", "x": value(draw)} for _ in table(draw)]
    style = {"indent": draw.choice([None, None, 1]), "ensure_ascii": draw.random() < 0.5}
    lines = "\n".join(json.dumps(it, **style) for it in given)
    content = draw.choice([lines, json.dumps(given, **style), json.dumps({"v": [1], "data": given}, **style)])
    with patch.object(json_files, "_CHUNK", draw.choice([1, 7, 64, 9999])):
        assert rows("r.json", content.encode()) == [{"messages": it} if are_lists else it for it in given], content
        found = rows_or_refusal("r.json", broken := damaged(draw, content.encode()))
    assert found == rows_or_refusal("r.json", broken), f"the window matters: {broken}"
    with suppress(ValueError):
        whole = json.loads(broken.decode(), parse_constant=int)
        if found and None not in found and isinstance(whole, list) and all("text" in it for it in whole):
            assert found == whole, broken

    def count(it):
        return 1 + sum(map(count, [*it, *it.values()] if isinstance(it, dict) else it if isinstance(it, list) else []))

    cell, limit = value(draw), draw.randint(1, 12)
    assert values.parse_python(repr([cell])) == [cell]
    with suppress(ValueError, RowError):
        values.parse_python(damaged(draw, repr([cell]).encode()).decode())
    with patch.object(values, "MAX_VALUES", limit):
        try:
            assert (values.parse_json(json.dumps(cell)), count(cell) <= limit) == (cell, True)
        except RowError:
            assert count(cell) > limit, cell


def written(draw, lines):
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    dialect = {"delimiter": draw.choice(",;\t|"), "lineterminator": draw.choice(["\n", "\r\n"]), "quoting": quoting}
    csv.writer(content := io.StringIO(), **dialect).writerows(lines)
    return content.getvalue().encode(), dialect["delimiter"]


def delimited_case(draw):
    given = table(draw)
    content, separator = written(draw, [given[0], *map(dict.values, given)])
    assert rows("r.csv", content) == given, content
    header, _, body = content.partition(b"\n")
    found = rows_or_refusal("r.csv", broken := header + b"\n" + damaged(draw, body))
    with suppress(csv.Error, UnicodeError):
        names, *lines = csv.reader(io.StringIO(broken.decode(), None), delimiter=separator, strict=True)
        if found is not None and b"\0" not in broken:
            filled = [it for it in lines if "".join(it).strip() and it != names]
            assert len(found) == len(filled), broken
            assert all(row is None or list(row.values()) == it[:2] for row, it in zip(found, filled, strict=True)), (
                broken
            )


def header_case(draw):
    names = draw.sample(["Question", "ANSWER ", "id", "Notes"], 4)
    given = [[f"x{text(draw)}y" for _ in names] for _ in range(draw.randint(1, 5))]
    above = [[text(draw, "title ,;")] * draw.randrange(5) for _ in range(draw.randrange(4))]
    padding, junk = [""] * draw.randrange(3), draw.choices([[], [""] * 4, names], k=draw.randrange(3))
    content, _ = written(draw, [*above, *(it + padding for it in (names, given[0], *junk, *given[1:]))])
    assert rows("r.csv", content) == [dict(zip(map(str.strip, names), it, strict=True)) for it in given], content
    rows_or_refusal(draw.choice(["r.csv", "r.txt", "r"]), damaged(draw, content))


def decoding_case(draw):
    def decoded(content, encoding):
        Path("r.txt").write_bytes(content)
        with (source := TextFile(Location(Path("r.txt")), encoding)).open() as file:
            return file.read(), source

    words = f"text {text(draw)} and more"
    marked = draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    assert decoded(words.encode(marked), None)[0] == words
    encoding = draw.choice([marked, "utf-16-le", "utf-16-be", "cp1252", "gbk", "shift_jis", "utf-7"])
    content = words.encode(encoding, "replace")
    assert decoded(content, encoding)[0] == content.decode(encoding), (content, encoding)
    with suppress(InputError):
        found, source = decoded(broken := damaged(draw, content), stated := draw.choice([None, encoding]))
        assert found == broken.decode(source.encoding).replace("\r\n", "\n").replace("\r", "\n"), broken
        assert stated or source.caution or source.encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"), broken


_empty_workbook = cache(workbook_parts)


def workbook_case(draw):
    number = draw.choice([draw.randrange(-9999, 10**9), round(draw.uniform(-9999, 9999), 3)])
    places, grouping = draw.randrange(4), draw.choice(["", ","])
    nudged = Decimal(str(number)) * (1 + Decimal("1e-20"))  # Excel rounds a half away from zero
    number_format = "#,##" * bool(grouping) + "0" + "." * bool(places) + "0" * places
    expected = f"{nudged:{grouping}.{places}f}"
    assert workbooks._number(number, number_format) == expected
    odd = draw.choice([number, 1e308, 5e-324, 10**400, float("inf")])
    workbooks._number(odd, text(draw, [*'0#,.%;$"_)', "#,##", "0" * 200]))

    given, parts = table(draw), dict(_empty_workbook(header=("question", "answer")))
    cells = "".join(inline_row(*map(escape, row.values())) for row in given)
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet] = parts[sheet].replace("</sheetData>", f"{cells}</sheetData>")
    assert rows("r.xlsx", as_zip(parts)) == given
    name = draw.choice([*parts, sheet, sheet])
    broken = draw.choice([as_zip(parts | {name: damaged(draw, parts[name].encode())}), damaged(draw, as_zip(parts))])
    rows_or_refusal("r.xlsx", broken)


def zip_case(draw):
    given = table(draw)
    content = "\n".join(map(json.dumps, given)).encode()
    litter = draw.sample(["README.md", "__MACOSX/._r.jsonl", "set/", ".DS_Store", "logo.png"], draw.randrange(3))
    members = dict.fromkeys(litter, "") | {draw.choice(["r.jsonl", "set/é.json", "set\\r.jsonl"]): content}
    archive = as_zip(members, draw.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    streams = {"r.json.gz": gzip.compress(content, mtime=0), "r.json.bz2": bz2.compress(content, 1)}
    name, packed = draw.choice(
        [*[("r.zip", archive)] * 4, *streams.items(), ("r.json.xz", lzma.compress(content, preset=0))]
    )
    assert rows(name, packed) == given
    found = rows_or_refusal(name, broken := damaged(draw, packed))
    if found and broken[:10] == packed[:10]:  # each of them has a checksum
        assert found == given, broken


def parquet_case(draw):
    given = [row | {"x": draw.choice([None, [], [{"k": text(draw), "n": [1, None]}] * 2])} for row in table(draw)]
    style = {"compression": draw.choice(["none", "snappy", "zstd"]), "data_page_version": draw.choice(["1.0", "2.0"])}
    style |= {name: draw.random() < 0.5 for name in ("use_dictionary", "write_page_checksum", "write_page_index")}
    if not style["use_dictionary"]:  # which has the lists measured, however small the file is
        style["column_encoding"] = {"x.list.element.k": "DELTA_BYTE_ARRAY"}
    pq.write_table(pa.Table.from_pylist(given), content := io.BytesIO(), draw.randint(1, 5), **style)
    with patch.object(parquet, "MAX_BYTES_HELD", draw.choice([1, 10**8])):
        assert rows("r.parquet", content.getvalue()) == given
        rows_or_refusal("r.parquet", damaged(draw, content.getvalue()))


WORDS = [*"{}[],:&*!-? \n'\"#@=", "1", "0.5", "1e999", "9" * 400, "nan", "true", "None", "a", "path", "!!int ", "<<: "]
WORDS += [
    "!!bool ",
    "!!set ",
    "!!binary ",
    "!!timestamp ",
    "2024-13-01",
    "~",
    "\0",
    "[" * 2000,
    '{"a":' * 2000,
    "&a ",
    "*a",
]
_parser = cache(build_parser)


def settings_case(draw):
    command = draw.choice(["sft", "dpo"])
    names = draw.sample([*flags_of(command), "env"], draw.randint(1, 3))
    required = [command, "--model", "m", "--data", "d"]

    def parsed(*flags):
        with patch.object(options, "build_parser", _parser), patch.dict(os.environ), suppress(InputError):
            return options.parse([*required, *flags])
        return None

    parsed(*(f"--{name}={text(draw, WORDS)}" for name in names))
    parsed(*(part for name in names for part in (f"--{name}", draw.choice(WORDS))))
    typed = "\n".join(f"{name}: {draw.choice([text(draw, WORDS), draw.choice(WORDS)])}" for name in names)
    for recipe in (typed, yaml.safe_dump({name: value(draw) for name in names})):
        Path("c.yaml").write_text(recipe, encoding="utf-8")
        parsed("--config", "c.yaml")
    given = {"wandb_init_kwargs": {"config": value(draw)}, "learning_rate": draw.random(), "seed": draw.randrange(99)}
    Path("c.yaml").write_text(yaml.safe_dump(given), encoding="utf-8")
    for job in (parsed("--config", "c.yaml"), parsed(*(f"--{name}={json.dumps(it)}" for name, it in given.items()))):
        assert {name: getattr(job.settings, name) for name in given} == given

    password = "Z" + text(draw, [*"Z@:/?#%&=!'\"\\[", "%40"]).replace("://", "") + "Z"
    url = f"{draw.choice(['http', 's3', 'git+ssh'])}://{draw.choice(['me', '', 'me@work'])}:{password}@host/a?b=c"
    assert "://" in password or "Z" not in without_passwords(f"{text(draw)}{url} {text(draw)}"), url


CASES = {
    "json": json_case,
    "delimited": delimited_case,
    "headers": header_case,
    "decoding": decoding_case,
    "workbooks": workbook_case,
    "zip": zip_case,
    "parquet": parquet_case,
    "settings": settings_case,
}
