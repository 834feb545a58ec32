"""A tiny model and eight uneven rows for each kind of task, with its loss worked out from the logits."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from support.models import tiny_model

WORDS = 60
LENGTHS = [3, 20, 4, 11, 2, 9, 14, 5]
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
_BERT = _BLOCKS | _NO_DROPOUT | {"vocab_size": WORDS, "initializer_range": 0.2}
_VIT = _BLOCKS | {"image_size": 8, "patch_size": 4, "initializer_range": 0.2}
_BART = {"vocab_size": WORDS, "d_model": 16, "dropout": 0.0, "init_std": 0.2, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
_WAV2VEC2 = _BLOCKS | {
    "vocab_size": WORDS,
    "conv_dim": (8,),
    "conv_stride": (4,),
    "conv_kernel": (4,),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "feat_extract_norm": "layer",
    "mask_time_prob": 0.0,
    "initializer_range": 0.2,
    **dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"], 0.0),
}


def pad(rows):
    """A collator for any of the tasks."""
    batch = {}
    for name in rows[0]:
        values = [torch.as_tensor(row[name]) for row in rows]
        filler = -100 if name == "labels" else 0
        batch[name] = pad_sequence(values, True, filler) if values[0].ndim == 1 else torch.stack(values)
    return batch


def token_loss(outputs, labels, reduction="mean"):
    return functional.cross_entropy(outputs["logits"].flatten(0, -2), labels.flatten(), reduction=reduction)


def next_token_loss(outputs, labels, reduction="mean"):
    return token_loss({"logits": outputs["logits"][:, :-1]}, labels[:, 1:], reduction)


@dataclass
class Task:
    model: nn.Module
    rows: list
    unit: str
    loss_of_logits: Callable = token_loss


class Tagger(nn.Module):
    """A plain module that takes no `**kwargs` and returns a dict."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = {"logits": self.head(self.embedding(input_ids).tanh())}
        return outputs if labels is None else {"loss": token_loss(outputs, labels), **outputs}


def task(name):
    torch.manual_seed(0)
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(4, WORDS), k=count)

    def text(length, **more):
        return {"input_ids": words(length), "attention_mask": [1] * length, **more}

    def sound(length):
        return {"input_values": torch.randn(80 + 8 * length), "attention_mask": [1] * (80 + 8 * length)}

    def composite(kind, encoder):
        decoder = hf.BertConfig(**_BERT, is_decoder=True, add_cross_attention=True)
        config = getattr(hf, f"{kind}Config").from_encoder_decoder_configs(encoder, decoder)
        config.decoder_start_token_id, config.pad_token_id = 2, 0
        return getattr(hf, f"{kind}Model")(config)

    def sparse(length):
        return [word if place == 0 or rng.random() < 0.4 else -100 for place, word in enumerate(words(length))]

    def squared_error(outputs, labels, reduction="mean"):
        return functional.mse_loss(outputs["logits"][:, 0], labels, reduction=reduction)

    causal = [(row := text(n)) | {"labels": row["input_ids"]} for n in LENGTHS]
    tagged = [text(n, labels=sparse(n)) for n in LENGTHS]
    classified = [text(n, labels=n % 3) for n in LENGTHS]
    translated = [text(23 - n, labels=words(n)) for n in LENGTHS]
    spoken = [sound(n) | {"labels": words(n)} for n in LENGTHS]
    makers = {
        "causal LM": lambda: Task(tiny_model(), causal, "shifted_label_tokens", next_token_loss),
        "MoE": lambda: Task(
            tiny_model("mixtral", output_router_logits=True), causal, "shifted_label_tokens", next_token_loss
        ),
        "masked LM": lambda: Task(hf.BertForMaskedLM(hf.BertConfig(**_BERT)), tagged, "label_tokens"),
        "T5": lambda: Task(
            hf.T5ForConditionalGeneration(
                hf.T5Config(
                    vocab_size=WORDS,
                    d_model=16,
                    d_kv=8,
                    d_ff=24,
                    num_layers=1,
                    num_heads=2,
                    dropout_rate=0.0,
                    decoder_start_token_id=0,
                )
            ),
            translated,
            "label_tokens",
        ),
        "BART": lambda: Task(hf.BartForConditionalGeneration(hf.BartConfig(**_BART)), translated, "label_tokens"),
        "Whisper": lambda: Task(
            hf.WhisperForConditionalGeneration(
                hf.WhisperConfig(
                    **_BART, num_mel_bins=4, max_source_positions=5, pad_token_id=0, eos_token_id=1, bos_token_id=1
                )
            ),
            [{"input_features": torch.randn(4, 10), "labels": words(n)} for n in LENGTHS],
            "label_tokens",
        ),
        "token classification": lambda: Task(
            hf.BertForTokenClassification(hf.BertConfig(**_BERT, num_labels=WORDS)), tagged, "label_tokens"
        ),
        "sequence classification": lambda: Task(
            hf.BertForSequenceClassification(hf.BertConfig(**_BERT, num_labels=3)), classified, "label_tokens"
        ),
        "Llama's sequence head": lambda: Task(
            hf.LlamaForSequenceClassification(tiny_model(pad_token_id=0, num_labels=3).config),
            classified,
            "label_tokens",
        ),
        "image classification": lambda: Task(
            hf.ViTForImageClassification(hf.ViTConfig(**_VIT, num_labels=3)),
            [{"pixel_values": torch.randn(3, 8, 8), "labels": n % 3} for n in LENGTHS],
            "label_tokens",
        ),
        "regression": lambda: Task(
            hf.BertForSequenceClassification(hf.BertConfig(**_BERT, num_labels=1)),
            [text(n, labels=n / 7) for n in LENGTHS],
            "examples",
            squared_error,
        ),
        "extractive QA": lambda: Task(
            hf.BertForQuestionAnswering(hf.BertConfig(**_BERT)),
            [text(n, start_positions=n // 3, end_positions=n - 1) for n in LENGTHS],
            "label_tokens",
            None,
        ),
        "CTC sum": lambda: Task(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**_WAV2VEC2)), spoken, "nothing", None),
        "CTC mean": lambda: Task(
            hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**_WAV2VEC2, ctc_loss_reduction="mean")), spoken, "examples", None
        ),
        "text encoder-decoder": lambda: Task(
            composite("EncoderDecoder", hf.BertConfig(**_BERT)), translated, "label_tokens"
        ),
        "vision encoder-decoder": lambda: Task(
            composite("VisionEncoderDecoder", hf.ViTConfig(**_VIT)),
            [{"pixel_values": torch.randn(3, 8, 8), "labels": words(n)} for n in LENGTHS],
            "label_tokens",
        ),
        "speech encoder-decoder": lambda: Task(
            composite("SpeechEncoderDecoder", hf.Wav2Vec2Config(**_WAV2VEC2)), spoken, "label_tokens"
        ),
        "plain module": lambda: Task(Tagger(), tagged, "label_tokens"),
    }
    return list(makers) if name is None else makers[name]()


NAMES = task(None)
