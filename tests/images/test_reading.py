"""The ways in which a row gives an image, and what becomes of one that cannot be had."""

import base64
import io
import json
import os
import socket
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from support.images import picture, seeing, tokenised
from support.runs import trainer
from support.text import assistant, user
from truestep import InputError
from truestep.data.encoding import store

PICTURE = picture(0, (12, 8))
TURNS = [user("why"), assistant("rain")]


def encoded(image=PICTURE, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(examples):
    return [np.asarray(it.picture.pixels()) for example in examples for it in example.sequences[0].images]


def asking(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "why"}]}, TURNS[1]]}


def write_rows(path, names):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps({"messages": TURNS, "image": it}) + "\n" for it in names))


def test_every_way_to_give_an_image():
    Path("a.png").write_bytes(encoded())
    text = base64.b64encode(encoded()).decode()
    uri, array = f"data:image/png;base64,{text}", np.asarray(PICTURE)
    values = [PICTURE, Image.open("a.png"), encoded(), uri, "a.png", Path("a.png"), Path("a.png").absolute().as_uri()]
    values += [{"bytes": encoded(), "path": "gone.png"}, {"bytes": None, "path": "a.png"}, array]
    values += [torch.tensor(array).permute(2, 0, 1) / 255]
    parts = [{"type": "image", "image": PICTURE}, {"type": "image", "path": "a.png"}, {"type": "image", "url": uri}]
    parts += [{"type": "image_url", "image_url": {"url": uri}}, {"type": "input_image", "image_url": uri}]
    parts += [{"type": "image", "source": {"type": "base64", "data": text}}, {"type": "image", "base64": text}]
    parts += [{"inline_data": {"mime_type": "image/png", "data": text}}, {"image": {"source": {"bytes": encoded()}}}]
    rows = [
        *({"messages": TURNS, "image": it} for it in values),
        *({"messages": TURNS, "images": [it]} for it in values),
    ]
    found = pixels(tokenised([*rows, *map(asking, parts)]))
    np.testing.assert_array_equal(found, [array] * (len(rows) + len(parts)))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "zip", "saved", "dataset", "stream"])
def test_each_kind_of_table_and_paths_beside_the_file(kind):
    Path("data/in").mkdir(parents=True)
    Path("data/in/a.png").write_bytes(encoded())
    Path("in").mkdir()
    Path("in/a.png").write_bytes(encoded(picture(5)))  # which the working folder would give
    write_rows("data/rows.jsonl", ["in/a.png", None])
    Path("data/rows.csv").write_text('question,answer,Images\nwhy,rain,"[""in/a.png""]"\nno,yes,\n')
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.write("data/rows.jsonl", "all/rows.jsonl")
        archive.write("data/in/a.png", "all/in/a.png")
    dataset = datasets.Dataset.from_list([{"messages": TURNS, "images": it} for it in ([PICTURE], [])])
    dataset.to_parquet("data/rows.parquet")
    dataset.save_to_disk("saved")
    named = {"zip": "rows.zip", "saved": "saved", "dataset": dataset, "stream": dataset.to_iterable_dataset()}
    examples = tokenised(named.get(kind, f"data/rows.{kind}"))
    assert len(examples) == 2
    np.testing.assert_array_equal(pixels(examples), [np.asarray(PICTURE)])
    assert isinstance(dataset[0]["images"][0], Image.Image)


@pytest.mark.parametrize("as_file", [True, False])
def test_an_image_is_upright_rgb(as_file):
    (exif := Image.Exif())[0x0112] = 6  # turn it clockwise
    turned = encoded(PICTURE.resize((24, 8)), "JPEG", exif=exif)
    clear = Image.fromarray(np.array([[[0, 0, 0, 0], [255, 0, 0, 255]]] * 2, dtype=np.uint8))
    palette = Image.fromarray(np.array([[0, 1]] * 2, dtype=np.uint8), "P")
    palette.putpalette([0, 0, 0, 255, 0, 0])
    deep = Image.fromarray(np.full((2, 2), 0x8000, dtype=np.uint16))
    files = [turned, encoded(clear), encoded(palette, transparency=0), encoded(deep)]
    given = files if as_file else [Image.open(io.BytesIO(it)) for it in files]
    examples = tokenised([{"messages": TURNS, "image": it} for it in given], "idefics3")
    upright, *others = pixels(examples)
    np.testing.assert_array_equal(upright, np.rot90(Image.open(io.BytesIO(turned)), -1))
    np.testing.assert_array_equal(others, [[[[255] * 3, [255, 0, 0]]] * 2] * 2 + [np.full((2, 2, 3), 128)])
    assert "<row_2_col_1>" in seeing("idefics3")[1].decode(examples[0].sequences[0].ids)


