"""Chat templates written for the tests in the styles of real families, and two kinds of tokenizer to go with them."""

from functools import cache
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from support.text import CHATML, WORDS

MARKERS = ["<s>", "</s>", "<|open|>", "<|close|>", "<|head|>", "<|body|>", "<start_of_turn>", "<end_of_turn>"]


class Style(NamedTuple):
    template: str
    closing: str
    before_answer: str = ""


STYLES = {
    "ChatML": Style(CHATML, "<|close|>"),
    "Llama 3": Style(
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>{{ '\n\n' + m.content | trim }}<|close|>"
        "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>{{ '\n\n' }}{% endif %}",
        "<|close|>",
    ),
    "Gemma": Style(
        "{{ bos_token }}{% set lead = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
        "{{ lead if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "<end_of_turn>",
    ),
    "Mistral": Style(
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }} [/INST]"
        "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}",
        "</s>",
        before_answer=" ",
    ),
    "reasoning": Style(
        CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]"), "<|close|>"
    ),
}
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
)


@cache
def _backend(kind):
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        words = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\s\w]+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "é", "雨"]
    trainer = trainers.BpeTrainer(
        vocab_size=390, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "\n\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def styled_tokenizer(template, kind="bytes"):
    """`kind` is `bytes`, or `pieces` for the style of SentencePiece."""
    backend = Tokenizer.from_str(_backend(kind))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
