"""A wrong kind of model and a missing library each end in an error that says what to pass or to install."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import truestep
from support.images import picture, seeing
from support.models import tiny_model
from support.oracle import flat_weights
from support.runs import PLAIN, trainer
from support.text import rows, tokenizer
from truestep import InputError
from truestep.cli.main import main

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
PROMPTS, SAMPLING = [{"prompt": "the fox"}] * 2, {"max_completion_length": 2, "per_device_train_batch_size": 2}


def classifier(**changes):
    return hf.LlamaForSequenceClassification(tiny_model(num_labels=1, pad_token_id=1, **changes).config)


def saved(model):
    model.save_pretrained("given")
    tokenizer().save_pretrained("given")
    return "given"


def file_named(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("{}")
    return Path(name).parts[0]


def built(method, data, *models, settings=None, **arguments):
    args = getattr(truestep, f"{method}Config")("out", **PLAIN | {"max_steps": 1} | (settings or {}))
    kind = getattr(truestep, f"{method}Trainer")
    return kind(*models, args=args, train_dataset=data, processing_class=tokenizer(), **arguments)


def grpo(model, reward=lambda completions, **_: list(map(len, completions)), **arguments):
    return built("GRPO", PROMPTS, model, reward, settings=SAMPLING | {"num_generations": 2}, **arguments)


ROLES = {
    "sft": lambda it: built("SFT", rows("text", 2), it),
    "dpo": lambda it: built("DPO", rows("pair", 2), it),
    "kto": lambda it: built("KTO", rows("pair", 2), it),
    "orpo": lambda it: built("ORPO", rows("pair", 2), it),
    "grpo": grpo,
    "ref_model": lambda it: built("DPO", rows("pair", 2), tiny_model(), it),
    "teacher": lambda it: built("Distillation", PROMPTS, tiny_model(), teacher_model=it, settings=SAMPLING),
}
WRONG = {
    "encoder": (lambda: hf.BertModel(hf.BertConfig(**SMALL, vocab_size=400)), "BertModel.*AutoModelForCausalLM"),
    "encoder-decoder": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)),
        "Seq2SeqTrainer",
    ),
    "classifier": (classifier, "RewardTrainer"),
    "classifier's folder": (lambda: saved(classifier()), "LlamaForSequenceClassification.*RewardTrainer"),
    "module": (lambda: torch.nn.Linear(2, 2), "a transformers model, not a Linear"),
    "tokenizer": (tokenizer, "a transformers model, not a .*Tokenizer"),
    "class": (lambda: hf.LlamaForCausalLM, "from_pretrained"),
    "wrapper": (lambda: torch.nn.DataParallel(tiny_model()), "Pass its `module`"),
    "meta": (lambda: tiny_model().to("meta"), "meta device"),
    "gguf": (lambda: file_named("model.gguf"), "GGUF is a format for serving"),
    "gguf's folder": (lambda: file_named("given/model.gguf"), "GGUF is a format for serving"),
    "weights": (lambda: file_named("model.safetensors"), "Pass the folder"),
    "unfinished run": (lambda: file_named("given/checkpoint-2/config.json"), "such as given/checkpoint-2"),
}


@pytest.mark.parametrize("role", [it if it == "sft" else pytest.param(it, marks=pytest.mark.slow) for it in ROLES])
@pytest.mark.parametrize(("make", "remedy"), WRONG.values(), ids=WRONG)
def test_what_is_no_causal_language_model_is_named_with_what_to_pass(role, make, remedy):
    with pytest.raises(InputError, match=remedy):
        ROLES[role](make()).train()


def test_a_classifier_whose_embeddings_can_be_the_head_is_taken_with_a_warning(said):
    ROLES["sft"](saved(classifier(tie_word_embeddings=True)))
    assert "is a LlamaForSequenceClassification. It is loaded as a language model" in said()


@pytest.mark.parametrize("role", ["sft", "ref_model", "teacher"])
def test_weights_that_a_models_files_lack_are_named_once(role, said):
    ROLES[role](saved(tiny_model().model)).train()
    assert said().count("'given' has no lm_head.weight in its files") == 1


def test_a_backbone_whose_embeddings_are_the_head_lacks_nothing(said):
    ROLES["sft"](saved(tiny_model(tie_word_embeddings=True).model)).train()
    assert "in its files" not in said()


def test_a_weight_that_a_stored_adapter_brings_is_not_missed_in_its_base(said):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(tiny_model().model))
    get_peft_model(base, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])).save_pretrained("adapter")
    ROLES["sft"]("adapter").train()
    assert "in its files" not in said()


@pytest.mark.parametrize("lacking", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_weight_that_was_drawn_once_and_saved_with_the_adapter_is_not_missed_again(lacking, said):
    weights = (base := tiny_model()).state_dict()
    base.save_pretrained("given", state_dict={name: it for name, it in weights.items() if name != lacking})
    run = built("SFT", rows("text", 2), "given", peft_config=LoraConfig(target_modules=["q_proj"]))
    run.train()
    run.save_model("adapter")
    assert torch.equal(*(it.model.get_base_model().get_parameter(lacking) for it in (run, ROLES["sft"]("adapter"))))
    assert said().count("in its files") == 1


def test_loading_a_reward_model_draws_no_bar_into_a_log(capfd):
    name = saved(classifier())
    capfd.readouterr()
    grpo(tiny_model(), name).train()
    assert "Loading weights" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_pipeline_is_refused_for_its_model(model_folder):
    pipeline = hf.pipeline("text-generation", model_folder)
    for build in (ROLES["sft"], truestep.Trainer, lambda it: grpo(tiny_model(), it)):
        with pytest.raises(InputError, match=r"TextGenerationPipeline\. Pass its `model`"):
            build(pipeline)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: hf.ViTModel(hf.ViTConfig(**SMALL, image_size=8, patch_size=4)), "ViTModel needs pixel_values"),
        (lambda: torch.nn.Linear(2, 2), "Linear cannot be called: missing a required argument: 'input'"),
    ],
)
def test_a_model_that_does_not_take_the_rows_is_named(make, fault):
    with pytest.raises(InputError, match=fault):
        trainer("any", [{"input_ids": [5, 6], "labels": [5, 6]}], make()).train()


@pytest.mark.slow
@pytest.mark.parametrize("role", [*ROLES, "reward", "reward model", "assigned"])
def test_a_compiled_model_trains_as_the_model_inside_it_does(role):
    def assigned(model):
        (run := ROLES["sft"](tiny_model())).model = model
        return run

    others = {
        "reward": lambda it: built("Reward", rows("pair", 2), it),
        "reward model": lambda it: grpo(tiny_model(), it, reward_processing_classes=tokenizer()),
        "assigned": assigned,
    }
    weights = []
    for wrap in (lambda it: it, lambda it: torch.compile(it, backend="eager")):
        (run := (ROLES | others)[role](wrap(classifier() if "reward" in role else tiny_model(seed=3)))).train()
        weights.append(flat_weights(run.model))
        shutil.rmtree("out")
    assert torch.equal(*weights)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM")], ids=["whole", "lora"])
def test_a_compiled_model_stays_compiled_for_the_batches_of_a_collator(adapter):
    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    def collate(examples):
        return dict.fromkeys(("input_ids", "labels"), torch.tensor([it["input_ids"][:3] for it in examples]))

    torch.compiler.reset()
    calls, model = [], torch.compile(tiny_model(), backend=backend)
    run = built("SFT", rows("text", 2), model, data_collator=collate, peft_config=adapter)
    calls.clear()
    run.train()
    assert calls


@pytest.mark.slow
def test_lora_says_nothing_of_quantisation(model_folder):
    Path("rows.json").write_text(json.dumps(rows("text", 2)))
    train = f"sft --model {model_folder} --data rows.json --output_dir run --max_steps 1 --use_peft"
    for flags in (train, "merge --model run --output_dir merged"):
        command = [sys.executable, "-m", "truestep", *flags.split()]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        assert "kernels" not in ended.stderr


@pytest.mark.parametrize(
    ("module", "flags", "package"),
    [
        ("peft", "--use_peft", "peft"),
        ("wandb", "--report_to wandb", "wandb"),
        ("mlflow", "--report_to mlflow", "mlflow"),
        ("datasets", "--data owner/name", "datasets"),
    ],
)
def test_a_missing_extra_is_named_by_a_command_that_needs_no_truestep_in_an_index(
    module, flags, package, model_folder, monkeypatch, capsys
):
    Path("rows.jsonl").write_text('{"text": "the fox"}')
    monkeypatch.setitem(sys.modules, module, None)
    assert main(f"sft --model {model_folder} --data rows.jsonl --output_dir out {flags}".split()) == 2
    assert f"pip install {package}." in capsys.readouterr().err


WITHOUT = """
import sys
from importlib.machinery import PathFinder

