"""A model of any size that needs no download: random weights from a config, and a tokenizer made on the spot."""

import json

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_config(file, **changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(**(json.loads(file.read_text()) | tokens | changes))


def learnt_tokenizer(text_files, size):
    learner = ByteLevelBPETokenizer()
    learner.train(list(map(str, text_files)), size, show_progress=False, special_tokens=SPECIAL)
    return _wrapped(learner._tokenizer)


def numeral_tokenizer(size):
    """One that reads "7 12" as the tokens 7 and 12, for trainers that take only text."""
    names = SPECIAL + [str(number) for number in range(len(SPECIAL), size)]
    backend = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, unk_token=SPECIAL[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _wrapped(backend)


def _wrapped(backend):
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=TEMPLATE
    )


def save_random_model(config, tokenizer, folder, device, seed=0):
    """In bf16, as published models are."""
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
