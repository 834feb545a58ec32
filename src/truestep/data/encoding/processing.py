"""What a model's processor makes of images: the text that stands for each, and the model's inputs."""

import copy
import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from truestep.data.images import Size, blank, digest_of
from truestep.data.rows import RowError
from truestep.errors import InputError, one_line

_GAP = "q7z"  # text between two images, which no processor writes itself
_OF_EVERY_TEXT = ("input_ids", "attention_mask", "labels")
_BRACKET = re.compile(r"vision_(start|end)|(start|begin|end)_of_image|(image|img)_(start|end)", re.IGNORECASE)
_SIZES_REMEMBERED = 100_000
# In other families one count may stand for several texts, as for 3 by 4 patches and 4 by 3.
_COUNTS_ITS_TILES = re.compile(r"(Idefics3|SmolVLM|Qwen2VL)ImageProcessor(Pil|Fast)?")
SMALL = (224, 56)
"""The size of an image to try a processor or a model on. Those that cut images into tiles make few of a narrow one."""


class Expansion(NamedTuple):
    """What a processor writes in place of one image's placeholder."""

    text: str
    ids: NDArray[np.int32]
    """Its tokens from the first special one to the last, which the text around it cannot change."""


class Processed(NamedTuple):
    inputs: dict[str, Any]
    """The model's arguments that describe the images."""
    ids: Tensor
    token_types: dict[str, Tensor]
    """Its arguments with a value for each of `ids`."""