def test_bad_images_name_their_rows_before_any_step(said):
    write_rows("data/rows.jsonl", ["good.png", "gone.png", "cut.jpg", "text.png", "pipe"])
    Path("data/good.png").write_bytes(encoded())
    Path("data/cut.jpg").write_bytes(encoded(picture(0, (64, 64)), "JPEG")[:-500])
    Path("data/text.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    os.mkfifo("data/pipe")
    with pytest.raises(InputError) as error:
        tokenised("data/rows.jsonl")
    for line, problem in enumerate(
        ["gone.png is missing", "cut.jpg cannot be decoded", "text.png is damaged", "pipe is not a file"], 2
    ):
        assert f"rows.jsonl, row {line} (line {line}): the image {Path('data').absolute()}/{problem}" in str(
            error.value
        )
    assert len(tokenised("data/rows.jsonl", on_bad_row="skip")) == 1
    assert "Skipped 4 rows" in said()
    Path("data/gone.png").write_bytes(encoded())
    assert len(tokenised("data/rows.jsonl", on_bad_row="skip")) == 2


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_damaged_image_in_a_dataset_names_its_row(is_stream):
    rows = [{"messages": TURNS, "image": {"bytes": it, "path": None}} for it in (encoded(), encoded()[:60])]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    with pytest.raises(InputError, match=r"row 2 \(index 1\): an image"):
        tokenised(dataset.to_iterable_dataset() if is_stream else dataset)


def test_a_stream_reads_the_files_of_its_own_archive():
    with zipfile.ZipFile("images.zip", "w") as archive:
        archive.writestr("a.png", encoded())
    rows = [{"messages": TURNS, "image": f"zip://a.png::{Path('images.zip').absolute()}"}]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset().cast_column("image", datasets.Image())
    np.testing.assert_array_equal(pixels(tokenised(stream)), [np.asarray(PICTURE)])


def test_grey_in_more_than_8_bits():
    files = [b"P5 2 2 65535\n" + b"\x80\x00" * 4, encoded(Image.new("F", (2, 2), 0.5), "TIFF")]
    np.testing.assert_array_equal(pixels(tokenised([{"messages": TURNS, "image": it} for it in files])), 128)


def test_a_column_of_captions_is_given_a_way_out():
    rows = [{"messages": TURNS, "image": "a red fox"}]
    with pytest.raises(InputError, match=r"a red fox is missing\. `--columns ignore=image` trains the text alone"):
        tokenised(rows)
    assert not pixels(tokenised(rows, columns="ignore=image"))


def test_tokens_that_were_stored_without_columns_for_images_still_open():
    written = store.write(
        None, ["rows"], tokenised([{"text": "a fox"}]), lambda: ({"summary": {"fingerprint": "a"}}, np.zeros(0, int))
    )
    reader = pa.ipc.open_file(written.path)
    with pa.ipc.new_file("earlier.arrow", pa.schema(list(reader.schema)[:7])) as writer:
        for batch, metadata in map(reader.get_batch_with_custom_metadata, range(reader.num_record_batches)):
            writer.write_batch(batch.select(range(7)), metadata)
    [sequence] = store.Store(Path("earlier.arrow"), ["rows"])[0].sequences
    np.testing.assert_array_equal(sequence.ids, written[0].sequences[0].ids)


def test_no_url_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://me:secret@127.0.0.1:{server.getsockname()[1]}/a.png"
        dataset = datasets.Dataset.from_list([{"messages": TURNS, "image": url}]).cast_column("image", datasets.Image())
        parts = [{"type": "image", "url": url}, {"type": "image_url", "image_url": {"url": url}}]
        for data in (
            dataset,
            dataset.to_iterable_dataset(),
            [{"messages": TURNS, "images": [url]}],
            *([asking(it)] for it in parts),
        ):
            with pytest.raises(InputError, match=r"row 1 .*me:<hidden>@.* is a URL, and none is fetched"):
                tokenised(data)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_token_cache_follows_the_images_and_the_processor(said):
    def is_cached(path="data/rows.jsonl", **options):
        before = said().count("from the cache")
        [example] = tokenised(path, "idefics3", **options)
        return said().count("from the cache") > before, example.sequences[0]

    for folder, seed in (("data", 0), ("copy", 1)):
        write_rows(f"{folder}/rows.jsonl", ["a.png"])
        picture(seed).save(f"{folder}/a.png")
    first = is_cached()[1]
    assert is_cached()[0]
    assert is_cached("copy/rows.jsonl")[1].image_keys != first.image_keys
    processor = seeing("idefics3")[1]
    processor.image_processor.image_mean = [0.1] * 3
    assert is_cached(processor=processor)[1].image_keys != first.image_keys
    picture(2, (16, 8)).save("data/a.png")
    assert len(is_cached()[1]) < len(first)


def test_examples_hold_no_pixels():
    files = [encoded(picture(n, (200, 200)), "BMP") for n in range(20)]
    opened = Image.open(io.BytesIO(files[0]))
    rows = [{"messages": TURNS, "image": it} for it in (*files[1:], opened)]
    tokenised(rows)
    tracemalloc.start()
    try:
        examples = tokenised(rows)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 4 * len(files[0])
    assert opened.tile  # which loading clears
    assert len(pixels(examples)) == 20


def test_looking_for_images_leaves_a_stream_in_its_place():
    class Stream:
        at = 0

        def __iter__(self):
            while self.at < 3:
                self.at += 1
                yield {"messages": TURNS, "image": picture(self.at)}

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    np.testing.assert_array_equal(pixels(tokenised(Stream())), [np.asarray(picture(n)) for n in (1, 2, 3)])


def test_a_model_for_text_says_that_it_leaves_the_images_out(said):
    trainer("sft", [{"messages": TURNS, "image": PICTURE}])
    assert "'image' is not used: the model takes no images" in said()
    with pytest.raises(InputError, match=r"row 1 .*part of type 'image', but the model takes no images"):
        trainer("sft", [asking({"type": "image", "image": PICTURE})])
