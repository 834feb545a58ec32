"""Tokenises a row with images as any other, but with each image's tokens in the place of its placeholder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from truestep.data.encoding.processing import Expansion, ImageProcessing
from truestep.data.encoding.tokenizer_calls import Plan, Tokenised
from truestep.data.examples import TokenSequence
from truestep.data.formats.content import IMAGE, Completions, Dialogue, Message, Text, turns_of
from truestep.data.formats.images import count_of
from truestep.data.images import Picture, PlacedImage, digest_of
from truestep.data.rows import RowError
from truestep.errors import InputError

WithImages = Text | Dialogue | Completions
_IN_ANY_DATA = "<image>"  # as LLaVA's data marks an image, whatever the model


def plan_with_images(content: WithImages, processing: ImageProcessing, plan_text: Callable[[WithImages], Plan]) -> Plan:
    if processing.obstacle:
        raise InputError(
            f"{processing.obstacle}, so only SFTTrainer trains on its images: from a list or a dataset whose first row "
            "has `image` or `images`."
        )
    pictures, sizes = zip(*(it.checked() for it in content.images), strict=True)
    placeholder, expansions = processing.placeholder, processing.expansions(sizes)
    content = _with_places(content, processing)
    plan = plan_text(content)
    _check_places(content, plan.texts, expansions, processing)
    pieces = [text.split(placeholder) for text in plan.texts]
    # A processor may prepare an image differently beside others.
    row = " ".join([processing.identity, *(it.digest for it in pictures)])
    keys = [digest_of(f"{row} {number}".encode()) for number in range(len(pictures))]

    def finish(found: list[Tokenised]) -> list[TokenSequence]:
        moved = [_moved(it, its, placeholder, expansions) for it, its in zip(found, pieces, strict=True)]
        return [_with_images(it, expansions, pictures, keys, processing) for it in plan.finish(moved)]

    texts = ["".join(a + b.text for a, b in zip(its[:-1], expansions, strict=False)) + its[-1] for its in pieces]
    return Plan(texts, plan.are_plain, finish)


def _with_places(content: WithImages, processing: ImageProcessing) -> WithImages:
    """Mark where each image is. Those without a place of their own open the first question."""
    count, placeholder = len(content.images), processing.placeholder

    def in_text(text: str) -> str:
        text = text if placeholder in text else text.replace(_IN_ANY_DATA, placeholder)
        text = text if placeholder in text else placeholder * count + text
        before, last, after = text.rpartition(placeholder)
        return f"{before}{last}{processing.tokenizer.bos_token}{after}" if processing.has_a_prefix else text

    if isinstance(content, Completions) and isinstance(content.prompt, str):
        ending = "\n" * (processing.has_a_prefix and not content.prompt.endswith("\n"))
        return replace(content, prompt=in_text(content.prompt) + ending)
    if processing.has_a_prefix and not isinstance(content, Text):
        raise RowError("this model reads its prompt both ways, so a row must have a `prompt` and its answer as text")
    if isinstance(content, Text):
        if content.trained is not None and placeholder not in content.text:
            raise RowError(f"the segments need {placeholder} in the place of each image")
        return replace(content, text=in_text(content.text))
    if isinstance(content, Dialogue):
        return replace(content, messages=_in_messages(content.messages, count, placeholder))
    if len(content.completions) == 1:
        turns, split = _in_messages(turns_of(content), count, placeholder), len(content.prompt)
        return replace(content, prompt=turns[:split], completions=(turns[split:],))
    return replace(content, prompt=_in_messages(content.prompt, count, placeholder))


def _in_messages(messages: list[Message], count: int, placeholder: str) -> list[Message]:
    questions = [it for it in messages if it["role"] != "assistant"]
    for mark in (IMAGE, placeholder, _IN_ANY_DATA):
        if places := sum(it["content"].count(mark) for it in questions):
            if places != count:
                raise RowError(f"the row has {count_of(count)}, but its messages have places for {places}")
            marked = [it | {"content": it["content"].replace(mark, IMAGE)} for it in messages]
            return [it if it["role"] == "assistant" else new for it, new in zip(messages, marked, strict=True)]
    if (first := next((at for at, it in enumerate(messages) if it["role"] == "user"), None)) is None:
        raise RowError("the row has an image, but no turn of the user's to put it in")
    question = messages[first] | {"content": IMAGE * count + messages[first]["content"]}
    return [*messages[:first], question, *messages[first + 1 :]]


def _check_places(
    content: WithImages, texts: list[str], expansions: Sequence[Expansion], processing: ImageProcessing
) -> None:
    """Require that every image before a trained token is in the text, and nothing else that the model takes for one."""
    placeholder, count = processing.placeholder, len(expansions)
    patch = processing.tokenizer.convert_ids_to_tokens(processing.patch_token)
    turns, most = turns_of(content), max((it.count(placeholder) for it in texts), default=0)
    spelt = (it["content"] for it in turns) if turns else texts
    unwanted = {patch, placeholder} if turns else {patch} - {placeholder}
    if stray := next((it for text in spelt for it in unwanted if it in text), None):
        raise RowError(f"the text has {stray}, which the model would take for another image")
    if not turns:
        if most != count:
            raise RowError(f"the row has {count_of(count)}, but its text has places for {most}")
        return
    answers = [at for at, it in enumerate(turns) if it["role"] == "assistant" and it.get("weight") != 0]
    needed = sum(it["content"].count(IMAGE) for it in turns[: max(answers, default=0)])
    if texts and not needed <= most <= count:
        raise RowError(f"the row has {count_of(count)}, but the chat template writes {placeholder} {most} times")


def _moved(found: Tokenised, pieces: list[str], placeholder: str, expansions: Sequence[Expansion]) -> Tokenised:
    """Let the tokens of the expanded text be found by places in the text that has only placeholders."""
    ends = list(accumulate(len(it) + len(placeholder) for it in pieces[:-1]))

    def place(at: int) -> int:
        return at + sum(len(it.text) - len(placeholder) for end, it in zip(ends, expansions, strict=False) if end <= at)

    return found._replace(covering=lambda start, end: found.covering(place(start), place(end)))


def _with_images(
    sequence: TokenSequence,
    expansions: Sequence[Expansion],
    pictures: Sequence[Picture],
    keys: Sequence[str],
    processing: ImageProcessing,
) -> TokenSequence:
    """Find each image's tokens, and leave them untrained. A sequence may end before the row's last images."""
    if processing.has_a_prefix and sequence.ids[0] == processing.tokenizer.bos_token_id:
        sequence = sequence[1:]  # its BOS follows the images
    ids, trained, images, end = sequence.ids, sequence.trained.copy(), [], 0
    for expansion, picture, key in zip(expansions, pictures, keys, strict=True):
        size, starts = len(expansion.ids), end + np.flatnonzero(ids[end:] == expansion.ids[0])
        if (start := next((int(it) for it in starts if np.array_equal(ids[it : it + size], expansion.ids)), -1)) < 0:
            break
        images.append(PlacedImage(start, end := start + size, picture, key))
        trained[start:end] = False
        for beside in (start - 1, end):
            if 0 <= beside < len(ids) and ids[beside] in processing.brackets:
                trained[beside] = False
    if processing.has_a_prefix:
        trained[: end + 1] = False
    return TokenSequence(ids, trained, sequence.weights, images).without_idle_images()