class ImageProcessing:
    """The model's processor, which is loaded only once a row has an image: many need libraries that text does not."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, load: Callable[[], Any]) -> None:
        self._tokenizer, self._load = tokenizer, load
        self._expansions: dict[tuple[object, ...], list[Expansion]] = {}
        self._by_text: dict[str, Expansion] = {}
        self.is_used = False
        """Whether any dataset so far has had an image. It is the same on all ranks."""

    def __repr__(self) -> str:
        return "ImageProcessing"  # in the cache's key, which must not need the processor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_load": type(None)}  # the loader holds the model

    @cached_property
    def processor(self) -> Any:
        if not isinstance(found := self._load(), ProcessorMixin):
            raise InputError("The rows have images, so pass the model's processor as processing_class.")
        if found.tokenizer is not self._tokenizer:  # which may have been given a template, an EOS or a pad token
            found.tokenizer = self._tokenizer
        return found

    @property
    def is_loaded(self) -> bool:
        return "processor" in vars(self)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer with the processor's chat template. Its own may have no place for an image."""
        template = self.processor.chat_template
        if not template or template == self._tokenizer.chat_template:
            return self._tokenizer
        (tokenizer := copy.copy(self._tokenizer)).chat_template = template
        return tokenizer

    @property
    def placeholder(self) -> str:
        return str(getattr(self.processor, "image_token", None) or "")

    @cached_property
    def has_a_prefix(self) -> bool:
        """Whether the model reads its whole prompt both ways, as PaliGemma does."""
        return "suffix" in inspect.signature(self.processor.__call__).parameters

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides what the model is given for an image."""
        parts = self.processor, getattr(self.processor, "image_processor", None)
        facts: list[object] = [(type(it).__qualname__, getattr(it, "to_dict", dict)()) for it in parts]
        return digest_of(json.dumps(facts, sort_keys=True, default=lambda it: type(it).__name__).encode())

    @cached_property
    def brackets(self) -> list[int]:
        """The tokens that a chat template may put around an image's own."""
        return [number for token, number in self._tokenizer.get_added_vocab().items() if _BRACKET.search(token)]

    @cached_property
    def obstacle(self) -> str | None:
        """Say why the processor's images cannot be taken for stretches of tokens, if they cannot."""
        name = type(self.processor).__name__
        if not self.placeholder:
            return f"{name} has no token that stands for an image"
        try:
            self._check_any_neighbours()
            few, many = (self._call(self.processor, [[blank(SMALL)]], [self._text(1, _GAP * n)]) for n in (1, 9))
        except Exception as error:  # a processor may be anyone's code
            return f"{name} does more than put tokens in place of {self.placeholder} ({one_line(error):.200})"
        grown = (key for key, it in few.items() if getattr(it, "shape", 0) != getattr(many[key], "shape", 0))
        unknown = [key for key in grown if key not in _OF_EVERY_TEXT and not key.endswith("token_type_ids")]
        return f"{name} gives each token a {unknown[0]}" if unknown else None

    def expansions(self, sizes: Sequence[Size]) -> list[Expansion]:
        """Find the text of each of a row's images. It follows from their sizes, so no pixels are needed."""
        if (key := tuple(map(self._class_of, sizes))) not in self._expansions:
            if len(self._expansions) == _SIZES_REMEMBERED:
                self._expansions.clear()
            self._expansions[key] = list(map(self._expansion, self._texts_for(sizes)))
        return self._expansions[key]

    def _class_of(self, size: Size) -> object:
        """Return what sizes with the same text have alike. Running the processor on one may take 0.3 s."""
        resizer: Any = getattr(self.processor, "image_processor", None)
        if _COUNTS_ITS_TILES.fullmatch(type(resizer).__name__) and resizer.do_resize:
            with suppress(Exception):  # the processor says what is wrong with the size
                return "tiles", resizer.get_number_of_image_patches(size[1], size[0], {})
        return size

    def __call__(self, groups: Sequence[Sequence[Any]]) -> Processed:
        """Process PIL images. Those of a group are prepared as the images of one row."""
        given = self._call(self.processor, groups, [self._text(len(it)) for it in groups])
        types = {name: given.pop(name) for name in list(given) if name.endswith("token_type_ids")}
        inputs = {name: it for name, it in given.items() if name not in _OF_EVERY_TEXT}
        return Processed(inputs, given["input_ids"], types)

    def _check_any_neighbours(self) -> None:
        """Require that an image's text is the same beside another image or a space, which Idefics2's is not."""
        form, sizes = _GAP + "{}{} " + _GAP, [SMALL, SMALL]
        expected = form.format(*(it.text for it in self.expansions(sizes)))
        if not self.has_a_prefix and not self._heard(form.format(*[self.placeholder] * 2), sizes).endswith(expected):
            raise RowError("an image's tokens depend on what is beside it")

    def _text(self, images: int, gap: str = _GAP) -> str:
        return gap + (self.placeholder + gap) * images

    def _call(self, processor: Any, groups: Sequence[Sequence[Any]], texts: list[str]) -> dict[str, Any]:
        options = {"padding": len(texts) > 1, "add_special_tokens": False, "return_tensors": "pt"}
        if len(texts) > 1 and self._tokenizer.pad_token is None:  # the padding is never read
            processor = copy.copy(processor)
            processor.tokenizer = copy.copy(self._tokenizer)
            processor.tokenizer.pad_token = self._tokenizer.eos_token
        if _expects_values_up_to_1(getattr(processor, "image_processor", None)):  # a decoded image's go up to 255
            options["do_rescale"] = True
        return dict(processor(text=texts, images=list(map(list, groups)), **options))

    def _heard(self, text: str, sizes: Sequence[Size]) -> str:
        """Listen to what the processor asks its tokenizer to tokenise."""
        processor = copy.copy(self.processor)
        processor.tokenizer = listener = _Listener(self._tokenizer)
        try:
            self._call(processor, [list(map(blank, sizes))], [text])
        except Exception as error:
            described = " and ".join(f"{width} by {height}" for width, height in sizes)
            raise RowError(f"the processor cannot take images of {described} pixels: {one_line(error):.200}") from None
        return listener.heard

    def _texts_for(self, sizes: Sequence[Size]) -> list[str]:
        before, *texts, after = self._heard(self._text(len(sizes)), sizes).split(_GAP)
        is_framed = before.removeprefix(self._tokenizer.bos_token or "") or (after and not self.has_a_prefix)
        if is_framed or len(texts) != len(sizes):
            raise RowError("the processor changes the text around the images")
        if self.has_a_prefix:  # the BOS follows the last image, and is text
            texts = [it.removesuffix(self._tokenizer.bos_token) for it in texts]
        return texts

    def _expansion(self, text: str) -> Expansion:
        if text not in self._by_text:  # many sizes have one text, and share its memory
            ids = np.array(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=np.int32)
            if not len(special := np.flatnonzero(np.isin(ids, self._added))):
                raise RowError("the processor gives an image no special tokens")
            self._by_text[text] = Expansion(text, ids[special[0] : special[-1] + 1])
        return self._by_text[text]

    @cached_property
    def _added(self) -> list[int]:
        return [number for token, number in self._tokenizer.get_added_vocab().items() if token.strip()]

    @cached_property
    def patch_token(self) -> int:
        """The token in whose place the model puts what its vision tower gives."""
        tokens = Counter(self.expansions([SMALL])[0].ids.tolist())
        named = (getattr(it, "image_token_id", -1) for it in (self._tokenizer, self.processor))
        return int(next((it for it in named if tokens[it] == max(tokens.values())), tokens.most_common(1)[0][0]))


class _Listener:
    """Stands in for a tokenizer, and keeps the last text with `_GAP` that it was given."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self.heard = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any = None, *given: Any, **named: Any) -> Any:
        if _GAP in (first := text if isinstance(text, str) else text[0]):
            self.heard = first
        return self._tokenizer(text, *given, **named)


def _expects_values_up_to_1(images: Any) -> bool:
    """Tell whether an image processor has been told not to rescale, as for a dataset of tensors from 0 to 1."""
    mean = getattr(images, "image_mean", None)
    return getattr(images, "do_rescale", None) is False and mean is not None and bool(np.max(mean) <= 1)
