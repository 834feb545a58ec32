import copy
import dataclasses
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pytest
import torch
import transformers
import trl
from transformers import HfArgumentParser

import truestep
from support import processes
from support.runs import trainer
from support.text import rows
from truestep import (
    DatasetMixtureConfig,
    DPOConfig,
    InputError,
    ModelConfig,
    ScriptArguments,
    SFTConfig,
    SFTTrainer,
    TrainingArguments,
    TrlParser,
    get_dataset,
    get_peft_config,
    get_quantization_config,
)
from truestep.config.base import Settings, declared_fields, notes_on_unused
from truestep.config.values import setting

PEERS = {
    **{name: getattr(trl, name) for name in ("SFTConfig", "DPOConfig", "ModelConfig", "ScriptArguments")},
    **{name: getattr(trl, name) for name in ("KTOConfig", "RewardConfig", "DistillationConfig")},
    **{name: getattr(trl, name) for name in ("GRPOConfig", "RLOOConfig")},
    **{name: getattr(transformers, name) for name in ("TrainingArguments", "Seq2SeqTrainingArguments")},
}


@pytest.mark.parametrize("name", PEERS)
def test_every_field_of_a_peer_is_honoured_or_named_or_refused(name):
    ours = getattr(truestep, name)
    flags = HfArgumentParser(ours)._option_string_actions
    for field in (field.name for field in dataclasses.fields(PEERS[name]) if field.init):
        assert f"--{field}" in flags
        getattr(ours(), field)
        try:
            said = "\n".join(notes_on_unused(ours(**{field: object()})))
        except InputError as error:
            said = str(error)
        if field in declared_fields(ours):
            assert field in said or field in ("generation_config", "report_to")  # these take objects
        elif newer := ours._upstream_settings[field].newer_name:
            assert said.startswith(f"{field}: {newer} must be ")
        else:
            assert said.startswith((f"{field} has no effect: ", f"{field} is not supported: "))


@pytest.mark.parametrize("kind", [getattr(truestep, name) for name in PEERS] + [DatasetMixtureConfig])
def test_without_flags_hf_argument_parser_gives_the_defaults_and_leaves_the_class_as_it_was(kind):
    parser = HfArgumentParser(kind)
    assert parser.parse_args_into_dataclasses([]) == (kind(),)
    assert parser.format_help()
    assert kind(**{name: field.default for name, field in declared_fields(kind).items()}) == kind()


def test_hf_argument_parser_takes_every_kind_of_value():
    line = (
        "--do_train --bf16 --gradient-checkpointing --no_remove_unused_columns --report_to none --max_length None "
        "--learning_rate 1e-4 --evaluation_strategy epoch --dataloader_pin_memory false --fsdp full_shard "
        '--model_init_kwargs {"dtype":"auto"} --columns prompt=Q --include_for_metrics loss inputs'
    )
    [args] = HfArgumentParser(SFTConfig).parse_args_into_dataclasses(line.split())
    assert args == SFTConfig(
        **dict.fromkeys(["do_train", "do_eval", "bf16", "gradient_checkpointing"], True),
        remove_unused_columns=False,
        report_to=["none"],
        max_length=None,
        learning_rate=1e-4,
        eval_strategy="epoch",
        fsdp="full_shard",
        model_init_kwargs={"dtype": "auto"},
        columns="prompt=Q",
        include_for_metrics=["loss", "inputs"],
    )
    assert args.dataloader_pin_memory is False
    assert HfArgumentParser(DPOConfig).parse_dict({"loss_type": "ipo", "warmup_ratio": 0.1})[0].warmup_steps == 0.1
    with pytest.raises(InputError, match=r"(?s)seed must be.*deepspeed is not"):
        HfArgumentParser(DPOConfig).parse_args_into_dataclasses(["--seed", "x", "--deepspeed", "ds.json"])


@pytest.mark.parametrize("parser", [HfArgumentParser, TrlParser])
def test_a_setting_may_be_a_name_or_a_function_or_none(parser):
    @dataclasses.dataclass
    class Choice(Settings):
        loss: Literal["nll", "dft"] | Callable[..., Any] | None = setting(None, "By name or as a function.")

    for flags, expected in [([], None), (["--loss", "dft"], "dft"), (["--loss", "None"], None)]:
        assert parser(Choice).parse_args_into_dataclasses(flags)[0].loss == expected
    assert parser(Choice).parse_dict({"loss": abs})[0].loss is abs
    with pytest.raises(InputError, match="loss must be one of 'nll', 'dft' or a function or None, not 'mse'"):
        parser(Choice).parse_args_into_dataclasses(["--loss", "mse"])


