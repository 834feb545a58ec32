"""Tiny models of four kinds in a folder `base`, with what it takes to train them and to compare their logits."""

from dataclasses import dataclass

import torch
import transformers as hf

from support.models import VOCABULARY_SIZE, tiny_model
from support.oracle import gap
from support.runs import trainer
from support.text import tokenizer
from truestep.cli.main import main

IDS = torch.tensor([[5, 9, 33, 7, 12, 40]])
ROWS = [[5 + (n * m) % 50 for m in range(1, 7)] for n in range(1, 9)]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {"vocab_size": VOCABULARY_SIZE, "num_key_value_heads": 4, "head_dim": 8, "initializer_range": 0.15}
_TOWER = _SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}

HAS_OLDER_TRANSFORMERS = tuple(map(int, hf.__version__.split(".")[:2])) < (5, 27)


def qwen3_5(layer_types=("linear_attention", "full_attention")):
    linear = {f"linear_{it}_head_dim": 8 for it in ("key", "value")}
    linear |= {f"linear_num_{it}_heads": 2 for it in ("key", "value")}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    text = _TEXT | linear | {"layer_types": list(layer_types), "rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 2, "num_position_embeddings": 4}
    return hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=text, vision_config=tower))


def gemma3():
    config = hf.Gemma3Config(text_config=_TEXT, vision_config=_TOWER, mm_tokens_per_image=4, image_token_index=399)
    return hf.Gemma3ForConditionalGeneration(config)


def llama4():
    text = _TEXT | {"intermediate_size_mlp": 48, "num_local_experts": 2, "router_aux_loss_coef": 0.0}
    tower = _TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    return hf.Llama4ForConditionalGeneration(hf.Llama4Config(text_config=text, vision_config=tower))


def bert():
    """It is stored as a masked language model, and so without a pooler or a classifier."""
    return hf.BertForMaskedLM(hf.BertConfig(**_SIZES, vocab_size=VOCABULARY_SIZE, initializer_range=0.15))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, vocab_size=VOCABULARY_SIZE, decoder_start_token_id=0))


def store(make, folder="base"):
    torch.manual_seed(0)
    make().save_pretrained(folder)
    tokenizer().save_pretrained(folder)


@dataclass
class Kind:
    make: object
    loader: type
    task_type: str
    targets: list
    norms: list

    def load(self, folder="base"):
        return self.loader.from_pretrained(folder, **({"num_labels": 3} if self.task_type == "SEQ_CLS" else {}))

    def trainer(self, model, objective="any", **options):
        labelled = [{"labels": n % 3 if self.task_type == "SEQ_CLS" else ids} for n, ids in enumerate(ROWS)]
        rows = [{"input_ids": ids, "attention_mask": [1] * 6} | it for ids, it in zip(ROWS, labelled, strict=True)]
        if objective == "dpo":
            rows = [{"prompt_ids": [3], "chosen_ids": ids, "rejected_ids": ids[::-1]} for ids in ROWS]
        settings = {"per_device_train_batch_size": 2, "optim": "adamw_torch", "learning_rate": 0.01}
        return trainer(objective, rows, model, eval_dataset=rows[:2], **settings | options)


_DECODER = ["q_proj", "v_proj"]
KINDS = {
    "causal": Kind(
        lambda: tiny_model(num_key_value_heads=4), hf.AutoModelForCausalLM, "CAUSAL_LM", _DECODER, ["input_layernorm"]
    ),
    "vision-language": Kind(qwen3_5, hf.AutoModelForImageTextToText, "CAUSAL_LM", _DECODER, ["input_layernorm"]),
    "encoder": Kind(bert, hf.AutoModelForSequenceClassification, "SEQ_CLS", ["query", "value"], ["LayerNorm"]),
    "encoder-decoder": Kind(t5, hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM", ["q", "v"], ["layer_norm"]),
}
CAUSAL, SEEING, ENCODER, _ = KINDS.values()


def logits(model, **more):
    was_training = model.training
    more |= {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        found = model.eval()(input_ids=IDS, attention_mask=torch.ones_like(IDS), **more).logits
    model.train(was_training)
    return found.float()


def assert_gives(model, expected):
    assert gap(logits(model), expected) < 1e-5


def trained(run):
    """Train and save, and return the logits."""
    before = logits(run.model)
    run.train()
    run.save_model()
    after = logits(run.model)
    assert gap(after, before) > 1e-4
    return after


def merge(folder="out", *flags):
    assert main(["merge", "--model", folder, "--output_dir", "merged", *flags]) == 0
    return "merged"


class Steered(hf.TrainerCallback):
    """Makes `best_step` the best by its `eval_loss`, and keeps the logits of each evaluation."""

    def __init__(self, best_step):
        self.best_step, self.logits = best_step, {}

    def on_evaluate(self, args, state, control, model, metrics, **_):
        self.logits[state.global_step] = logits(model)
        metrics["eval_loss"] = float(state.global_step != self.best_step)


def assert_resumes_and_keeps_the_best(build, best_step=2, resumed_step=2):
    """`build(**options)` makes a trainer. Leaves the best model in `out`, and returns its logits."""

    def run(seed, checkpoint=None):
        torch.manual_seed(seed)  # what is drawn in loading differs between a job and the one that resumes it
        options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": resumed_step}
        it = build(load_best_model_at_end=True, **options)
        it.add_callback(steered := Steered(best_step))
        it.train(checkpoint)
        return it, steered.logits

    unbroken, expected = run(1)
    assert gap(expected[4], expected[best_step]) > 1e-6
    assert torch.equal(logits(unbroken.model), expected[best_step])
    resumed, found = run(2, f"out/checkpoint-{resumed_step}")
    assert torch.equal(found[4], expected[4])
    assert torch.equal(logits(resumed.model), expected[best_step])
    resumed.save_model()
    return expected[best_step]
