"""All the settings that decide a table's examples, and the key under which those are cached."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from truestep import __version__
from truestep.config import roles
from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.processing import ImageProcessing
from truestep.data.encoding.response_templates import ResponseTemplates
from truestep.data.examples import TokenSequence
from truestep.data.formats.catalog import Format
from truestep.data.reading.tables import Table


@dataclass(frozen=True)
class Truncation:
    max_length: int | None
    keep_end: bool = False
    splits_text: bool = False
    max_prompt_length: int | None = None
    drops_long: bool = False
    """Whether a row with a sequence over `max_length` is dropped, and not cut."""
    spares_images: bool = False
    """Whether a sequence with images is left whole."""

    def surplus_of_prompt(self, sequences: list[TokenSequence]) -> int:
        """Count the first tokens to cut. The prompt is what comes before any sequence's first trained token."""
        if self.max_prompt_length is None:
            return 0
        length = min((int(it.targets[0]) for it in sequences if it.trained_count), default=0)
        return max(0, length - self.max_prompt_length)

    def __call__(self, sequence: TokenSequence) -> TokenSequence:
        """Cut a sequence, but never through an image. Nothing is left of one whose answer would lose its image."""
        limit, images = self.max_length, sequence.images
        if limit is None or len(sequence) <= limit or (images and self.spares_images):
            return sequence
        if self.keep_end:
            return without_start(sequence, len(sequence) - limit)
        return sequence[: next((it.start for it in images if it.start < limit < it.end), limit)].without_idle_images()


def without_start(sequence: TokenSequence, count: int) -> TokenSequence:
    return sequence[:0] if sequence.images and count > sequence.images[0].start else sequence[count:]


@dataclass(frozen=True)
class TokenRecipe:
    """All that decides a table's examples, and so the key under which they are cached."""

    tokenizer: PreTrainedTokenizerBase | None
    formats: Sequence[Format]
    truncation: Truncation
    needs_every_sequence: bool = False
    """Whether a row is dropped too if just one of its sequences has nothing to train, as a pair is."""
    keeps_cut_off: bool = False
    """Whether a row whose end is cut has the next tokens in its field `cut_off`: up to `max_length` of them."""
    weight_column: str | None = None
    defers_numbers: bool = False
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    as_chat: bool | None = None
    skips_bad_rows: bool = False
    day: date | None = None
    text_field: str = "text"
    completion_only: bool | None = None
    assistant_only: bool | None = None
    templates: ResponseTemplates | None = None
    keeps_columns: bool = False
    format_row: Callable[[dict[str, Any]], str] | None = None
    shuffle_seed: int | None = None
    packing: tuple[int, str] | None = None
    """The length of a block, and the strategy."""
    encoder: type[Encoder] = Encoder
    images: ImageProcessing | None = None
    """Set where images are trained on."""
    refuses_images: bool = False
    """Otherwise, whether a row with an image is an error, or its column is only unused."""
    positions: int | None = None
    """Of the model, if it has only so many. A prompt must leave one free."""

    @property
    def is_of_prompts(self) -> bool:
        return self.formats[0].is_prompt

    def key(self, table: Table) -> str | None:
        """Compute the cache's key, or None where the tokens depend on code that a key cannot describe."""
        contents, tokenizer = table.contents(), tokenizer_facts(self.tokenizer)
        readers = [getattr(it.read, "func", it.read) for it in self.formats]
        is_ours = not self.format_row and all(it.__module__.startswith("truestep.data.") for it in readers)
        if not is_ours or tokenizer is None or not contents.is_complete:
            return None
        formats = [(it.name, it.optional, read.__name__) for it, read in zip(self.formats, readers, strict=True)]
        settings = {it.name: getattr(self, it.name) for it in fields(self)}
        return key_of(contents.digest, table.side, settings | {"tokenizer": tokenizer, "formats": formats})


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([_code(), *facts], default=repr).encode()).hexdigest()[:32]


def tokenizer_facts(tokenizer: PreTrainedTokenizerBase | None) -> list[object] | None:
    """Describe a tokenizer for the key. Returns None if it runs Python code of its own, which no key can describe."""
    if tokenizer is None:
        return []
    kind, backend = type(tokenizer), getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not kind.__module__.startswith("transformers.") or "apply_chat_template" in vars(tokenizer):
        return None
    tokenizer("")  # the backend remembers the padding and truncation of the last call
    try:
        description = hashlib.sha256(backend.to_str().encode()).hexdigest()
    except Exception:  # all that a backend with a part written in Python raises
        return None
    options = ("chat_template", "special_tokens_map", "split_special_tokens")
    return [kind.__qualname__, description, *(getattr(tokenizer, name, None) for name in options)]


@cache
def _code() -> list[str]:
    """Hash the code that makes tokens, so that any change to it, released or not, misses the cache."""
    hasher = hashlib.sha256()
    for path in [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(roles.__file__)]:
        hasher.update(path.read_bytes())
    return [hasher.hexdigest(), __version__, *map(version, ("transformers", "tokenizers", "jinja2"))]
