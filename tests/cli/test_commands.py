import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from support.text import rows
from truestep import DPOConfig, SFTConfig
from truestep.cli.main import main
from truestep.cli.options import parse
from truestep.config.base import declared_fields

REQUIRED = ["--model", "name", "--data", "rows.jsonl"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def write_rows(kind, count=10, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows(kind, count))))


def logged(folder="out"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_dpo_from_the_installed_command_prints_plain_lines(model_folder):
    write_rows("chat pair")
    command = [Path(sys.executable).with_name("truestep"), "dpo", "--model", model_folder, "--data", "rows.jsonl"]
    flags = ["--output_dir", "out", "--eval_fraction", "0.2", "--logging_first_step", "--learning_rate", "1e-3"]
    done = subprocess.run([*command, *flags, "--no_bf16"], capture_output=True, env=ONE_THREAD | {"FORCE_COLOR": "1"})
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    assert re.search(rb"training 1/3  loss 0.6931  [\d,]+ tokens/s  0:00:\d\d left\n", done.stderr)
    assert not re.search(rb"[\r\x1b]", done.stderr)
    assert "eval_rewards/accuracies" in logged()[-1]
    assert AutoModelForCausalLM.from_pretrained("out").config.model_type == "llama"


def test_sft_as_a_module_draws_a_bar_on_a_terminal(model_folder):
    write_rows("messages")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "truestep", "sft", "--model", model_folder, "--data", "rows.jsonl"]
    process = subprocess.Popen(
        [*command, "--eval_data", "rows.jsonl", "--eval_strategy", "epoch", "--logging_steps", "1"],
        stderr=theirs,
        env=ONE_THREAD | {"TERM": "xterm", "COLUMNS": "120", "TTY_INTERACTIVE": "1"},
    )
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as an error
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait() == 0
    assert re.search(r"training .*━.*\d/6.* loss \d\.\d+  [\d,]+ tokens/s  0:00:\d\d left", screen.decode())
    assert [row["step"] for row in logged("trainer_output") if "eval_loss" in row] == [2, 4, 6]


@pytest.mark.parametrize(("command", "config_class"), [("sft", SFTConfig), ("dpo", DPOConfig)])
def test_every_field_is_a_flag(command, config_class, capsys):
    lists = {"label_names": "labels", "include_for_metrics": "loss", "loss_weights": "1"}
    lists |= {"report_to": "none", "sample_prompts": "why", "allow_changed": "data"}
    flags = [
        part
        for f in declared_fields(config_class).values()
        for part in (f"--{f.name}", str(lists.get(f.name, f.default)))
    ]
    expected = config_class(**{name: [value] for name, value in lists.items() if hasattr(config_class, name)})
    assert parse([command, *REQUIRED, *flags]).settings == expected
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    assert set(flags[::2]) <= set(capsys.readouterr().out.split())


def test_flags_take_either_spelling_and_override_the_recipe():
    Path("run.yaml").write_text(
        "model_name_or_path: a-model\ndataset_name: rows.jsonl\nlearning_rate: 1e-4\nmax-length: 64\n"
        "packing: true\nsave_strategy: no\nreport_to: none\nseed: 1\n"
    )
    flags = ["--config", "run.yaml", "--seed=2", "--output-dir=my-run", "--no-packing", "--use-cpu", "--bf16", "False"]
    job = parse(["sft", *flags, "--model_init_kwargs", '{"dtype": "auto"}', "--push_to_hub", "false"])
    assert (job.model, job.data) == ("a-model", "rows.jsonl")
    assert job.settings == SFTConfig(
        "my-run",
        learning_rate=1e-4,
        max_length=64,
        save_strategy="no",
        report_to="none",
        seed=2,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "auto"},
    )


@pytest.mark.parametrize(
    ("arguments", "recipe", "message"),
    [
        ([], None, "required: command"),
        (["sft", "--model", "name"], None, "--data must be given"),
        (["sft", *REQUIRED, "--lerning-rate", "1"], None, "Did you mean '--learning_rate'?"),
        (["sft", *REQUIRED, "--learning", "1"], None, "--learning is not a flag"),
        (["sft", *REQUIRED, "--ref_model", "name"], None, "--ref_model is not a flag of `truestep sft`"),
        (["sft", *REQUIRED, "--data", "more.jsonl"], None, "does not exist"),
        (["sft", "--config", "run.yaml"], "run_name: 2024-13-45", "run.yaml is not valid YAML"),
        (["dpo", *REQUIRED, "--beta", "0"], None, "beta must be above 0"),
        (["dpo", *REQUIRED, "--loss_type", "kto"], None, "loss_type must be a list, each item one of"),
        (["sft", *REQUIRED, "--eval_fraction", "1"], None, "eval_fraction must be below 1"),
        (
            ["sft", "--model", "name", "--data", "row.jsonl"],
            None,
            "row.jsonl does not exist. Did you mean 'rows.jsonl'",
        ),
        (["sft", "--model", "name", "--data", "\x1b[2J"], None, r"\x1b[2J does not exist"),
        (["sft", "--model", "./nowhere", "--data", "rows.jsonl"], None, "there is no folder nowhere"),
        (["sft", "--config", "absent.yaml"], None, "absent.yaml cannot be read"),
        (["sft", "--config", "run.yaml"], "seed: 1\nsed: 2", "run.yaml, line 2: 'sed' is not a setting. Did you mean"),
        (["sft", "--config", "run.yaml"], "seed: 1\nseed: 2", "run.yaml, line 2: seed is set a second time"),
        (["sft", "--config", "run.yaml"], "seed: [", "run.yaml is not valid YAML"),
        (["sft", "--config", "run.yaml"], "- seed", "must hold settings"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_line(capsys, arguments, recipe, message):
    write_rows("text")
    Path("run.yaml").write_text(recipe or "")
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_diverging_run_ends_with_status_1_and_saves_no_model(model_folder, capsys):
    write_rows("text")
    flags = ["--learning_rate", "1e30", "--output_dir", "out"]
    assert main(["sft", "--model", model_folder, "--data", "rows.jsonl", *flags]) == 1
    assert "is not finite" in capsys.readouterr().err.splitlines()[-1]
    assert not any(Path("out").glob("*.safetensors"))


def test_flags_are_read_without_importing_torch():
    script = "import sys; from truestep.cli.main import main; main(['sft', '--typo']); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
