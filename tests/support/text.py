"""A small byte-level tokenizer, chat templates in several styles, and model-written rows."""

import random
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from support.models import VOCABULARY_SIZE

WORDS = ["the", "red", "fox", "runs", "over", "a", "quiet", "hill", "yes", "no", "why", "rain", "falls", "today"]
SPECIAL = ["<s>", "</s>", "<|open|>", "<|close|>"]

_EACH_TURN = "{% for m in messages %}<|open|>{{ m.role }}\n{{ CONTENT }}<|close|>\n{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
CHATML = _EACH_TURN.replace("CONTENT", "m.content") + _PROMPT
DROPS_EARLIER_REASONING = (
    _EACH_TURN.replace("CONTENT", "m.content if loop.last else m.content.split('</think>')[-1]") + _PROMPT
)
ENDS_WITH_EOS = CHATML + "{% if not add_generation_prompt %}</s>{% endif %}"
PROMPTS_FOR_REASONING = CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
SYSTEM_IN_LAST_USER_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{% if loop.last %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}[A]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f"{word} {word}\n\n" for word in [*WORDS, "user", "assistant", "Answer"]], trainer)
    return backend.to_str()


def tokenizer(chat_template=CHATML, adds="$A"):
    """`adds` is what the tokenizer puts around a text, such as `<s> $A`. The pad token is the EOS token."""
    backend = Tokenizer.from_str(_trained())
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def rows(kind, count, seed=0):
    """Uneven rows that often open with the same words."""
    rng = random.Random(seed)

    def phrase():
        return " ".join(rng.choices(WORDS[:2], k=rng.randint(0, 2)) + rng.choices(WORDS, k=rng.randint(1, 9)))

    makers = {
        "text": lambda: {"text": phrase()},
        "messages": lambda: {"messages": [f(phrase()) for f in [user, assistant] * rng.randint(1, 2)]},
        "completion": lambda: {"prompt": phrase() + " ", "completion": phrase()},
        "chat completion": lambda: {"prompt": [user(phrase())], "completion": [assistant(phrase())]},
        "pair": lambda: {"prompt": phrase() + " ", "chosen": phrase(), "rejected": phrase()},
        "chat pair": lambda: {
            "prompt": [user(phrase())],
            "chosen": [assistant(phrase())],
            "rejected": [assistant(phrase())],
        },
    }
    return [makers[kind]() for _ in range(count)]


def token_rows(objective, count, seed=0):
    """Tokenised rows over a few tokens, so that they share prefixes by chance as well as by design."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices([5, 6], k=rng.randint(1, 3)) + rng.choices(range(4, 60), k=rng.randint(0, most))

    opening = [9, 8, 7]
    if objective == "dpo":
        return [
            {"prompt_ids": opening + tokens(8), "chosen_ids": tokens(9), "rejected_ids": tokens(4)}
            for _ in range(count)
        ]
    parts = [(opening + tokens(8), tokens(12)) for _ in range(count)]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in parts]


def rows_of_a_wide_tree():
    """Many short answers to one long prompt."""
    return [{"input_ids": [*range(10, 70), 100 + n, 5, 6], "labels": [-100] * 61 + [5, 6]} for n in range(20)]
