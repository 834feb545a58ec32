import json
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest

from support.data import examples_of, prepared
from support.processes import values
from support.runs import history, trainer
from support.text import CHATML, rows, tokenizer
from truestep import InputError
from truestep.data.encoding import summary
from truestep.data.encoding.tokenizer_calls import Batcher
from truestep.data.formats import columns
from truestep.data.holdout import hold_out
from truestep.data.reading import json_files
from truestep.data.reading.tables import read_table


def write(data, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, data)))
    return name


def cached_files():
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).glob("truestep/tokens-*/*"))


def contents(example_set):
    return [
        (it.origin, it.row, [(sequence.ids.tolist(), sequence.trained.tolist()) for sequence in it.sequences])
        for it in examples_of(example_set)
    ]


@pytest.fixture
def tokenised(monkeypatch):
    """How many rows have been tokenised since it was last asked."""
    counts, carry_out = [], Batcher.carry_out
    monkeypatch.setattr(Batcher, "carry_out", lambda self, plans: counts.append(len(plans)) or carry_out(self, plans))
    return lambda: sum(counts.pop() for _ in list(counts))


def test_the_store_gives_what_was_tokenised_and_pickles_as_a_path():
    data, tok = rows("completion", 600), tokenizer()
    stored = prepared(write(data), tok)
    assert [tok.decode(it.sequences[0].ids) for it in examples_of(stored)] == [
        f"{row['prompt']}{row['completion']}</s>" for row in data
    ]
    assert len(pickled := pickle.dumps(stored)) < 2000
    assert contents(pickle.loads(pickled)) == contents(stored)


def test_a_second_start_tokenises_nothing_and_says_the_same_under_a_new_name(tokenised, said):
    first = prepared(write(rows("messages", 9)), max_length=24)
    assert tokenised() == 9
    shutil.copy("rows.jsonl", "copy.jsonl")
    second = prepared("copy.jsonl", max_length=24, learning_rate=1.0)
    assert (tokenised(), second.summary) == (0, first.summary)
    assert repr(contents(second)) == repr(contents(first)).replace("rows.jsonl", "copy.jsonl")
    assert "to max_length=24: copy.jsonl, row" in said()


def test_both_sides_of_a_split_are_cached(tokenised):
    write(rows("messages", 20))
    counts = [[prepared(it).count for it in hold_out(read_table("rows.jsonl", ""), 0.2, seed)] for seed in (0, 0)]
    assert (counts, tokenised()) == ([[16, 4]] * 2, 20)


def with_a_token(token):
    (tok := tokenizer()).add_tokens([token])
    return tok


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"source": write([{"q": "why", "a": "fox"}])},
        lambda: {"tok": tokenizer("x" + CHATML)},
        lambda: {"tok": with_a_token("hy")},
        lambda: {"max_length": 11},
        lambda: {"as_chat": False},
        lambda: {"assistant_only_loss": False},
        lambda: {"columns": "prompt=a,completion=q"},
    ],
)
def test_whatever_changes_the_tokens_misses_the_cache(change):
    first = prepared(write([{"q": "why", "a": "yes"}]))
    assert prepared(**{"source": "rows.jsonl"} | change()).summary["fingerprint"] != first.summary["fingerprint"]


def test_a_formatting_func_is_always_run():
    runs = [trainer("sft", rows("text", 2), formatting_func=lambda _, word=word: word) for word in ("a fox", "a hill")]
    assert runs[0]._task.train_set.summary["fingerprint"] != runs[1]._task.train_set.summary["fingerprint"]


