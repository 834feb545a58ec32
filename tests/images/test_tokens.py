"""Which tokens of a row with images are read and trained."""

import numpy as np
import pytest

from support.images import picture, seeing, template, tokenised
from support.text import assistant, user
from truestep import InputError
from truestep.data.examples import sequences_of

PICTURES = [picture(0), picture(1)]
DIALOGUE = [user("why"), assistant("rain"), user("rain"), assistant("the fox")]
IMAGE = "<image>" * 4


def shown(text):
    return {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": text}]}


def trained(processor, example):
    return [processor.decode(it.ids[it.targets]) for it in example.sequences]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": DIALOGUE}, {}, "rain<|close|>the fox<|close|>"),
        ({"messages": [shown("why"), DIALOGUE[1], shown("no"), DIALOGUE[3]]}, {}, "rain<|close|>the fox<|close|>"),
        ({"prompt": DIALOGUE[:3], "completion": DIALOGUE[3:]}, {}, "the fox<|close|>\n"),
        ({"prompt": "<image><image>why", "completion": " rain"}, {}, " rain</s>"),
        ({"question": "why", "answer": "rain"}, {}, "rain<|close|>"),
        ({"messages": [DIALOGUE[0], DIALOGUE[1] | {"weight": 0}, *DIALOGUE[2:]]}, {}, "the fox<|close|>"),
        ({"messages": [*DIALOGUE[:3], DIALOGUE[3] | {"train": False}], "system": "yes"}, {}, "rain<|close|>"),
        ({"text": "<image>why<image>no"}, {}, "whyno</s>"),
        (
            {"messages": DIALOGUE[:2]},
            {"assistant_only_loss": False},
            "user\nwhy<|close|>\n<|open|>assistant\nrain<|close|>\n",
        ),
    ],
)
def test_which_tokens_are_trained(row, settings, expected):
    _, processor = seeing()
    example, text = tokenised([row | {"images": PICTURES}, {"text": "the red fox", "images": []}], **settings)
    assert trained(processor, example) == [expected]
    assert [processor.decode(example.sequences[0].ids[it.start : it.end]) for it in example.sequences[0].images] == [
        IMAGE
    ] * 2
    assert not text.sequences[0].images


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl"])
def test_the_tokens_are_the_processors_and_none_of_an_image_is_trained(family):
    """Gemma's blank lines join the template's, and SmolVLM has text between its tiles."""
    _, processor = seeing(family)
    images = [picture(0, (16, 8)), picture(1, (12, 20))]
    messages = [shown("why"), assistant("rain"), user("no"), assistant("yes"), shown("\nwhy"), assistant("the fox")]
    parts = [
        it | {"content": [{"type": "text", "text": it["content"]}]} if isinstance(it["content"], str) else it
        for it in messages
    ]
    expected = processor(images=[images], text=[processor.apply_chat_template(parts)])["input_ids"][0]
    [example] = tokenised([{"messages": messages, "images": images}], family, assistant_only_loss=False)
    assert example.sequences[0].ids.tolist() == list(expected)
    words = trained(processor, example)[0].replace("<|open|>", "").replace("<|close|>", "")
    assert (
        words.split()
        == "user whyassistant rain user no assistant yes user why assistant the fox".replace("whya", "why a").split()
    )
    [example] = tokenised([{"messages": messages, "images": images}], family)
    assert trained(processor, example) == ["rain<|close|>yes<|close|>the fox<|close|>"]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_many_sizes_get_the_processors_tokens_from_few_calls(family, monkeypatch):
    _, processor = seeing(family)
    sizes = [(width, height) for width in range(5, 30, 3) for height in range(5, 30, 4)]
    text = processor.image_token
    expected = [list(processor(images=[[picture(0, it)]], text=[text])["input_ids"][0]) for it in sizes]
    calls, own = [], type(processor).__call__
    monkeypatch.setattr(type(processor), "__call__", lambda *it, **named: calls.append(1) or own(*it, **named))
    examples = tokenised([{"text": text, "image": picture(0, it)} for it in sizes], family, processor)
    found = [(it.ids[it.images[0].start : it.images[0].end]).tolist() for it in sequences_of(examples)]
    assert found == [[token for token in it if token != processor.tokenizer.bos_token_id] for it in expected]
    assert len(calls) < len(sizes) / 2


