"""`truestep kto`, `reward` and `distill`, with `inspect`, `verify` and `merge`."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import truestep
from support.images import picture, seeing
from support.models import tiny_model
from support.oracle import flat_weights
from support.text import rows, tokenizer
from truestep.cli.main import main
from truestep.cli.options import parse

TRAINERS = {"kto": "KTO", "reward": "Reward", "distill": "Distillation"}
QUICK = {"max_steps": 2, "global_batch_size": 4, "learning_rate": 1e-2, "bf16": False, "logging_steps": 1}


def write(data, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, data)))


@pytest.fixture
def flags(model_folder):
    """Writes rows and a teacher, and gives a command's flags for them."""
    tiny_model(seed=1).save_pretrained("teacher")
    tokenizer().save_pretrained("teacher")

    def of(command, *more):
        write(rows("messages" if command == "distill" else "chat pair", 10))
        teacher = ["--teacher_model", "teacher"] if command == "distill" else []
        settings = [f"--{name}={value}" for name, value in QUICK.items()]
        return [command, "--model", model_folder, "--data", "rows.jsonl", *teacher, *settings, *more]

    return of


def loaded(command, folder):
    return (AutoModelForSequenceClassification if command == "reward" else AutoModelForCausalLM).from_pretrained(folder)


@pytest.mark.parametrize("command", TRAINERS)
def test_the_command_saves_what_the_trainer_trains(command, flags, model_folder):
    assert main(flags(command, "--output_dir", "out", "--eval_data", "rows.jsonl")) == 0
    teacher = {"teacher_model": "teacher"} if command == "distill" else {}
    args = getattr(truestep, f"{TRAINERS[command]}Config")("python", **QUICK)
    run = getattr(truestep, f"{TRAINERS[command]}Trainer")(
        model_folder, args=args, train_dataset="rows.jsonl", **teacher
    )
    before = flat_weights(run.model).clone()
    run.train()
    assert torch.equal(flat_weights(loaded(command, "out")), flat_weights(run.model))
    assert not torch.equal(before, flat_weights(run.model))
    last = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert math.isclose(last["eval_loss"], run.evaluate("rows.jsonl")["eval_loss"], rel_tol=1e-5)
    assert f"| Method | {TRAINERS[command]} |" in Path("out/README.md").read_text()


@pytest.mark.parametrize("command", TRAINERS)
def test_verify_finds_one_step_and_writes_nothing(command, flags, capsys):
    assert main(["verify", *flags(command, "--output_dir", "out")]) == 0
    assert capsys.readouterr().out.count("same") == 3
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", TRAINERS)
def test_an_adapter_is_resumed_and_merged(command, flags):
    lora = ["--use_peft", "--save_steps", "1"]
    assert main(flags(command, "--output_dir", "whole", *lora)) == 0
    assert main(flags(command, "--output_dir", "rest", *lora, "--resume_from_checkpoint", "whole/checkpoint-1")) == 0
    for name in ("whole", "rest"):
        assert main(["merge", "--model", name, "--output_dir", f"merged-{name}"]) == 0
    assert torch.equal(*(flat_weights(loaded(command, f"merged-{it}")) for it in ("whole", "rest")))


def test_whole_texts_that_share_no_prompt_are_held_out(capsys, model_folder):
    write({"chosen": "yes " * count, "rejected": "no " * count} for count in range(1, 11))
    assert len(inspected(capsys, model_folder, "reward", "--json", "--eval_fraction", "0.2").splitlines()) == 8


def inspected(capsys, model_folder, *more):
    assert main(["inspect", *more, "--model", model_folder, "--data", "rows.jsonl"]) == 0
    return capsys.readouterr().out


def test_inspect_shows_each_answers_thumb(capsys, model_folder):
    write(row | {"label": label} for row, label in zip(rows("completion", 3), ["yes", "no", "yes"], strict=True))
    lines = inspected(capsys, model_folder, "kto", "--json").splitlines()
    assert [json.loads(it)["label"] for it in lines] == [True, False, True]
    shown = " ".join(inspected(capsys, model_folder, "kto").split())
    assert "for KTO" in shown
    assert "labelled good 2 labelled bad 1" in shown
    assert "(line 2), bad:" in shown
    assert "for KTO" in inspected(capsys, model_folder, "--columns", "label=label")


def test_inspect_shows_ranks_and_margins(capsys, model_folder):
    write([{"prompt": "one", "chosen": " two", "rejected": " three", "margin": 1.5}])
    found = json.loads(inspected(capsys, model_folder, "reward", "--json"))
    assert (found["ranks"], found["margin"]) == ([1, 2], 1.5)
    shown = inspected(capsys, model_folder, "reward")
    assert "rank 2 of 2, margin 1.5" in shown
    assert "one three" in shown
    assert "trained" not in shown.lower()


def test_inspect_shows_where_the_images_are(capsys):
    for part in seeing("llava"):
        part.save_pretrained("seeing")
    picture(0).save("one.png")
    write([{"image": "one.png", "question": "why", "answer": "rain"}])
    [sequence] = json.loads(inspected(capsys, "seeing", "--json"))["sequences"]
    [(start, end)] = sequence["images"]
    assert (end - start, len({*sequence["input_ids"][start:end]}), any(sequence["trained"][:end])) == (4, 1, False)
    assert "[4 times <image>]" in inspected(capsys, "seeing")


def test_inspect_refuses_a_teacher_with_other_tokens(capsys, flags):
    given = flags("distill")
    assert main(["inspect", *given]) == 0
    vocabulary = json.loads(Path("teacher/tokenizer.json").read_text())
    tokens = vocabulary["model"]["vocab"]
    first, second = list(tokens)[-2:]
    tokens[first], tokens[second] = tokens[second], tokens[first]
    Path("teacher/tokenizer.json").write_text(json.dumps(vocabulary))
    assert main(["inspect", *given]) == 2
    assert "teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ("--max_length 9", None),
        ("--beta 0.2", "dpo"),
        ("--eos_token x", "sft"),
        ("--desirable_weight 2 --beta 0.2", "kto"),
        ("--loss_type apo_zero_unpaired", "kto"),
        ("--center_rewards_coefficient 0.1", "reward"),
        ("--teacher_model name --beta 0", "distill"),
    ],
)
def test_inspect_tells_the_method_from_its_settings(given, method):
    inspection = parse(["inspect", "--model", "name", "--data", "rows.jsonl", *given.split()])
    assert inspection.method == method
    assert inspection.job_for(method or "sft").model == "name"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("inspect --desirable_weight 2 --teacher_model x", "--desirable_weight is a setting of kto, and --teacher_m"),
        ("inspect reward --ref_model x", "ref_model"),
        ("reward --ref_model x", "--ref_model"),
        ("sft --teacher_model x", "--teacher_model"),
        ("distill", "teacher_model"),
    ],
)
def test_a_setting_of_another_method_or_a_missing_teacher_is_named(given, message, capsys, model_folder):
    write(rows("messages", 2))
    assert main([*given.split(), "--model", model_folder, "--data", "rows.jsonl"]) == 2
    assert message in capsys.readouterr().err
