"""A stream's rows are tokenised by one rank each, and a resumed run goes on from its place. The steps stay the same."""

import io
import random
from collections import Counter

import datasets
import numpy as np
import pytest
import torch

from support.data import examples_of, prepared
from support.oracle import flat_weights
from support.processes import outcomes, values
from support.runs import trainer
from support.tasks import pad, task
from support.text import rows, token_rows, tokenizer
from truestep import InputError
from truestep.data.encoding.encoder import Encoder
from truestep.data.reading.tables import Part, Table
from truestep.data.sampling import StepOrder
from truestep.data.sets import open_dataset

STEP = 50
ORDER = StepOrder(None, STEP, 0, False)
UNEVEN = {"max_length": 8, "on_bad_row": "skip", "as_chat": False}


def uneven_rows(count=2600):
    """Texts, each unlike the others, among which some are bad, some empty and many too long."""
    texts = (f"{number} {row['text']}" for number, row in enumerate(rows("text", count)))
    return [{"text": 5 if number % 97 == 3 else "" if number % 89 == 4 else it} for number, it in enumerate(texts)]


class Plain:
    def __init__(self, data):
        self.data, self.read = data, []

    def __iter__(self):
        for index in range(len(self.data)):
            self.read.append(index)
            yield self.data[index]


class Stateful(Plain):
    """It begins every pass at the state that it was last given."""

    start = at = 0

    def __iter__(self):
        for index in range(self.start, len(self.data)):
            self.read.append(index)
            self.at = index + 1
            yield self.data[index]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class OffByOne(Stateful):
    def state_dict(self):
        return {"at": max(0, self.at - 1)}


