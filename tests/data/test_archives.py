"""Archives, compressed files, and dialogues that are bare lists."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import prepared, records
from support.large_files import as_raw_workbook, as_zip, inline_row
from truestep import InputError
from truestep.cli.inputs import read_inputs
from truestep.cli.options import parse

ROW = {"q": "why", "a": "so"}
LINE = json.dumps(ROW).encode()
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "the dog"}]
SHARE_GPT = [{"from": "human", "value": "the fox"}, {"from": "gpt", "value": "the dog"}]


def as_parquet():
    pq.write_table(pa.Table.from_pylist([ROW]), content := io.BytesIO())
    return content.getvalue()


def as_tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("r.jsonl"))
    return content.getvalue()


def locked(archive):
    """Set the flag that says that the one member is encrypted."""
    flags = archive.index(b"PK\x01\x02") + 8
    return archive[:flags] + b"\x01" + archive[flags + 1 :]


MEMBERS = {
    "r.jsonl": LINE,
    "nameless": LINE,
    "set/r.csv": "q;a\nwhy;so\n".encode("utf-16"),
    "r.xlsx": as_raw_workbook(inline_row("why", "so")),
    "r.parquet": as_parquet(),
    "r.jsonl.gz": gzip.compress(LINE),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_the_one_data_file_of_an_archive_is_read(name):
    litter = {"set/": "", "__MACOSX/._r.jsonl": "\0"} | ({} if name == "nameless" else {"README.md": "About."})
    assert records(as_zip(litter | {name: MEMBERS[name]}), "data.zip") == [ROW]


def test_an_archive_is_read_as_a_folder_is_and_the_advice_on_splits_works():
    assert records(as_zip({"b.csv": "q,a\n1,2", "a.jsonl": LINE + b"\n{"}), "d.zip") == [
        ROW,
        "d.zip/a.jsonl, row 2 (line 2): not valid JSON at line 2, column 2 (Expecting property name enclosed in double quotes)",  # noqa: E501
        {"q": "1", "a": "2"},
    ]
    with pytest.raises(InputError, match="several splits") as refusal:
        records(as_zip({"set/test.jsonl": "{}", "set/train.jsonl": LINE}), "d.zip")
    assert records(None, re.search("'(.*)'", str(refusal.value))[1]) == [ROW]


def test_the_command_takes_an_archives_splits():
    def names(*flags):
        return [it and it.part_names for it in read_inputs(parse(["sft", "--model", "m", "--data", "d.zip", *flags]))]

    Path("d.zip").write_bytes(as_zip({f"train_set/{it}.jsonl": LINE for it in ("train", "test", "dev")}))
    train, test, dev = ([f"d.zip/train_set/{it}.jsonl"] for it in ("train", "test", "dev"))
    assert names() == names("--dataset_train_split", "train") == [train, None]
    assert names("--eval_strategy", "epoch") == [train, test]
    assert names("--dataset_test_split", "validation") == [train, dev]
    with pytest.raises(InputError, match="no data file named for the split 'extra'"):
        names("--dataset_train_split", "extra")


def test_a_changed_archive_does_not_get_the_tokens_of_the_old_one():
    counts = []
    for repeats in (1, 2):
        records(as_zip({"r.jsonl": (LINE + b"\n") * repeats}), "d.zip")
        counts.append(prepared("d.zip").count)
    assert counts == [1, 2]


@pytest.mark.parametrize(("ending", "library"), [("bz2", bz2), ("xz", lzma)])
def test_other_compressions_are_read(ending, library):
    assert records(library.compress(b"q,a\nwhy,so"), f"r.csv.{ending}") == [ROW]
    with pytest.raises(InputError, match="damaged or unfinished"):
        records(library.compress(LINE)[:-5], f"r.json.{ending}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.zip", locked(as_zip({"r.jsonl": LINE})), "d.zip is protected by a password"),
        ("d.zip", as_zip({"r.jsonl": LINE})[:-30], "d.zip is a damaged or unfinished zip"),
        ("d.zip", as_zip({"r.jsonl": LINE}, zipfile.ZIP_STORED).replace(b"why", b"who"), "damaged.*Bad CRC"),
        ("d.zip", as_zip({"r.jsonl": LINE}, zipfile.ZIP_BZIP2), "another method than Deflate"),
        ("d.zip", as_zip({"a.png": "", "b.png": ""}), "holds no data file.*only a.png, b.png"),
        ("d.zip", as_zip({}), "holds no data file"),
        ("d.zip", as_zip({"e.zip": as_zip({"r.jsonl": LINE})}), "packed once more"),
        ("d.ods", as_zip({"mimetype": "", "content.xml": ""}), "OpenDocument"),
        ("d.tar.gz", gzip.compress(as_tar()), "a tar archive"),
    ],
    ids=range(9),
)
def test_an_archive_that_cannot_be_read_is_refused_with_its_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        records(content, name)


@pytest.mark.parametrize("turns", [CHAT, SHARE_GPT])
@pytest.mark.parametrize("count", [1, 2])
def test_a_bare_list_of_messages_is_a_dialogue(turns, count):
    expected = prepared([{"messages": CHAT}] * count).summary["fingerprint"]
    for content in ("\n".join([json.dumps(turns)] * count), json.dumps([turns] * count, indent=1)):
        assert records(content, "r.jsonl") == [{"messages": turns}] * count
        assert prepared("r.jsonl").summary["fingerprint"] == expected


def test_a_broken_list_costs_only_its_own_line():
    first, bad, last = records("\n".join([json.dumps(CHAT), json.dumps(CHAT)[:-9], json.dumps(CHAT)]), "r.jsonl")
    assert (first, "row 2 (line 2): not valid JSON" in bad, last) == ({"messages": CHAT}, True, first)


def test_an_array_of_rows_that_resemble_messages_stays_rows():
    for rows in ([{"role": "cook", "content": "a", "question": "b"}], [CHAT[0] | {"parent_id": None}]):
        assert records(json.dumps(rows)) == rows
    assert records(json.dumps(CHAT), expected_columns=("content",)) == CHAT
