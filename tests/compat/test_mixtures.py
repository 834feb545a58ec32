"""A mixture's rows are those that `datasets` would join, but each set is read as `--data` is."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

from support.data import examples_of, prepared
from support.large_files import as_raw_workbook, as_zip, inline_row
from support.text import rows
from truestep import DatasetMixtureConfig, InputError, get_dataset
from truestep.cli.inputs import first_rows, read_inputs
from truestep.cli.options import parse

CHATS = rows("messages", 6)
FAQ = [{"question": f"the fox {number}", "answer": f"00{number}"} for number in range(3)]


@pytest.fixture(autouse=True)
def _files():
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    Path("faq.csv").write_text("question,answer\n" + "".join(f"{it['question']},{it['answer']}\n" for it in FAQ))


def tables(*entries, **settings):
    Path("mix.yaml").write_text(json.dumps({"datasets": entries, **settings}))
    return read_inputs(parse(["sft", "--model", "m", "--config", "mix.yaml"]))


def tokens(source):
    return [example.sequences[0].ids.tolist() for example in examples_of(prepared(source))]


def test_rows_that_the_fractions_leave_out_are_counted(said):
    entries = [{"path": "json", "data_files": "chats.jsonl", "fraction": 1}, {"path": "faq.csv", "fraction": 1}]
    assert tokens(tables(*entries)[0]) == tokens(CHATS[:3]) + tokens(FAQ)
    assert tokens(get_dataset(DatasetMixtureConfig(entries))["train"]) == tokens(CHATS[:3]) + tokens(FAQ)
    assert said().count("leave out 3 rows of 9") == 2
    assert "3 of 6 rows of chats.jsonl; 3 of 3 rows of faq.csv" in said()


@pytest.mark.parametrize("path", ["faq.xlsx", "faq.xlsx#Sheet", "faq.zip", "fa*.csv", "folder", "saved"])
def test_an_entry_takes_what_data_takes(path):
    workbook = as_raw_workbook("".join(inline_row(*it.values()) for it in FAQ), header=FAQ[0])
    Path("folder").mkdir()
    for name in ("faq.xlsx", "folder/faq.xlsx"):
        Path(name).write_bytes(workbook)
    Path("faq.zip").write_bytes(as_zip({"faq.csv": Path("faq.csv").read_text()}))
    datasets.Dataset.from_list(FAQ).save_to_disk("saved")
    assert tokens(tables("chats.jsonl", path)[0]) == tokens(CHATS) + tokens(FAQ)
    assert get_dataset(DatasetMixtureConfig([path]))["train"].to_list() == FAQ


@pytest.mark.parametrize("size", [0.3, 2])
def test_the_rows_and_their_order_are_those_of_datasets(dataset_folder, size):
    Path("lines.txt").write_text("the fox\nthe dog\nthe end\n")
    folder = dataset_folder("text")
    entries = [
        {"path": folder, "fraction": 2},
        {"path": "text", "data_files": "lines.txt", "fraction": 1},
        {"path": "json", "data_dir": folder, "split": "test[1:]+train[-25%:]", "fraction": 1},
    ]
    loaded = [
        datasets.load_dataset(**{"split": "train"} | {k: v for k, v in it.items() if k != "fraction"}) for it in entries
    ]
    joined = datasets.concatenate_datasets([it.take(count) for it, count in zip(loaded, (6, 3, 3), strict=True)])
    expected = joined.train_test_split(test_size=size, seed=42)
    assert list(map(tokens, tables(*entries, test_split_size=size))) == list(map(tokens, expected.values()))


@pytest.mark.parametrize(
    "entry",
    [
        {"path": "set"},
        {"path": "shards"},
        {"path": "splits", "split": "all"},
        {"path": "json", "data_files": "set/*.json*"},
        {"path": "json", "data_files": {"train": "set/b.jsonl", "test": "set/a.jsonl"}, "split": "all"},
        {"path": "json", "data_files": [{"split": "train", "path": "set/a.jsonl"}]},
        {"path": "json", "data_files": "splits.tar.gz"},
        {"path": "json", "data_files": "splits.zip"},
    ],
    ids=range(8),
)
def test_an_entry_stands_for_the_files_that_datasets_reads(entry):
    names = ["set/a.jsonl", "set/b.jsonl", "set/__pycache__/x.jsonl", "splits/train.jsonl", "splits/test.jsonl"]
    side_files = {"set/CHANGELOG.md": "New.", "set/stats.csv": "n\n2", "set/config.json": "{}", "shards/m.json": "{}"}
    for name, text in ({it: json.dumps({"text": it}) for it in names} | side_files).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    datasets.Dataset.from_list(FAQ).to_parquet("shards/0.parquet")
    for packing in ("zip", "gztar"):
        shutil.make_archive("splits", packing, "splits")
    expected = datasets.load_dataset(**{"split": "train"} | entry).to_list()
    assert [it.fields for part in tables(entry)[0].parts for it in part.records()] == expected


def test_a_folders_files_of_another_kind_are_named_and_notes_do_not_displace_a_workbook(said):
    Path("set").mkdir()
    Path("set/faq.xlsx").write_bytes(as_raw_workbook(inline_row("why", "so")))
    Path("set/LICENSE.txt").write_text("Free.")
    assert tables("set")[0].part_names == ["set/faq.xlsx"]
    for name in ("a.jsonl", "b.jsonl"):
        shutil.copy("chats.jsonl", f"set/{name}")
    Path("set/stats.csv").write_text("n\n2")
    assert tables("set")[0].part_names == ["set/a.jsonl", "set/b.jsonl", "set/faq.xlsx"]
    assert "leaves out set/stats.csv" in said()


def test_a_folder_of_several_kinds_gives_the_rows_that_the_data_flag_gives(said):
    Path("set").mkdir()
    for name in ("chats.jsonl", "faq.csv"):
        shutil.copy(name, "set")
    expected = tokens("set")
    Path("set/CHANGELOG.md").write_text("New.")
    assert tokens(tables("set")[0]) == tokens(get_dataset(DatasetMixtureConfig(["set"]))["train"]) == expected
    assert said().count("leaves out set/CHANGELOG.md") == 2


def test_a_table_among_text_files_is_read_in_a_script_too():
    Path("set").mkdir()
    shutil.copy("chats.jsonl", "set")
    for name in "ab":
        Path(f"set/{name}.txt").write_text(f"the fox {name}")
    assert tokens(get_dataset(DatasetMixtureConfig(["set"]))["train"]) == tokens(tables("set")[0]) == tokens("set")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_parts_name_holds_no_password(monkeypatch, streaming):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(FAQ))
    table, _ = tables({"path": "json", "data_files": "http://me:a b@x.invalid/a?token=c"}, streaming=streaming)
    assert table.part_names == ["http://me:<hidden>@x.invalid/a?token=<hidden>"]


def test_a_trainer_takes_a_list_of_files_whose_columns_cannot_be_joined():
    sets = {"a.jsonl": rows("completion", 2), "b.jsonl": rows("chat completion", 2)}
    for name, own in sets.items():
        Path(name).write_text("\n".join(map(json.dumps, own)))
    with pytest.raises(InputError, match="cannot be joined"):
        get_dataset(DatasetMixtureConfig(list(sets)))
    assert tokens(list(sets)) == tokens(tables(*sets)[0]) == tokens(sets["a.jsonl"]) + tokens(sets["b.jsonl"])


def test_a_scripts_mixture_of_two_formats_is_split_in_its_own_order_and_may_be_changed():
    train = get_dataset(DatasetMixtureConfig(["chats.jsonl", "faq.csv"], test_split_size=2))["train"]
    assert tokens(train) == [tokens([row])[0] for row in train]
    assert (
        tokens(train.map(lambda _: {"text": "the fox"}, remove_columns=train.column_names))
        == tokens([{"text": "the fox"}]) * 7
    )


def test_a_split_keeps_every_branch_of_a_message_tree():
    replies = [{"role": "assistant", "text": text, "replies": []} for text in ("the dog", "the end")]
    tree = {"prompt": {"role": "prompter", "text": "the fox", "replies": replies}}
    Path("trees.jsonl").write_text(f"{json.dumps(tree)}\n" * 3)
    assert [len(tokens(it)) for it in tables("trees.jsonl", test_split_size=1)] == [4, 2]


def test_columns_encoding_eval_fraction_and_streaming_apply():
    Path("old.csv").write_text("text,question,answer\n" + "Как дела" + ",a,b\n", encoding="cp1251")
    train, _ = tables({"path": "csv", "data_files": ["old.csv"], "columns": ["text"]}, encoding="cp1251")
    assert [it.fields for it in train.parts[0].records()] == [{"text": "Как дела"}]
    train, held = tables("chats.jsonl", "faq.csv", eval_fraction=0.3)
    assert sorted(tokens(train) + tokens(held)) == sorted(tokens(CHATS) + tokens(FAQ))
    stream, _ = tables("chats.jsonl", "faq.csv", streaming=True, max_steps=1)
    assert [it.sequences[0].ids.tolist() for it in prepared(stream).sample(9)] == tokens(CHATS) + tokens(FAQ)
    assert (stream.is_stream, tokens(first_rows(stream))) == (True, tokens(CHATS) + tokens(FAQ))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("chat.jsonl", "does not exist. Did you mean 'chats.jsonl'"),
        ("nowhere/faq.zip", "does not exist"),
        ("chats", "no file or folder here"),
        ({"path": "json", "data_files": "nowhere/chats"}, "does not exist"),
        ({"path": "faq.csv", "split": "test"}, "no split 'test'"),
        ({"path": "faq.csv", "columns": ["Frage"]}, "no column 'Frage'"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_and_nothing_is_asked_of_the_hub(monkeypatch, entry, message):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("`datasets` was asked"))
    with pytest.raises(InputError, match=message):
        tables(entry)
    if "data_files" not in entry:
        with pytest.raises(InputError, match=f"{message}|Frage"):
            get_dataset(DatasetMixtureConfig([entry]))