@dataclasses.dataclass
class Own:
    size: int
    rate: float = 0.5
    max_seq_length: int = 7  # which SFTConfig takes too, unlike TRL's


@pytest.mark.parametrize(
    "options",
    [
        {"fail_with_unknown_args": False},
        {"return_remaining_strings": True},
        {"return_remaining_strings": True, "separate_remaining_strings": True},
    ],
)
def test_trl_parser_returns_what_trls_does(options):
    Path("r.yaml").write_text("size: 3\nrate: 1e-3\nother: [1]\n")
    flags = ["--config", "r.yaml", "--max_seq_length", "9", *["--stray", "x"] * ("return_remaining_strings" in options)]
    assert TrlParser(Own).parse_args_and_config(flags, **options) == trl.TrlParser(Own).parse_args_and_config(
        flags, **options
    )
    with pytest.raises(InputError, match="line 3: 'other' is not a setting"):
        TrlParser(Own).parse_args_and_config(flags[:4])


def test_a_name_that_a_script_has_a_field_for_is_the_scripts():
    own, args = TrlParser((Own, SFTConfig)).parse_args_and_config(["--size", "1"])
    assert (own.max_seq_length, args.max_length) == (7, 1024)
    args, own = TrlParser((SFTConfig, Own)).parse_args_and_config(["--size", "1", "--max_seq_length", "9"])
    assert (own.max_seq_length, args.max_length) == (9, 1024)


def test_a_subclass_has_fields_and_defaults_of_its_own_and_is_still_checked():
    @dataclasses.dataclass
    class Mine(SFTConfig):
        optim: str = "adamw_torch"
        mood: str = dataclasses.field(default="quiet", metadata={"help": "Any."})

        def __post_init__(self):
            super().__post_init__()
            self.run_name = f"{self.mood}-{2 * self.learning_rate}"

    [args] = HfArgumentParser(Mine).parse_args_into_dataclasses(["--mood", "red", "--hub_token", "hf_secret_1"])
    assert (args.run_name, args.optim, args.to_dict()["mood"]) == ("red-4e-05", "adamw_torch", "red")
    assert Mine(learning_rate="1").run_name == "quiet-2.0"
    assert "hf_secret_1" not in f"{args} {args.to_dict()} {args.to_json_string()} {args.to_sanitized_dict()}"
    assert Mine(**json.loads(args.to_json_string())) == dataclasses.replace(args, hub_token=None)
    args.optim = "lomo"
    with pytest.raises(InputError, match="optim must be one of"):
        SFTTrainer("never-reached", args)


def test_of_an_older_and_a_newer_name_the_later_assignment_holds():
    args = SFTConfig(max_seq_length=64)
    args.max_length = 32
    args.validate()
    assert copy.deepcopy(args).max_length == dataclasses.replace(args, seed=1).max_length == 32
    args.max_seq_length = 16
    args.validate()
    assert args.max_length == 16
    with pytest.raises(InputError, match="max_seq_length is the older name of max_length, but they have different"):
        SFTConfig(max_seq_length=64, max_length=32)
    with pytest.raises(InputError, match="warmup_ratio: it must be a number from 0 to 1"):
        SFTConfig(warmup_ratio=2)
    with pytest.raises(InputError, match="warmup_ratio is the older name of warmup_steps"):
        dataclasses.replace(SFTConfig(warmup_ratio=0.1), warmup_ratio=0.3)
    assert SFTConfig(warmup_ratio=0, warmup_steps=5).warmup_steps == 5


def test_what_transformers_lets_pass_is_named_and_not_refused(said):
    both = {"warmup_ratio": 0.1, "warmup_steps": 5, "lr_scheduler_type": "constant"}
    run = trainer("sft", rows("text", 2), max_steps=2, save_strategy="steps", save_steps=0, **both)
    run.train()
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert (run.args.warmup_steps, run.state.log_history[0]["learning_rate"]) == (5, 0.1)
    assert "warmup_ratio has no effect: warmup_steps is set too" in said()
    assert "warmup_steps has no effect: the constant schedule has no warm-up" in said()