def test_a_mark_in_the_text_places_the_image_for_any_model():
    _, processor = seeing("gemma3")
    turns = [{"from": "human", "value": "why <image> no"}, {"from": "gpt", "value": "rain"}]
    [example] = tokenised([{"conversations": turns, "image": PICTURES[0]}], "gemma3")
    assert processor.decode(example.sequences[0].ids).startswith("<|open|>user\nwhy \n\n<start_of_image>")


def test_a_template_may_rewrite_past_turns():
    _, processor = seeing()
    thought = "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}"
    processor.chat_template = template().replace("{% for p", thought + "{% for p")
    messages = [user("why"), assistant("rain"), shown("no"), assistant("the fox")]
    [example] = tokenised([{"messages": messages, "image": PICTURES[0]}], processor=processor)
    assert trained(processor, example) == ["<think>the fox<|close|>", "<think>rain<|close|>"]
    assert [len(it.images) for it in example.sequences] == [1, 0]


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_max_length_never_cuts_an_image(mode, said):
    row = {"messages": [shown("why"), assistant("rain"), shown("no"), assistant("the fox")], "images": PICTURES}
    token, lengths = seeing()[1].image_token_id, []
    [whole] = tokenised([row])[0].sequences
    first, second = whole.images
    for limit in (first.end - 1, second.start + 2, second.end + 1, len(whole) - 1, len(whole) - first.start - 1):
        *kept, _ = tokenised([row, {"text": "a fox"}], max_length=limit, truncation_mode=mode)
        lengths.append([len(it.images) for example in kept for it in example.sequences])
        for sequence in (it for example in kept for it in example.sequences):
            assert len(sequence) <= limit
            assert np.flatnonzero(sequence.ids == token).tolist() == [
                at for it in sequence.images for at in range(it.start, it.start + 4)
            ]
    assert lengths == ([[], [1], [1], [2], [1]] if mode == "keep_start" else [[], [], [], [2], []])
    assert "Dropped 1 row whose images and answer do not fit within max_length" in said()


def test_the_default_max_length_leaves_rows_with_images_whole(said):
    messages = [user("the fox " * 600), assistant("rain")]
    [example] = tokenised([{"messages": messages, "image": PICTURES[0]}, {"messages": messages}])
    assert len(example.sequences[0]) > 1024
    assert "the default max_length does not apply" in said()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [shown("a"), shown("b"), assistant("c")]}, "has 1 image, but its messages have places for 2"),
        ({"text": "<image><image>"}, "has 1 image, but its text has places for 2"),
        ({"messages": [user("a"), assistant("<image>")]}, "the text has <image>"),
        ({"messages": [user("a"), shown("b") | {"role": "assistant"}]}, "an answer has an image"),
        ({"input_ids": [1, 2]}, "images need text or messages"),
    ],
)
def test_a_row_that_does_not_fit_its_images_is_named(row, problem):
    with pytest.raises(InputError, match=rf"row 1 \(index 0\): .*{problem}"):
        tokenised([row | {"image": PICTURES[0]}])


def test_a_template_that_leaves_images_out_is_refused():
    _, processor = seeing()
    processor.chat_template = template("")
    with pytest.raises(InputError, match="the chat template writes <image> 0 times"):
        tokenised([{"messages": DIALOGUE, "image": PICTURES[0]}], processor=processor)


def test_packing_that_would_cut_an_image_is_refused():
    with pytest.raises(InputError, match="has an image, which packing_strategy='wrapped' would cut"):
        tokenised([{"messages": DIALOGUE, "image": PICTURES[0]}], packing=True, packing_strategy="wrapped")
