"""Tiny classifiers, a short way to build their trainer, and the plain computation of a reward model's loss."""

import copy
import inspect
import random
from itertools import permutations

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from support.models import VOCABULARY_SIZE, tiny_model
from support.oracle import flat_gradient
from support.runs import PLAIN, ForwardWatcher, GradientWatcher
from support.text import assistant, rows, tokenizer, user
from truestep import RewardConfig, RewardTrainer

PAD = 1
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON = _SIZES | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.15, "pad_token_id": PAD}
_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_OTHERS = {
    "bert": _COMMON,
    "roberta": _COMMON,
    "deberta-v2": _COMMON
    | {"pooler_hidden_size": 32, "relative_attention": True, "position_biased_input": False, "pos_att_type": "p2c|c2p"},
    "modernbert": _COMMON
    | {"local_attention": 8, "classifier_pooling": "mean"}
    | {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 1, "sep_token_id": 1},
    "qwen3_5_text": _COMMON | _HEADS | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "gemma3": {
        "text_config": _COMMON | _HEADS | {"sliding_window": 6, "pad_token_id": 0},
        "vision_config": _SIZES | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1},
        "mm_tokens_per_image": 4,
    },
}


def classifier(family="llama", **changes):
    if family in _OTHERS:
        config = AutoConfig.for_model(family, **_OTHERS[family] | changes)
    else:
        config = tiny_model(family, **{"pad_token_id": PAD} | changes).config
    config.num_labels = changes.get("num_labels", 1)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def reward_trainer(data, model=None, kind=RewardTrainer, **options):
    """Options go to the trainer if it takes them, and otherwise to its settings."""
    taken = {name: options.pop(name) for name in inspect.signature(RewardTrainer).parameters if name in options}
    args = RewardConfig(options.pop("output_dir", "out"), **PLAIN | options)
    given = {} if isinstance(model, str) else {"processing_class": tokenizer()}
    return kind(classifier() if model is None else model, args, train_dataset=data, **given | taken)


def one_step(data, model=None, **options):
    """The log row and the gradient of one step over all the rows, and its forward passes."""
    options = {"global_batch_size": len(data), "max_steps": 1, "callbacks": [watcher := GradientWatcher()], **options}
    run = reward_trainer(data, copy.deepcopy(model), **options)
    forwards = ForwardWatcher(run.model)
    run.train()
    return run.state.log_history[0], watcher.gradients[0], forwards


def rankings(count, seed=0):
    """Model-written rows of two to five answers, with scores that often tie, and margins."""
    rng, phrases = random.Random(seed), iter(it["text"] for it in rows("text", 6 * count, seed))
    made = []
    for _ in range(count):
        scores = rng.sample([0, 1, *rng.choices(range(3), k=(more := rng.randint(0, 3)))], more + 2)
        answers = [next(phrases) for _ in scores]
        made.append({"prompt": next(phrases), "answers": answers, "scores": scores, "margin": rng.random()})
    return made


def texts_of(row, tok):
    """Tokenise each answer as the user of a reward model does."""
    if "answers" in row:
        dialogues = [[user(row["prompt"]), assistant(it)] for it in row["answers"]]
    elif isinstance(row["chosen"], str):
        return [tok(row.get("prompt", "") + row[it] + tok.eos_token)["input_ids"] for it in ("chosen", "rejected")]
    else:
        dialogues = [row.get("prompt", []) + row[it] for it in ("chosen", "rejected")]
    return [tok.apply_chat_template(it, return_dict=True)["input_ids"] for it in dialogues]


def plain_rewards(model, row, tok=None):
    return torch.cat([model(input_ids=torch.tensor([ids])).logits[0] for ids in texts_of(row, tok or tokenizer())])


def plain_figures(model, data, centering=0.0):
    """Equation 1 of InstructGPT, with Llama 2's margin, one text at a time through the model's own forward pass."""
    tok, by_row, every = tokenizer(), [], []
    for row in data:
        every.append(rewards := plain_rewards(model, row, tok))
        answers = zip(rewards, row.get("scores", [1, 0]), strict=True)
        pairs = [(won, lost) for (won, high), (lost, low) in permutations(answers, 2) if high > low]
        won, lost = map(torch.stack, zip(*pairs, strict=True))
        losses = -torch.log(torch.sigmoid(won - lost - row.get("margin", 0))) + centering * (won + lost) ** 2
        figures = row.get("w", 1) * losses, (won > lost).float(), won - lost
        by_row.append(torch.stack([it.mean() for it in figures]))
    every = torch.cat(every)
    figures = dict(zip(("loss", "accuracy", "margin"), torch.stack(by_row).mean(dim=0), strict=True))
    return figures | {"min_reward": every.min(), "mean_reward": every.mean(), "max_reward": every.max()}


def plain_step(model, data, centering=0.0):
    figures = plain_figures(model := copy.deepcopy(model), data, centering)
    figures["loss"].backward()
    return {name: it.item() for name, it in figures.items()}, flat_gradient(model)