find, (_, hidden, *jobs) = PathFinder.find_spec, sys.argv
PathFinder.find_spec = lambda name, *rest: None if name in hidden.split() else find(name, *rest)
from truestep.cli.main import main

for number, job in enumerate(jobs):
    print("status", main([*job.split(), "--max_steps", "1", "--output_dir", f"out-{number}"]), file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "wanted"),
    [
        (
            "peft bitsandbytes datasets PIL torchvision tensorboard accelerate trl pandas sentencepiece tiktoken timm",
            {
                "": None,
                "--report_to tensorboard": "tensorboard",
                "--optim adamw_8bit": "bitsandbytes",
                "--model sees --data images.jsonl": "pillow",
                "--model pieces": "sentencepiece",
                "--model timm": "timm",
            },
        ),
        ("bitsandbytes pandas", {"--use_peft --load_in_4bit": "bitsandbytes", "--data owner/name": "pandas"}),
        ("accelerate", {"": "accelerate"}),  # which transformers then fails to import for peft
    ],
    ids=["no extra", "some", "half of peft"],
)
def test_without_its_libraries_a_job_says_what_to_install(hidden, wanted, model_folder):
    Path("rows.jsonl").write_text('{"text": "the fox"}')
    for part in seeing():
        part.save_pretrained("sees")
    picture(0).save("a.png")
    Path("images.jsonl").write_text(json.dumps({"image": "a.png", "prompt": "why", "completion": "yes"}))
    tiny_model().save_pretrained("pieces")
    Path("pieces/tokenizer.model").write_bytes(b"\n\x0e")
    Path("pieces/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    Path(file_named("timm/config.json"), "config.json").write_text('{"model_type": "timm_wrapper"}')
    jobs = [f"sft --model {model_folder} --data rows.jsonl {flags}" for flags in wanted]
    ended = subprocess.run([sys.executable, "-c", WITHOUT, hidden, *jobs], capture_output=True, text=True, timeout=600)
    assert "Traceback" not in ended.stderr
    for package, (said, status) in zip(wanted.values(), re.findall(r"(?s)(.*?)status (\d)", ended.stderr), strict=True):
        assert status == ("2" if package else "0"), said
        assert not package or re.search(rf"pip install [^.]*{package}", said)
