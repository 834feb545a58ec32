"""The chat templates that TRL ships, each with a small tokenizer that has its markers as special tokens."""

import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_MARKER = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|assistant|user)>|\[/?[A-Z_]{4,}\]"
)


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\s\w]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["assistant\n\nuser the final analysis"], trainer)
    return backend.to_str()


def real_tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tok = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    with suppress(Exception):  # a template may piece a marker together
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        source += tok.apply_chat_template(turns, tokenize=False)
    tok.add_tokens(sorted(set(_MARKER.findall(source))), special_tokens=True)
    return tok