class Broken(Stateful):
    def state_dict(self):
        raise NotImplementedError


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that this process has tokenised."""
    texts, plan = [], Encoder.plan
    monkeypatch.setattr(Encoder, "plan", lambda self, content: texts.append(content.text) or plan(self, content))
    return texts


def shown(examples):
    return [(it.origin, it.row, [(s.ids.tolist(), s.trained.tolist()) for s in it.sequences]) for it in examples]


def stored(bookmark):
    torch.save(bookmark, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def steps_of(stream, start=0, bookmark=None, epoch=0):
    steps = list(stream.selections(ORDER, epoch, start, stored(bookmark)))
    return shown(it for selection, _ in steps for it in selection), [bookmark for _, bookmark in steps]


@pytest.mark.parametrize("packing", [{}, {"packing": True, "max_length": 24}], ids=["split", "packed"])
@pytest.mark.parametrize("kind", [Plain, Stateful])
@pytest.mark.slow_unless(lambda kind, packing: (kind is Stateful) == bool(packing))
def test_a_resumed_stream_gives_the_examples_and_counts_of_a_list(kind, packing, tokenised, said):
    data, settings = uneven_rows(), UNEVEN | packing
    whole = prepared(data, **settings)
    expected = shown(examples_of(whole))
    found, bookmarks = steps_of(prepared(kind(data), **settings))
    assert found == expected
    for start in (3, len(bookmarks) - 2):
        stream = prepared(source := kind(data), **settings)
        del tokenised[:]
        assert steps_of(stream, start, bookmarks[start - 1])[0] == expected[start * STEP :]
        assert stream.statistics.events == whole.statistics.events
        assert stream.statistics.rows == len(data)
    assert len(tokenised) < (800 if packing else 300)
    assert (1500 in source.read) == (kind is Plain)
    assert "Skipped 27 rows that cannot be read" in said().rpartition("the stream has ended, after 2,600 rows")[2]
    assert steps_of(stream, epoch=1)[0] == expected


def test_each_row_is_tokenised_by_one_rank_and_the_steps_resume_on_any_number(tokenised):
    data = uneven_rows(1500)
    whole = prepared(data, **UNEVEN)
    expected, good = shown(examples_of(whole)), Counter(tokenised)

    def read(_, start=0, bookmark=None):
        del tokenised[:]
        stream = prepared(Stateful(data), **UNEVEN)
        return *steps_of(stream, start, bookmark), stream.statistics.events, tokenised

    ranks = values(5, read)
    assert sum((Counter(texts) for *_, texts in ranks), Counter()) == good
    for found, _, events, texts in ranks:
        assert (found, events) == (expected, whole.statistics.events)
        assert len(texts) == pytest.approx(len(data) / 5, rel=0.05)
    bookmarks = ranks[0][1]
    start = len(bookmarks) - 3
    for found, _, events, _ in [
        read(0, start, bookmarks[start - 1]),
        *values(2, lambda rank: read(rank, start, bookmarks[start - 1])),
    ]:
        assert (found, events) == (expected[start * STEP :], whole.statistics.events)


def test_a_row_that_one_rank_finds_bad_stops_all_alike_and_so_does_a_stream_that_differs():
    data = rows("messages", 700)
    data[601]["messages"][0]["content"] = "boom"
    template = "{% if messages[0].content == 'boom' %}{{ raise_exception('no') }}{% endif %}"

    def read(rank):
        failures, differing = [], [*data[:600], *rows("messages", 9, seed=rank)]
        for source in (data, differing):
            with pytest.raises(InputError) as raised:
                steps_of(prepared(Plain(source), tokenizer(template + tokenizer().chat_template)))
            failures.append(str(raised.value))
        return failures

    first, second = (it.value for it in outcomes(2, read))
    assert first == second
    assert first[0].startswith("rows, row 602 (index 601)")
    assert "different data: the digest of rows from row 513" in first[1]


def test_a_mixture_keeps_to_its_columns_names_a_later_parts_and_resumes(tokenised, said):
    first = Part("first", Stateful([row | {"hidden": 1} for row in uneven_rows(700)]), columns=("text",))
    second = Part("second", Stateful([{"text": f"row {it}", "extra": "x"} for it in range(300)]))
    steps_of(prepared(Table("one", [first]), **UNEVEN))
    found, bookmarks = steps_of(prepared(Table("both", [first, second]), **UNEVEN))
    assert ("'hidden'" in said(), said().count("'extra'")) == (False, 1)
    stream, start = prepared(Table("both", [first, second]), **UNEVEN), len(bookmarks) - 2
    del tokenised[:]
    assert steps_of(stream, start, bookmarks[start - 1])[0] == found[start * STEP :]
    assert len(tokenised) < 300


def numbered(start=0, shards=4):
    return datasets.Dataset.from_dict({"n": range(start, start + 500)}).to_iterable_dataset(shards)


def rarely_altered():
    return ({"n": -number if random.random() < 0.02 else number} for number in range(500))


def doubled(batch):
    return {"n": [it for number in batch["n"] for it in (number, -number)]}


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize(
    ("make", "is_exact"),
    [
        pytest.param(numbered, True, id="shards"),
        pytest.param(lambda: numbered().map(doubled, batched=True, batch_size=37), True, id="batched map"),
        pytest.param(lambda: numbered().filter(lambda row: row["n"] % 7).skip(5).take(400), True, id="filter"),
        pytest.param(lambda: numbered().map(lambda row: {"drawn": random.random()}), False, id="random map"),
        pytest.param(lambda: datasets.IterableDataset.from_generator(rarely_altered), False, id="random generator"),
        pytest.param(lambda: datasets.interleave_datasets([numbered(), numbered(500)], [0.7, 0.3], 1), True, id="mix"),
        pytest.param(lambda: numbered().shuffle(1, buffer_size=40), False, id="shuffle buffer"),
        pytest.param(
            lambda: datasets.interleave_datasets([numbered(), numbered(500).shuffle(1, None, 9)], [0.99, 0.01], 1),
            False,
            id="a rare part with a buffer",
        ),
        pytest.param(lambda: OffByOne([{"n": it} for it in range(500)]), False, id="off by one"),
        pytest.param(lambda: Broken([{"n": it} for it in range(500)]), False, id="broken"),
    ],
)  # fmt: skip
def test_a_saved_place_is_used_only_where_it_gives_the_same_rows(make, is_exact, epoch, said):
    def read(source, *place):
        (stream := open_dataset(source, "rows", 0)).sample(32)
        return list(stream.selections(ORDER, epoch, *place))

    steps, source = read(make()), make()
    assert [it for it, _ in read(source, 6, stored(steps[5][1]))] == [it for it, _ in steps[6:]]
    assert ("going on from its saved place, after 256 rows" in said()) == is_exact
    assert read(source)[0][0] == steps[0][0], "the user's stream still begins at its first row"


def test_a_stream_that_removes_duplicates_is_read_again(said):
    def read(*place):
        seen = set()
        repeated = numbered().map(lambda row: {"n": row["n"] if row["n"] < 400 else row["n"] - 300})
        source = repeated.filter(lambda row: row["n"] not in seen and not seen.add(row["n"]))
        return list(open_dataset(source, "rows", 0).selections(ORDER, 0, *place))

    steps = read()
    assert [it for it, _ in read(6, stored(steps[5][1]))] == [it for it, _ in steps[6:]]
    assert "saved place" not in said()


def test_a_random_formatting_function_draws_the_same_after_a_jump():
    def formatted(row):
        return f"{row['text']} {random.randrange(1000)}"

    def run(resume=None):
        settings = {"max_steps": 11, "save_strategy": "steps", "save_steps": 10, "global_batch_size": 128}
        it = trainer("sft", source := Stateful(rows("text", 1600)), formatting_func=formatted, **settings)
        it.train(resume_from_checkpoint=resume)
        return flat_weights(it.model), source.read

    (expected, _), (found, read) = run(), run("out/checkpoint-10")
    assert torch.equal(found, expected)
    assert 1050 not in read


class WithAnArray(Stateful):
    def state_dict(self):
        return {"at": np.int64(self.at)}


@pytest.mark.parametrize(("kind", "options"), [(Stateful, {"dataloader_num_workers": 1}), (WithAnArray, {})])
def test_a_trainer_resumes_from_the_place_of_its_last_step(kind, options):
    def run(resume=None):
        settings = {"max_steps": 14, "save_strategy": "steps", "save_steps": 8, "per_device_train_batch_size": 32}
        source = kind(token_rows("sft", 360))
        it = trainer("any", source, task("plain module").model, data_collator=pad, **settings, **options)
        it.train(resume_from_checkpoint=resume)
        return flat_weights(it.model), source.read

    (expected, _), (found, read) = run(), run("out/checkpoint-8")
    assert torch.equal(found, expected)
    assert (150 in read[: read.index(359)]) == (kind is WithAnArray)