@pytest.mark.parametrize(
    "damage", [lambda it: it[: len(it) // 2], lambda it: it[:900] + b"\x07" + it[901:], lambda _: b""]
)
def test_a_damaged_cache_is_made_again(tokenised, damage):
    expected = contents(prepared(write(rows("text", 50))))
    [path] = cached_files()
    path.write_bytes(damage(path.read_bytes()))
    assert contents(prepared("rows.jsonl")) == expected
    prepared("rows.jsonl")
    assert (tokenised(), cached_files()) == (100, [path])


def test_jobs_may_fill_the_cache_at_once():
    write(rows("messages", 300))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda tok: contents(prepared("rows.jsonl", tok)), [tokenizer() for _ in range(3)]))
    assert (results[1:], len(cached_files())) == (results[:2], 1)


def test_a_failure_leaves_nothing_and_what_is_long_unused_goes():
    prepared(rows("text", 3))
    [old] = cached_files()
    with pytest.raises(InputError):
        prepared([*rows("text", 300), {"text": 5}])
    assert cached_files() == [old]
    os.utime(old, (0, 0))
    prepared(rows("text", 4))
    assert (len(cached_files()), old.exists()) == (1, False)


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(monkeypatch, said):
    monkeypatch.setenv("XDG_CACHE_HOME", write([], "a-file"))
    assert prepared(rows("text", 3)).count == 3
    assert "Tokens are not cached" in said()


def test_hosts_with_a_cache_each_get_the_same_tokens():
    def build(rank):
        os.environ["XDG_CACHE_HOME"] = os.path.abspath(f"host-{rank}")
        return contents(trainer("sft", "rows.jsonl")._task.train_set)

    expected = contents(prepared(write(rows("messages", 5))))
    assert values(2, build) == [expected, expected]


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    def peak(count):
        write([{"text": f"{number} " + "x" * 2000} for number in range(count)])
        tracemalloc.start()
        prepared("rows.jsonl", tok, max_length=None)
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    monkeypatch.setattr(summary, "_SAMPLED_EXAMPLES", 8)
    monkeypatch.setattr(json_files, "_CHUNK", 10_000)
    monkeypatch.setattr(columns, "ROWS_EXAMINED", 10)
    tok = tokenizer(None)
    tok.add_tokens(["x" * 100])
    small = peak(600)
    assert peak(1800) - small < 1200 * 400  # a fifth of the added text


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 64}])
def test_a_stream_trains_as_its_rows_do(options):
    data = rows("messages", 12)
    runs = [
        trainer("sft", source, max_steps=5, per_device_train_batch_size=4, eval_dataset=source, **options)
        for source in (data, datasets.Dataset.from_list(data).to_iterable_dataset())
    ]
    for run in runs:
        run.train()
    assert history(runs[1]) == pytest.approx(history(runs[0]), rel=1e-5)
    assert runs[1].evaluate()["eval_loss"] == pytest.approx(runs[0].evaluate()["eval_loss"], rel=1e-5)


def test_an_endless_stream_is_read_only_as_far_as_needed_and_its_bad_rows_are_told(said):
    class Endless:
        def __iter__(self):
            for number in range(10**9):
                yield {"text": "the fox" if number % 50 else 5}

    with pytest.raises(InputError, match=r"row 1 .*field 'text' must be text"):
        trainer("sft", Endless(), max_steps=2)
    run = trainer("sft", Endless(), max_steps=2, on_bad_row="skip")
    assert run.train().global_step == 2
    assert "that cannot be read" in said()


@pytest.mark.parametrize("room", [3000, 40_000])
def test_a_disk_that_fills_costs_the_cache_and_nothing_else(room, said):
    resource = pytest.importorskip("resource")
    data, limits = rows("messages", 600), resource.getrlimit(resource.RLIMIT_FSIZE)
    tok = tokenizer()
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        without_room = prepared(data, tok)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Tokens are not cached, but kept in memory" in said()
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.*"))

    def tokens(example_set):
        return [(it.ids.tolist(), it.trained.tolist()) for each in examples_of(example_set) for it in each.sequences]

    assert tokens(without_room) == tokens(pickle.loads(pickle.dumps(without_room))) == tokens(prepared(data, tok))