@pytest.mark.parametrize(("ratio", "rates"), [(0.5, [0, 0.05, 0.1, 0.1]), (1, [0, 0.025, 0.05, 0.075])])
def test_warmup_ratio_is_a_share_of_the_run(ratio, rates):
    run = trainer("sft", rows("text", 2), max_steps=4, warmup_ratio=ratio, lr_scheduler_type="constant_with_warmup")
    run.train()
    assert [row["learning_rate"] for row in run.state.log_history[:4]] == pytest.approx(rates)


def test_settings_tell_of_the_process_as_transformers_do():
    options = {"use_cpu": True, "log_level": "debug", "eval_strategy": "epoch", "warmup_steps": 0.1}
    ours, theirs = TrainingArguments(**options), transformers.TrainingArguments(**options)
    names = "device n_gpu world_size process_index local_process_index should_log should_save parallel_mode"
    for name in f"{names} train_batch_size eval_batch_size do_eval do_train".split():
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.get_process_log_level() == theirs.get_process_log_level()
    assert ours.get_warmup_steps(25) == theirs.get_warmup_steps(25)


def test_the_main_process_goes_first_before_any_trainer_exists():
    def work(rank):
        args = TrainingArguments(log_level="info")
        with args.main_process_first(desc="writing"), Path("order").open("a") as file:
            time.sleep(0.3 * (rank == 0))
            file.write(str(rank))
        args.distributed_state.wait_for_everyone()
        facts = Path("order").read_text(), args.world_size, args.should_log, args.get_process_log_level()
        with pytest.raises((KeyError, truestep.TruestepError), match="lost"), args.main_process_first():
            raise KeyError("lost" if rank == 0 else "never reached")
        with pytest.raises(InputError, match="optim='adafactor' cannot update weights that fsdp has sharded"):
            TrainingArguments(fsdp=True, optim="adafactor")
        return facts

    assert processes.values(2, work) == [("01", 2, True, logging.INFO), ("01", 2, False, logging.WARNING)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_peft": True, "load_in_8bit": True, "lora_target_modules": ["q_proj"], "use_dora": True},
        {"use_peft": True, "lora_target_modules": [r".*\.q_proj"], "lora_task_type": "SEQ_CLS", "lora_r": 2},
        {"load_in_4bit": True, "dtype": "bfloat16", "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    ],
)
def test_a_model_config_makes_the_configs_that_trls_does(options):
    ours, theirs = ModelConfig(**options), trl.ModelConfig(**options)
    assert ours.lora_target_modules == theirs.lora_target_modules
    for function in (get_peft_config, get_quantization_config):
        found, expected = function(ours), getattr(trl, function.__name__)(theirs)
        assert (found and found.to_dict()) == (expected and expected.to_dict())


def test_idle_lora_settings_are_named_and_torch_dtype_is_dtype(said):
    assert get_peft_config(ModelConfig(lora_r=4)) is None
    assert "lora_r has no effect without use_peft" in said()
    assert ModelConfig(torch_dtype=torch.bfloat16).dtype == "bfloat16"
    assert ScriptArguments("name").dataset_name == "name"


def test_a_mixture_has_the_rows_that_trls_has(dataset_folder):
    entries = [
        {"path": dataset_folder("completion", "a"), "fraction": 1, "columns": ["prompt"]},
        {"path": "json", "data_files": f"{dataset_folder('completion', 'bb', 6)}/train.jsonl", "fraction": 3},
    ]
    ours = get_dataset(DatasetMixtureConfig(entries))["train"].to_list()
    assert ours == trl.get_dataset(trl.DatasetMixtureConfig(list(entries)))["train"].to_list()
    assert len(ours) == 8
    assert list(get_dataset(DatasetMixtureConfig(["a"], streaming=True))["train"]) == rows("completion", 8, seed=1)
    for options, message in [
        ({"datasets": [entries[0], "a"]}, "a fraction for every dataset"),
        ({"datasets": entries, "streaming": True}, "which streaming does not tell"),
        ({"datasets": [{"path": "a", "split": "dev"}]}, "datasets: a cannot be read: .*dev"),
        ({"datasets": ["a"], "test_split_size": 99}, "test_split_size does not fit"),
        ({}, "no datasets"),
    ]:
        with pytest.raises(InputError, match=message):
            get_dataset(DatasetMixtureConfig(**options))
