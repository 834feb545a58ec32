"""PEFT's methods on four kinds of model: saved, resumed, put back to the best step, and merged."""

import peft
import pytest

from support.saving import ENCODER, KINDS, assert_gives, assert_resumes_and_keeps_the_best, merge, store
from truestep.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_PROMPT = {"num_virtual_tokens": 3}
OPTIONS = {
    "ADALORA": {"init_r": 4, "target_r": 2, "total_step": 4},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "CARTRIDGE": _PROMPT,
    "FOURIERFT": {"n_frequency": 20},
    "FROD": {"progressbar": False, "sparse_rate": 0.1},
    "IA3": {"feedforward_modules": []},
    "LORA": {"r": 2, "lora_dropout": 0.1},
    "LORA dora": {"r": 2, "use_dora": True},
    "LORA biases": {"r": 2, "bias": "all"},
    "LORA olora": {"r": 2, "init_lora_weights": "olora"},
    "LORA pissa": {"r": 2, "init_lora_weights": "pissa"},
    "LORA pissa_niter": {"r": 2, "init_lora_weights": "pissa_niter_1"},
    "LORA loftq": {"r": 2, "init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
    "OFT": {"oft_block_size": 8},
    "PREFIX_TUNING": _PROMPT,
    "PREFIX_TUNING projected": _PROMPT | {"prefix_projection": True, "encoder_hidden_size": 8},
    "PROMPT_TUNING": _PROMPT,
    "P_TUNING": _PROMPT | {"encoder_hidden_size": 8},
    "P_TUNING lstm": _PROMPT
    | {"encoder_hidden_size": 8, "encoder_reparameterization_type": "LSTM", "encoder_dropout": 0.3},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"token_indices": [7, 9], "target_modules": None},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}
# These need more than rows of tokens (task numbers, masks of their own, other adapters), or another library.
LEFT_OUT = {"ADAMSS", "CPT", "MULTITASK_PROMPT_TUNING", "POLY", "XLORA"}
METHODS = sorted({*OPTIONS, *(it.value for it in peft.PEFT_TYPE_TO_CONFIG_MAPPING)} - LEFT_OUT)
NOT_MERGED = {"ADAPTION_PROMPT", "CARTRIDGE", "LILY", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING", "SHADOW"}
NOT_IN_PEFT = {
    *((method, kind) for method in ("ADAPTION_PROMPT", "SHADOW") for kind in KINDS if kind != "causal"),
    *((method, "vision-language") for method in ("CARTRIDGE", "PREFIX_TUNING")),  # linear attention has no keys
}
BY_DEFAULT = {("P_TUNING lstm", "causal"), *(("LORA", kind) for kind in KINDS if kind != "causal")}
CELLS = [
    pytest.param(method, kind, marks=() if (method, kind) in BY_DEFAULT else pytest.mark.matrix)
    for method in METHODS
    for kind in KINDS
    if (method.split()[0], kind) not in NOT_IN_PEFT
]


def config_of(method, kind):
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method.split()[0]]
    usual = {"target_modules": kind.norms if method == "LN_TUNING" else kind.targets, "r": 2}
    usual = {name: it for name, it in usual.items() if name in config_class.__dataclass_fields__}
    return config_class(
        task_type=kind.task_type, **usual | ({"r": 0} if method == "OFT" else {}) | OPTIONS.get(method, {})
    )


@pytest.mark.parametrize(("method", "kind"), CELLS)
def test_save_resume_best_and_merge(method, kind, capsys):
    store((kind := KINDS[kind]).make)
    expected = assert_resumes_and_keeps_the_best(
        lambda **options: kind.trainer(kind.load(), peft_config=config_of(method, kind), **options)
    )
    assert_gives(peft.PeftModel.from_pretrained(kind.load(), "out"), expected)
    if method.split()[0] in NOT_MERGED or (method == "BEFT" and kind is not ENCODER):  # the others have no biases
        assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 2
        assert "This adapter cannot be merged" in capsys.readouterr().err
    else:
        assert_gives(kind.loader.from_pretrained(merge()), expected)
